"""What every family must do, on tiny random models. A row in VARIANTS puts a variant through all of it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from threading import Barrier

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.video_utils import VideoMetadata

from tests.helpers import cli, encode, metrics, noise, write_clip
from tests.training.reference import load_plain, mean_loss, router_loss
from tests.training.test_packing import kept_bytes
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import find_checkpoint
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Media, Sample, Turn
from vlm_merger.data.store import Store
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.families import FAMILIES, family_of
from vlm_merger.model.compressors import COMPRESSORS, SIZES
from vlm_merger.model.video import Video
from vlm_merger.training.config import load_config
from vlm_merger.training.memory import Memory
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.packs import pack
from vlm_merger.training.parts import choose_trainable

MERGERS = [kind for kind in COMPRESSORS if ":" not in kind]
# The costly tests leave out the variants that run no code of ours which another does not run too.
DISTINCT = [name for name in FAMILIES if name not in ("qwen3_5", "qwen4", "qwen4_moe", "idefics3")]
distinct = pytest.mark.parametrize("family", DISTINCT)


def messages_of(sample, root):
    media = iter(sample.media)

    def content(part):
        if part is not None:
            return {"type": "text", "text": part}
        item = next(media)
        return {"type": item.kind, item.kind: str(root / item.places[0]["path"])}

    return [{"role": turn.role, "content": list(map(content, turn.parts))} for turn in sample.turns]


def test_stock_mergers_give_transformers_ids_logits_and_answers(family, stock_of, mixed, media):
    folder, answerer = stock_of(family), Answerer(ModelSource(str(stock_of(family))), device="cpu")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    assert type(model) is family_of(family).stock_class
    assert answerer.model.lm.config._experts_implementation == model.config.text_config._experts_implementation

    prompts, answers = [], []
    for row in [Store(mixed)[position] for position in (0, 3, 5, 6)]:
        for sample, prompt in [(row.sample, False), (row.sample.first(row.sample.answers[-1]), True)]:
            theirs = processor.apply_chat_template(
                messages_of(sample, media),
                add_generation_prompt=prompt,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            encoded = answerer.encoder.encode(answerer.encoder.layout(sample), Reader(row.roots), prompt)
            assert encoded.input_ids.tolist() == theirs["input_ids"][0].tolist()
        with torch.no_grad():
            ours = answerer.model(**answerer.preprocessing.model_inputs([encoded])).logits
            torch.testing.assert_close(ours, model(**theirs).logits)
        written = model.generate(**theirs, max_new_tokens=3, do_sample=False, eos_token_id=answerer.encoder.end)
        prompts.append(encoded)
        answers.append(processor.decode(written[0, len(encoded.input_ids) :], skip_special_tokens=True).strip())
    assert answerer.answer(prompts, 3) == answers and len(set(answers)) > 1


def test_a_video_is_the_stock_processors_from_the_same_frames(family, stock_of, media):
    processor, source = transformers.AutoProcessor.from_pretrained(stock_of(family)), ModelSource(str(stock_of(family)))
    if not hasattr(processor, "video_processor"):
        pytest.skip("this model type's stock processor takes no video")
    encoder, sample = source.preprocessing.encoder(), question_about("What?", videos=[media / "clip.mp4"])
    layout = encoder.layout(sample)
    chosen = torch.linspace(0, 24, layout.views[0].frames).round().int().tolist()
    frames = [frame.copy() for frame in Video(str(media / "clip.mp4")).frames(chosen)]
    theirs = processor(
        text=processor.apply_chat_template(messages_of(sample, media), add_generation_prompt=True),
        videos=[[frames]] if source.shapes.tiled else [frames],
        video_metadata=[VideoMetadata(25, fps=10, duration=2.5, frames_indices=chosen)],
        do_sample_frames=False,
        return_tensors="pt",
    )
    ours = source.preprocessing.model_inputs([encoder.encode(layout, Reader(), prompt=True)])
    torch.testing.assert_close(dict(theirs), ours, check_dtype=False)


@pytest.mark.parametrize("family, floor", [("qwen3_vl", 0), ("qwen3_vl", 10 * 48**2), ("smolvlm", 0)])
def test_an_exports_processor_reads_pages_and_uneven_videos_as_we_do(family, floor, model_of, tmp_path):
    noise(64, 96).save(tmp_path / "a.pdf", save_all=True, append_images=[noise(96, 64, 1)])
    noise().save(tmp_path / "a.webp", save_all=True, append_images=[noise(seed=1)], duration=[500, 2500])
    write_clip(tmp_path / "a.mkv", 5, milliseconds=[0, 100, 200, 3000, 6000])
    preprocessing = ModelSource(str(model_of(family))).preprocessing.at(min_frame_pixels=floor)
    shutil.copytree(model_of(family), tmp_path / "model")
    preprocessing.save(tmp_path / "model", remote_code=True)
    assert ModelSource(str(tmp_path / "model")).pixels.resolution.min_frame_pixels == floor
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model", trust_remote_code=True)
    files = [("image", "a.pdf"), ("video", "a.webp"), ("video", "a.mkv")]
    given = Sample(
        [Turn("user", [None, None, None, "What?"])], [Media(k, [{"path": str(tmp_path / n)}]) for k, n in files]
    )
    theirs = processor.apply_chat_template(
        messages_of(given, tmp_path), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    encoder = preprocessing.encoder()
    layout = encoder.layout(Reader().measure_sample(given))
    assert len(layout.views) == 4 and layout.views[-1].height * layout.views[-1].width >= floor
    ours = preprocessing.model_inputs([encoder.encode(layout, Reader(), prompt=True)])
    torch.testing.assert_close(dict(theirs), ours, check_dtype=False)


def packed_and_plain(folder, data, rows, recomputed=0):
    """The mean loss and its gradients: of one pack, and of transformers' own forward on each sample alone."""
    (plain, preprocessing), source = load_plain(folder), ModelSource(str(folder))
    samples = [encode(preprocessing.encoder(), Store(data)[row]) for row in rows]
    counts = [int(sample.supervised.sum()) for sample in samples]
    alone = [mean_loss(plain, [s], preprocessing) + router_loss(plain, [s], preprocessing) for s in samples]
    packed = PackedModel(source.load(), source.pixels).train()
    packed.recomputed_layers = recomputed
    losses = packed(pack(samples, preprocessing.encoder())), sum(map(torch.mul, alone, counts))
    results = []
    for vlm, loss in zip((packed.vlm, plain), losses, strict=True):
        (loss := loss / sum(counts)).backward()
        results.append({"loss": loss} | {name: p.grad for name, p in vlm.named_parameters() if p.grad is not None})
    return results


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 2e-3 * value.norm() + 1e-6, name
    torch.testing.assert_close(found["loss"], expected["loss"])


