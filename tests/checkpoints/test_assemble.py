import json
import shutil

import pytest
import torch
import transformers
from einops import rearrange
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from tests.helpers import cli, noise
from vlm_merger import assemble
from vlm_merger.checkpoints.hub import model_folder
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer, question_about

SHAPES = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


def roughened(model):
    """Fresh norms and biases are ones and zeros, which would hide a mix-up."""
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def write_lm(folder, kind, tied=True, **config):
    """Its tokenizer has neither ChatML nor vision tokens."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(["a cat"], special_tokens=["</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    shapes = SHAPES | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=tied, **shapes, **config)
    lm = roughened(transformers.AutoModelForCausalLM.from_config(config))
    lm.save_pretrained(folder, max_shard_size="100KB")
    return lm


def write_siglip(folder):
    vision = SHAPES | {"num_hidden_layers": 4, "image_size": 96, "patch_size": 16}
    text = SHAPES | {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2}
    siglip = roughened(transformers.SiglipModel(transformers.SiglipConfig(vision_config=vision, text_config=text)))
    siglip.save_pretrained(folder)
    return siglip.vision_model


def tower_features(vlm, pixels):
    """pixels [3,H,W] → the last block's output, row by row."""
    size, side = vlm.config.vision_config.spatial_merge_size, pixels.shape[-1] // 16
    frames = pixels.expand(2, -1, -1, -1)
    patches = rearrange(frames, "f c (h i p) (w j q) -> (h w i j) (c f p q)", i=size, j=size, p=16, q=16)
    features = vlm.model.visual(patches, torch.tensor([[1, side, side]])).last_hidden_state
    return rearrange(features, "(h w i j) d -> (h i w j) d", h=side // size, i=size, j=size)


@pytest.mark.parametrize(
    "kind, tied, config",
    [
        ("qwen3", True, {}),
        ("qwen3", False, {}),
        ("llama", True, {}),
        ("llama", False, {"rope_parameters": LLAMA_3_ROPE}),
    ],
)
def test_text_logits_are_the_source_lms(stock, tmp_path, kind, tied, config):
    lm = write_lm(tmp_path / "lm", kind, tied, **config)
    cli(
        "assemble",
        "--vision",
        stock,
        "--llm",
        tmp_path / "lm",
        "--merger",
        "ttr",
        "--size",
        2,
        "--out",
        tmp_path / "out",
    )
    vlm, ids = ModelSource(str(tmp_path / "out")).load(), torch.randint(lm.config.vocab_size, (2, 40))
    logits = vlm(input_ids=ids).logits
    assert logits.shape[-1] == lm.config.vocab_size + 6
    torch.testing.assert_close(logits[..., :-6], lm(ids).logits)
    assert (vlm.lm_head.weight is vlm.get_input_embeddings().weight) == tied


def test_features_are_siglips(stock, tmp_path):
    siglip, pixels = write_siglip(tmp_path / "siglip"), torch.randn(3, 96, 96)
    assemble(tmp_path / "siglip", tmp_path / "out", llm=stock)
    vlm = ModelSource(str(tmp_path / "out")).load()
    found = vlm.model.visual.merger.input_norm(tower_features(vlm, pixels))
    torch.testing.assert_close(found, siglip(pixels[None]).last_hidden_state[0], atol=2e-5, rtol=0)


def test_a_qwen3_vl_keeps_its_tower_and_lm(stock, model):
    source = transformers.Qwen3VLForConditionalGeneration.from_pretrained(stock)
    vlm, pixels, ids = ModelSource(str(model)).load(), torch.randn(3, 96, 96), torch.randint(10, 200, (1, 20))
    torch.testing.assert_close(tower_features(vlm, pixels), tower_features(source, pixels))
    torch.testing.assert_close(vlm(input_ids=ids).logits, source(input_ids=ids).logits)


def test_a_cut_down_model_keeps_the_first_layers_and_the_main_merger(stock, tmp_path):
    lm, ids = write_lm(tmp_path / "lm", "llama"), torch.randint(200, (1, 20))
    sources = {"vision": str(stock), "llm": str(tmp_path / "lm"), "llm_layers": 2}
    with pytest.raises(ValueError, match="one for each DeepStack merger"):
        assemble(out=tmp_path / "out", **sources)
    assemble(out=tmp_path / "out", **sources, deepstack=False)
    vlm = ModelSource(str(tmp_path / "out")).load()
    del lm.model.layers[2]
    torch.testing.assert_close(vlm(input_ids=ids).logits[..., :-6], lm(ids).logits)
    assert len(vlm.model.visual.mergers) == 1


@pytest.mark.parametrize(
    "kind, size",
    [("mlp", 2), ("mlp", 5), ("ttr", 3), ("ttr_conv", 4), ("ttr_conv", 6), ("ttr_multi", 5), ("mean", 6),
     ("attention", 2), ("ldp", 3)],
)  # fmt: skip
def test_every_merger_sees_the_picture(stock, tmp_path, kind, size):
    assemble(stock, tmp_path / "out", merger=kind, size=size, projector_width=32)
    assert ModelSource(str(tmp_path / "out")).config.vision_config.spatial_merge_size == size
    answerer = Answerer(ModelSource(str(tmp_path / "out")), max_pixels=(32 * size) ** 2)
    prompts = [answerer.encode(question_about("What?", [noise(192, 192, seed)])) for seed in (0, 1)]
    logits = answerer.model(**answerer.preprocessing.model_inputs(prompts)).logits[:, -1]
    assert prompts[0].visual_tokens == 4
    assert logits.isfinite().all() and not torch.allclose(*logits)


def test_the_seed_and_the_options_decide_the_mergers(stock, model, tmp_path):
    cli("assemble", "--vision", stock, "--out", tmp_path / "same")
    cli("assemble", "--vision", stock, "--seed", 1, "--option", "ridge_init=1e0", "--out", tmp_path / "other")
    assert (tmp_path / "same/model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()
    first, other = (
        ModelSource(str(folder)).load().model.visual.merger.compressor for folder in (model, tmp_path / "other")
    )
    assert not torch.equal(first.value_weight, other.value_weight)
    assert torch.nn.functional.softplus(other.ridge_rho).mean().item() == pytest.approx(0.99)


def test_sources_that_do_not_fit_are_refused(stock, tmp_path):
    def refused(message, **sources):
        with pytest.raises(ValueError, match=message):
            assemble(out=tmp_path / "out", **{key: str(path) for key, path in sources.items()})
        assert not (tmp_path / "out").exists()

    write_siglip(siglip := tmp_path / "siglip")
    write_lm(biased := tmp_path / "biased", "llama", mlp_bias=True)
    refused("Name one with --llm", vision=siglip)
    refused("The LM must be", vision=stock, llm=siglip)
    refused("The tower must be", vision=biased, llm=biased)
    refused("unused weights: .*bias", vision=stock, llm=biased)
    refused("does not exist", vision=tmp_path / "nowhere")

    weights = load_file(siglip / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "layers.1.mlp.fc1.bias" not in k}, siglip / "model.safetensors")
    refused("lacks weights: .*fc1.bias", vision=siglip, llm=stock)

    shutil.copytree(stock, pickled := tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(stock / "model.safetensors"), pickled / "pytorch_model.bin")
    refused("Pickled weights", vision=pickled)


def test_a_sources_own_code_never_runs(stock, tmp_path):
    shutil.copytree(stock, source := tmp_path / "source")
    (source / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, entry in [
        ("config.json", {"AutoConfig": "theirs.A"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "theirs.A"]}),
    ]:
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | {"auto_map": entry}))
    assemble(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists() and "theirs" not in (tmp_path / "out/tokenizer_config.json").read_text()


def test_the_pretrained_pair_of_the_demo(tmp_path):
    vision, llm = "google/siglip2-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folders = model_folder(vision), model_folder(llm)
    except ValueError:
        pytest.skip("the hub cannot be reached")
    assemble(vision, tmp_path / "out", llm=llm, size=2)
    source, text = ModelSource(str(tmp_path / "out")), "In 1969,  12345 people saw\n\nit: 猫."
    ids = torch.tensor([Tokenizer.from_file(str(folders[1] / "tokenizer.json")).encode(text).ids])
    assert source.preprocessing.encoder().text(text) == ids[0].tolist()
    vlm, pixels = source.load(), torch.randn(3, 224, 224)
    with torch.no_grad():
        lm = transformers.AutoModelForCausalLM.from_pretrained(folders[1], dtype=torch.float32)
        torch.testing.assert_close(vlm(input_ids=ids).logits[..., :-4], lm(ids).logits)
        expected = transformers.SiglipVisionModel.from_pretrained(folders[0])(pixels[None]).last_hidden_state[0]
        found = vlm.model.visual.merger.input_norm(tower_features(vlm, pixels))
    assert (found - expected).norm() < 1e-4 * expected.norm()
