"""The causal LM as a Hugging Face model."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache, Qwen3Config, Qwen3ForCausalLM

from vlm_merger.language.recipe import load_config
from vlm_merger.model.lm_modeling import SparseLMConfig, SparseLMForCausalLM
from vlm_merger.model.lm_summaries import KINDS

SHAPE = {
    "vocab_size": 50, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3,
}  # fmt: skip


def build(kind="ttr_conv", tied=False, **changes):
    attention = {"kind": kind, "block": 4, "window": 6, "top_k": 2, "calibration_rank": 3, "train_length": 64}
    config = SparseLMConfig(**SHAPE, tie_word_embeddings=tied, sparse_attention=attention | changes)
    return SparseLMForCausalLM(config).double().eval()


def written(model, prompts, **options):
    return model.generate(prompts, max_new_tokens=12, do_sample=False, pad_token_id=0, **options)[:, -12:]


def test_with_full_attention_and_every_frequency_it_is_qwen3():
    ours, theirs = build("full", train_length=10**6), Qwen3ForCausalLM(Qwen3Config(**SHAPE)).double()
    theirs.load_state_dict(ours.state_dict())
    tokens = torch.randint(50, (2, 30))
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, rtol=0, atol=1e-4)  # its angles are float32


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_changes_no_answer(kind):
    model, prompts = build(kind), torch.randint(1, 50, (2, 23))
    answers = written(model, prompts)
    assert answers.equal(written(model, prompts, use_cache=False)) and len(answers.unique()) > 4


@pytest.mark.parametrize("beams", [1, 3])
def test_padding_changes_no_answer_and_beams_keep_their_own_summaries(beams):
    model, prompts = build("attention"), torch.randint(1, 50, (3, 23))
    mask = torch.arange(23) >= torch.tensor([[0], [5], [22]])
    alone = [
        written(model, row[real][None], num_beams=beams, use_cache=False)
        for row, real in zip(prompts, mask, strict=True)
    ]
    assert written(model, prompts * mask, attention_mask=mask.long(), num_beams=beams).equal(torch.cat(alone))
    assert written(model, prompts[:1], num_beams=beams).equal(alone[0])


def test_a_cache_may_be_continued_with_padding_repeated_and_reset():
    model, tokens, cache = build(), torch.randint(50, (2, 30)), DynamicCache()
    expected, mask = model(tokens).logits, torch.ones(4, 30).index_fill(1, torch.tensor(29), 0)
    model(tokens[:, :17], past_key_values=cache)
    cache.batch_repeat_interleave(2)
    found = model(tokens[:, 17:].repeat_interleave(2, 0), mask, past_key_values=cache).logits
    torch.testing.assert_close(found[::2, :-1], expected[:, 17:-1])
    cache.reset()
    torch.testing.assert_close(model(tokens, mask[:2], past_key_values=cache).logits[:, :-1], expected[:, :-1])
    with pytest.raises(ValueError, match="cannot be cropped"):
        cache.crop(-1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cache_implementation": "static"}, "default cache"), ({"prompt_lookup_num_tokens": 2}, "stateful|cropped")],
)
def test_generation_that_would_lose_summaries_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        written(build(), torch.randint(50, (1, 20)), **options)


@pytest.mark.parametrize(("kind", "tied"), [("ttr_conv", True), ("concat", False)])
def test_it_saves_and_loads_whole(kind, tied, tmp_path):
    model, tokens = build(kind, tied), torch.randint(50, (1, 30))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(SparseLMForCausalLM.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)

    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "1.self_attn.summary" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks weights: model\.layers\.1\.self_attn\.summary"):
        SparseLMForCausalLM.from_pretrained(tmp_path)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        SparseLMConfig(format_version=2)


def parameters(name, *overrides):
    with torch.device("meta"):
        return SparseLMForCausalLM(load_config(name, overrides).architecture(100_278)).num_parameters()


@pytest.mark.parametrize(
    ("name", "d", "e", "mlp", "rank", "embeddings"),
    [("lm/345m", 1024, 64, 4096, 64, 1), ("lm/1b", 2048, 128, 5632, 128, 2)],
)
def test_the_shipped_models_have_the_papers_sizes(name, d, e, mlp, rank, embeddings):
    layer = 2 * d * (16 + 2) * e + rank * (d + 16 * e) + 3 * e + 3 * d * mlp + 2 * d
    pooling = embeddings * 100_288 * d + 16 * layer + d
    assert parameters(name, "attention.kind=attention") == pooling
    assert parameters(name, "attention.kind=ttr") == pooling + 16 * 2 * d
    assert parameters(name, "attention.kind=ttr_conv") == pooling + 16 * 7 * d
    assert parameters(name) == pytest.approx({"lm/345m": 345e6, "lm/1b": 1.12e9}[name], rel=0.005)