@pytest.mark.parametrize("family, recomputed", [*product(FAMILIES, [0]), *product(DISTINCT, [4])])
def test_a_packed_sample_is_as_if_alone_in_loss_and_gradient(family, model_of, mixed, recomputed):
    assert_alike(*packed_and_plain(model_of(family), mixed, [0, 7, 2, 3], recomputed))


def test_the_stock_linear_attention_would_leak(model_of, mixed, monkeypatch):
    monkeypatch.setattr("vlm_merger.families.qwen.family.PackedDeltaNet", lambda stock: stock)
    packed, alone = packed_and_plain(model_of("qwen3_5"), mixed, [0, 7, 2, 3])
    assert abs(packed["loss"] - alone["loss"]) > 1e-3


@pytest.mark.parametrize(
    "family, merger, size",
    [
        *zip(cycle(["qwen3_vl"]), MERGERS, cycle(SIZES)),
        *zip(cycle(["smolvlm"]), MERGERS, cycle(reversed(SIZES))),
        *zip(FAMILIES, cycle(MERGERS[2:]), cycle(SIZES)),
    ],
)
def test_every_merger_and_size_gets_the_tokens_that_budget_counts(family, model_of, mixed, merger, size):
    folder = model_of(family, merger=merger, size=size)
    vlm, preprocessing = load_plain(folder)
    sample, tokens = encode(preprocessing.encoder(), Store(mixed)[6]), []
    vlm.mergers[0].register_forward_hook(lambda _, inputs, output: tokens.append(len(output)))
    with torch.no_grad():
        expected = mean_loss(vlm, [sample], preprocessing)
        found = PackedModel(vlm, preprocessing.pixels).eval()(pack([sample], preprocessing.encoder()))
    torch.testing.assert_close(found / sample.supervised.sum(), expected)

    rows = json.loads(cli("budget", "--image", "200x90", "--model", folder, "--size", size, "--json"))
    (row,) = [row for row in rows if (row["merger"], row["size"]) == (merger, size)]
    assert row["visual_tokens"] == tokens[-1] == (sample.types > 0).sum()
    assert row["merger_parameters"] == sum(p.numel() for merger in vlm.mergers for p in merger.parameters())


