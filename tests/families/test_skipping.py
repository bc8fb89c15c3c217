"""Skipping repeats in every family, against stock models that are made to do the same the slow way."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.families.test_conformance import DISTINCT, assert_alike, messages_of, packed_and_plain
from tests.helpers import OLDEST, cli, encode, metrics, page, run
from tests.training.reference import load_plain, step_loss
from vlm_merger import assemble, budget, export, load
from vlm_merger.api.results import Written
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import TEXT
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.families import FAMILIES
from vlm_merger.model.errors import UserError
from vlm_merger.model.plan import joined
from vlm_merger.model.smolvlm import independent_runs
from vlm_merger.support.files import read_json

both = pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
PAGE, BLANK, CLIP, ALL, NOISE, WORDS = range(6)


def prompt_of(answerer, pages, position):
    row = Store(pages)[position]
    return answerer.encode(row.sample.first(1), Reader(row.roots))


@torch.no_grad()
def logits_of(answerer, prompts):
    return answerer.model(**answerer.preprocessing.model_inputs(prompts)).logits


def with_stand_ins(blocks, offsets):
    """Makes a stock ViT replace each patch by its stand-in, before the first block and after every one."""
    source = torch.arange(len(offsets)) + offsets

    def replaced(x):
        return x.flatten(0, -2)[source].view_as(x)

    blocks[0].register_forward_pre_hook(lambda _, inputs: (replaced(inputs[0]), *inputs[1:]))
    for block in blocks:
        block.register_forward_hook(lambda _, inputs, output: replaced(output))


@both
@pytest.mark.parametrize("position", [PAGE, BLANK, CLIP])
@pytest.mark.parametrize("boldness", [2, 3])
def test_logits_are_the_stock_models_with_stand_ins_and_masked_tokens(
    family, stock_of, model_of, pages, position, boldness
):
    ours = Answerer(ModelSource(str(model_of(family, skip_repeats=True))), device="cpu", boldness=boldness)
    prompt, whole = (prompt_of(answerer, pages, position) for answerer in (ours, ours.at(boldness=0)))
    offsets, kept = joined(prompt.plans)
    assert offsets.any() and prompt.visual_tokens == kept.sum()
    assert not kept.all() or (family, position, boldness) == ("smolvlm", CLIP, 2)  # its frames have only four blocks

    stock = transformers.AutoModelForImageTextToText.from_pretrained(stock_of(family))
    inputs = ours.at(boldness=0).preprocessing.model_inputs([whole])
    stays = (whole.types == TEXT).masked_scatter(whole.types != TEXT, kept)
    if family == "smolvlm":
        with_stand_ins(stock.model.vision_model.encoder.layers, offsets)
        positions = torch.arange(len(stays))[None]
    else:
        with_stand_ins(stock.model.visual.blocks, offsets)
        positions, _ = stock.model.get_rope_index(**inputs)
    with torch.no_grad():
        expected = stock(**inputs | {"attention_mask": stays[None].long()}, position_ids=positions).logits[:, stays]
    torch.testing.assert_close(logits_of(ours, [prompt]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "siglip"])
def test_every_planned_tower_is_its_stock_loop_with_stand_ins(family, model_of, pages):
    source = ModelSource(str(model_of(family.replace("siglip", "qwen3_vl"), skip_repeats=True)))
    if family == "siglip":  # whose tower has no rotary positions
        source.config.vision_rope = False
    vlm, sample = source.load(), encode(source.preprocessing.encoder(), Store(pages)[ALL])
    inputs = vlm, source.pixels.normalised(torch.cat(sample.patches)), sample.grids
    offsets = joined(sample.plans).offsets
    found = source.family.planned(*inputs, offsets)
    with_stand_ins(source.family.tower_blocks(vlm), offsets)
    torch.testing.assert_close(found, source.family.unmerged(*inputs, source.config.block_size))


def test_a_long_clip_is_not_cut_where_a_frame_needs_an_earlier_one():
    offsets = torch.zeros(60, 4, dtype=torch.long)
    assert independent_runs(offsets) == [16, 16, 16, 12]
    offsets[11:40, 3] = -4
    assert independent_runs(offsets) == [40, 8, 12]


def test_a_picture_without_repeats_gives_the_stock_logits(family, stock_of, model_of, pages):
    ours, stock = (
        Answerer(ModelSource(str(f)), device="cpu") for f in (model_of(family, skip_repeats=True), stock_of(family))
    )
    prompt = prompt_of(ours, pages, NOISE)
    assert prompt.plans
    assert logits_of(ours, [prompt]).equal(logits_of(stock, [prompt_of(stock, pages, NOISE)]))


@pytest.mark.parametrize("family", DISTINCT)
def test_an_answer_does_not_depend_on_the_batch_or_on_who_decodes(family, model_of, pages):
    answerer = Answerer(ModelSource(str(model_of(family, skip_repeats=True))), device="cpu", boldness=3)
    prompts = [prompt_of(answerer, pages, position) for position in range(6)]
    written = []
    for prompt in prompts:
        inputs = answerer.preprocessing.model_inputs([prompt])
        written.append(answerer.model.generate(**inputs, max_new_tokens=4)[0, len(prompt.input_ids) :].tolist())
    assert answerer.decoder().write(prompts, [4] * 6) == written
    together = answerer.model.generate(**answerer.preprocessing.model_inputs(prompts), max_new_tokens=4)[:, -4:]
    assert [row[: len(own)] for row, own in zip(together.tolist(), written, strict=True)] == written


@pytest.mark.parametrize(
    "family, assembly",
    [*((family, {}) for family in DISTINCT), ("qwen3_vl", {"size": 3}), ("smolvlm", {"merger": "mlp", "size": 3})],
)
def test_a_packed_sample_is_as_if_alone_in_loss_and_gradient(family, assembly, model_of, pages):
    assert_alike(*packed_and_plain(model_of(family, skip_repeats=True, boldness=3, **assembly), pages, range(6)))


@both
def test_the_teacher_sees_every_patch(family, stock_of, model_of, pages, tmp_path):
    student, teacher = model_of(family, skip_repeats=True, boldness=3), stock_of(family)
    settings = f"model={student}", f"teacher={teacher}", f"data={pages}", f"out={tmp_path / 'run'}", "batch_size=6"
    cached = f"feature_cache={{folder: {tmp_path / 'features'}, max_gb: 1}}"
    cli("train", "stage1", *settings, cached, "steps=1", "dtype=float32", "workers=0")
    expected = step_loss(*load_plain(student), list(Store(pages)), teacher).item()
    assert expected > 1e-3
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-3)


@both
def test_the_flops_are_those_that_run(family, model_of, pages):
    source = ModelSource(str(model_of(family, skip_repeats=True)))
    sample, tower = (
        encode(source.preprocessing.encoder(), Store(pages)[CLIP]),
        source.load().tower.requires_grad_(False),
    )
    (offsets, _), patches = sample.plans[0], source.pixels.normalised(sample.patches[0])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        tower.planned(patches, torch.tensor(sample.grids), offsets)
    promised = source.shapes.vit_flops(sample.grids, offsets)
    assert promised < 0.6 * source.shapes.vit_flops(sample.grids)
    assert counter.get_total_flops() == pytest.approx(promised, rel=0.02)


@pytest.mark.parametrize("release", ["current", "oldest"])
def test_plain_transformers_runs_an_export_at_any_boldness(model_of, pages, tmp_path, release):
    if release == "oldest" and not OLDEST.is_dir():
        pytest.skip("transformers 5.17 is not installed beside this environment")
    messages = messages_of(Store(pages)[ALL].sample.first(1), pages.parent)
    cases = {
        f"{family} {boldness}": {
            "folder": str(model_of(family, skip_repeats=True)),
            "remote": True,
            "messages": messages,
            "options": {"boldness": boldness} if boldness else {},
        }
        for family in ("qwen3_vl", "smolvlm", "idefics3")
        for boldness in (None, 3)
    }
    (tmp_path / "cases").write_text(json.dumps(cases))
    variables = {"PYTHONPATH": OLDEST if release == "oldest" else "", "HF_MODULES_CACHE": tmp_path / "code"}
    run(sys.executable, "-P", Path(__file__).with_name("outsider.py"), tmp_path / "cases", **variables)
    for name, found in torch.load(tmp_path / "cases.pt").items():
        answerer = Answerer(ModelSource(cases[name]["folder"]), device="cpu", **cases[name]["options"])
        prompt = prompt_of(answerer, pages, ALL)
        assert found["ids"].equal(prompt.input_ids)
        torch.testing.assert_close(found["logits"], logits_of(answerer, [prompt])[0], atol=1e-4, rtol=1e-4)
        assert found["answer"] == answerer.answer([prompt], 3)[0]


@both
def test_a_callers_own_loop_goes_on_from_the_prompts_positions(family, model_of, pages):
    answerer = Answerer(ModelSource(str(model_of(family, skip_repeats=True))), device="cpu", boldness=3)
    prompt, model = prompt_of(answerer, pages, ALL), answerer.model.requires_grad_(False)
    inputs = answerer.preprocessing.model_inputs([prompt])
    written = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    del inputs["attention_mask"]
    torch.testing.assert_close(model(**inputs, use_cache=False).logits[:, -1], written.logits[0])
    first = model(**inputs, use_cache=True)
    key = "cache" if "cache" in first else "past_key_values"
    second = model(input_ids=written.sequences[:, -2:-1], **{key: first[key]})
    torch.testing.assert_close(second.logits[:, -1], written.logits[1])


@both
def test_beams_get_the_plan_too(family, model_of, pages):
    answerer = Answerer(ModelSource(str(model_of(family, skip_repeats=True))), device="cpu")
    prompts = [prompt_of(answerer, pages, position) for position in (PAGE, ALL)]

    def beams(prompts):
        return answerer.model.generate(**answerer.preprocessing.model_inputs(prompts), max_new_tokens=2, num_beams=2)

    assert beams(prompts)[:, -2:].equal(torch.cat([beams([prompt])[:, -2:] for prompt in prompts]))


@both
def test_the_weights_stay_stock_and_an_export_changes_the_boldness(family, stock_of, model_of, tmp_path):
    folder = model_of(family, skip_repeats=True)
    torch.testing.assert_close(
        *(ModelSource(str(f)).load().state_dict() for f in (folder, stock_of(family))), atol=0, rtol=0
    )
    assert (
        read_json(folder / "config.json")["format_version"] == 2
        and "boldness is 2" in (folder / "README.md").read_text()
    )
    cli("export", folder, "--boldness", 1, "--out", tmp_path / "careful")
    assert ModelSource(str(tmp_path / "careful")).pixels.resolution.boldness == 1
    export(folder, tmp_path / "off", boldness=0)
    assert not any((tmp_path / "off").glob("*.py")) and "skips_repeats" not in read_json(tmp_path / "off/config.json")


@both
def test_a_model_that_skips_refuses_pixels_without_a_plan(family, model_of, pages):
    unplanned = Answerer(ModelSource(str(model_of(family, skip_repeats=True))), device="cpu").at(boldness=0)
    with pytest.raises(UserError, match="no plan of what to skip"):
        logits_of(unplanned, [prompt_of(unplanned, pages, PAGE)])


def test_what_cannot_skip_says_so(stock_of, model_of, tmp_path):
    stock = stock_of("smolvlm")
    for settings, cause in [
        ({"merger": "ttr", "size": 2, "sizes": [2, 4]}, "elastic model cannot skip"),
        ({"merger": "drop", "size": 8, "inherit": True}, "drop cannot skip"),
        ({"boldness": 4}, "cannot be 4"),
    ]:
        with pytest.raises(UserError, match=cause):
            assemble(stock, tmp_path / "out", skip_repeats=True, **settings)
    with pytest.raises(UserError, match="needs --skip-repeats"):
        assemble(stock, tmp_path / "out", boldness=1)
    with pytest.raises(UserError, match="made without --skip-repeats"):
        load(stock, boldness=1)
    with pytest.raises(UserError, match="or skip repeats"):
        export(model_of("qwen3_vl", skip_repeats=True), tmp_path / "out", layout="authors")
    assert not (tmp_path / "out").exists()


@both
@pytest.mark.parametrize("kind, file, row", [("image", "page.png", PAGE), ("video", "clip.webp", CLIP)])
def test_budget_inspect_and_data_show_count_what_the_model_gets(family, model_of, pages, tmp_path, kind, file, row):
    folder, media = model_of(family, skip_repeats=True, boldness=3), (f"--{kind}", pages.parent / file)
    prompt = Answerer(ModelSource(str(folder))).encode(question_about("", **{f"{kind}s": [pages.parent / file]}))
    stock, *_, budgeted = json.loads(cli("budget", *media, "--model", folder, "--json"))
    inspected = json.loads(cli("inspect", folder, *media, "--out", tmp_path / "plan.png", "--json"))
    shown = json.loads(cli("data", "show", pages, "--row", row, "--model", folder, "--json"))
    for found in (budgeted, inspected, shown):
        assert found["visual_tokens"] == prompt.visual_tokens < stock["visual_tokens"]
        assert found["prefill_flops"] == pytest.approx(inspected["prefill_flops"])
    assert inspected["prefill_flops"] < inspected["unplanned_prefill_flops"] == stock["prefill_flops"]
    assert Image.open(tmp_path / "plan.png").width > 400


def test_budget_needs_pixels_but_no_model(pages):
    assert "mlp 2×2 skipping" in cli("budget", "--data", pages, "--skip-repeats")
    assert "skipping" in repr(budget(data=Written(pages), skip_repeats=True))
    with pytest.raises(UserError, match="depends on the pixels"):
        budget("640x480", skip_repeats=True)


def test_a_dry_run_allows_for_a_sample_without_repeats(stock_of, model_of, pages):
    def estimate(model):
        return json.loads(cli("train", "stage2", f"model={model}", f"data={pages}", "--dry-run", "--json"))

    skipping, stock = estimate(model_of("qwen3_vl", skip_repeats=True)), estimate(stock_of("qwen3_vl"))
    assert (skipping["memory_gib"], skipping["tokens"]) == (stock["memory_gib"], stock["tokens"])


@pytest.mark.parametrize(
    "family, more", [("smolvlm", ["train=mergers,llm", "lora.rank=2"]), ("qwen3_vl", ["--size", 3])]
)
def test_a_retrofit_heals_without_labels(family, more, stock_of, tmp_path):
    (tmp_path / "pages").mkdir()
    for number in range(8):
        page(30 * number).save(tmp_path / f"pages/{number}.png")
    short = "--max-new-tokens", 3, "--held-out", 2, "steps=2", "dtype=float32", "workers=0"
    command = "retrofit", stock_of(family), tmp_path / "pages", "--prompt", "What?", "--skip-repeats", *more, *short
    cli(*command, "--out", tmp_path / "out")
    tokens = {arm["name"]: arm["visual_tokens"] for arm in read_json(tmp_path / "out/results.json")["arms"]}
    assert tokens["retrofit"] < tokens["stock"] > tokens["smaller pictures, shrunk"]
    assert tokens.get("skipping, not healed") == (None if "--size" in more else tokens["retrofit"])
    assert ModelSource(str(tmp_path / "out/export")).pixels.resolution.boldness == 2
    assert metrics(tmp_path / "out/train")[0]["loss"] > 0