def test_budget_counts_the_cache_and_the_flops_that_the_model_has(family, model_of, media):
    source = ModelSource(str(model_of(family)))
    encoder, shapes = source.preprocessing.encoder(), source.shapes
    vlm = source.family.load(
        model_of(family), source.config, torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
    )

    vlm.requires_grad_(False)

    def cached(words):
        sample = encoder.encode(encoder.layout(question_about("a " * words, [media / "c.png"])), Reader(), prompt=True)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            cache = vlm(**source.preprocessing.model_inputs([sample]), use_cache=True).cache
        kept = [value for layer in cache.layers for value in vars(layer).values()]
        kept += [value for part in kept if isinstance(part, dict) for value in part.values()]
        tokens, flops = len(sample.input_ids), counter.get_total_flops()
        estimate = shapes.flops(sample.grids, tokens, tokens)
        assert flops == pytest.approx(estimate.forward + estimate.attention, rel=0.25)  # eager fills the square
        return tokens, sum(value.nbytes for value in kept if torch.is_tensor(value) and value.is_floating_point())

    (few, small), (many, large) = cached(1), cached(33)
    assert (large - small) / (many - few) == pytest.approx(shapes.kv_bytes_per_token, rel=0.01)
    assert small == pytest.approx(few * shapes.kv_bytes_per_token + shapes.layers.state_bytes, rel=0.15)


def test_the_memory_estimate_follows_what_the_layers_keep(family, model_of):
    source, config = ModelSource(str(model_of(family))), load_config("stage2")
    choose_trainable(vlm := source.load(torch.bfloat16), config)
    encoder, packed = source.preprocessing.encoder(), PackedModel(vlm, source.pixels)
    picture = question_about("")  # no media, so the pack brings its own
    sample = Sample([*picture.turns, Turn("assistant", ["7 " * 52], supervised=True)])
    whole = pack([encoder.encode(encoder.layout(sample), Reader())], encoder)
    tokens = packed.in_rows(whole.input_ids, whole).numel()
    estimate = Memory(source.shapes, config, 0, 0, 1).layer_activations * len(vlm.lm.layers)
    assert kept_bytes(vlm.lm, lambda: packed(whole)) / tokens == pytest.approx(estimate, rel=0.3)


@distinct
def test_an_elastic_model_serves_two_threads_at_two_sizes(family, model_of, media):
    source = ModelSource(str(model_of(family, sizes=(2, 3, 4))))
    vlm, meeting = source.load(), Barrier(2, timeout=60)

    @torch.no_grad()
    def logits(size):
        preprocessing = source.preprocessing.sized(size)
        encoder = preprocessing.encoder()
        prompt = encoder.encode(encoder.layout(question_about("What?", [media / "b.png"])), Reader(), prompt=True)
        first = vlm(**preprocessing.model_inputs([prompt]), use_cache=True)
        return first.logits, vlm(input_ids=prompt.input_ids[None, -1:], cache=first.cache).logits

    expected = [logits(2), logits(4)]
    for part in (vlm.tower, vlm.mergers[0], vlm.lm):  # each thread waits there for the other
        part.register_forward_pre_hook(lambda *_: (meeting.wait(), None)[1])
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(logits, [2, 4])), expected)


@distinct
def test_the_whole_job(family, model_of, stock_of, settings, mixed, media, tmp_path, monkeypatch):
    """Each stage begins from the one before, so the last must also keep what the others changed."""
    monkeypatch.chdir(tmp_path)
    common, model = [*settings, "steps=1", "feature_cache={folder: features, max_gb: 1}"], model_of(family)
    plan = json.loads(cli("train", "stage2", *common, f"model={model}", "lora.rank=2", "--dry-run", "--json"))
    cli("train", "stage2", *common, f"model={model}", "lora.rank=2", "out=lora")
    assert plan["trainable_parameters"] == sum(t.numel() for _, t in find_checkpoint("lora").tensors("weights"))
    cli("train", "stage1", *common, "model=lora", "out=stage1")
    cli("train", "stage1", *common, f"model={model}", "out=taught", f"teacher={stock_of(family)}")
    assert metrics("taught")[0]["loss"] > 0
    before, adapted = (ModelSource(str(source)).load().state_dict() for source in (model, "lora"))
    shutil.rmtree("lora")
    cli("export", "stage1", "--out", "export")
    exported = ModelSource("export").load().state_dict()
    in_layers = [name for name in before if ".layers." in name and family_of(family).part_of(name) == "llm"]
    for name in in_layers:
        assert torch.equal(exported[name], adapted[name]), name
        if "proj" in name and not any(part in name for part in (".indexer.", ".ple.")):
            assert not torch.equal(exported[name], before[name]), name
    assert (tmp_path / "export/README.md").read_text().count(f"# {FAMILIES[family]} with") == 1

    options = "--limit", 1, "--max-new-tokens", 3, "--feature-cache", "features"
    cli("eval", "export", "--data", mixed, *options, "--out", "e.json")
    (row,) = json.loads((tmp_path / "e.json").read_text())["rows"]
    assert (
        cli("ask", "export", "--image", media / "a.png", row["question"], "--max-new-tokens", 3) == row["answer"] + "\n"
    )
    assert json.loads(cli("inspect", "export", "--image", media / "a.png", "--json"))["blocks"] == row["visual_tokens"]


@pytest.mark.parametrize("family", ["qwen4_exp", "smolvlm"])  # whose stock sizes are 2 and 4
def test_a_study_takes_the_stock_size_as_its_baseline(family, stock_of, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_merger.evaluation.prefill.TIMED_PROMPTS", 1)
    size, stage = (
        ModelSource(str(stock_of(family))).shapes.stock_size,
        {"steps": 1, "batch_size": 2, "dtype": "float32"},
    )
    tower = f"random-{family.replace('_', '-')}"
    base = {"model": {"vision": tower}, "stages": {"stage2": stage}, "eval": {"max_new_tokens": 1}}
    arms = {
        "shrunk": {"model": {"merger": "mlp", "size": size, "shrink": 2}},
        "mlp": {"model": {"merger": "mlp", "size": size}},
    }
    study = {"synthetic": {"rows": {"numbers": 2}, "held_out": 1}, "base": base, "arms": arms, "cache_gb": 0.1}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    cli("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
    summary = json.loads((tmp_path / "out/results.json").read_text())
    shrunk, whole = (arm["visual_tokens"] for arm in summary["arms"])
    assert summary["baseline"] == "mlp" and shrunk <= whole / 3


@pytest.mark.parametrize("family, assembly", [*product(FAMILIES, [{}]), *product(DISTINCT, [{"sizes": (2, 3, 4)}])])
def test_our_decoding_writes_what_generate_does(family, model_of, mixed, assembly):
    """The limits differ, so that rows leave the batch at different steps."""
    answerer = Answerer(ModelSource(str(model_of(family, **assembly))), video_size=4 if assembly else None)
    asked = [answerer.encode(row.sample.first(row.sample.answers[-1]), Reader(row.roots)) for row in Store(mixed)]
    limits = [2 + 3 * number % 7 for number in range(len(asked))]
    expected = [answerer.generate([prompt], limit)[0] for prompt, limit in zip(asked, limits, strict=True)]
    assert [reply.text for reply in answerer.reply(asked, limits)] == expected and len(set(expected)) > 5
