"""The part of the conformance suite that needs other processes. All families share each launch."""

import json
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from tests.families.test_conformance import DISTINCT, messages_of
from tests.helpers import OLDEST, ROOT, cli, metrics, run, run_on_two_ranks
from tests.training.reference import train_plainly
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.families import FAMILIES, family_of
from vlm_merger.training.config import load_config

RUNS = {
    "zero-1": ["zero=1", "lora.rank=2"],
    "zero-2": ["zero=2"],
    "zero-3": ["zero=3", "train=mergers,llm,vision"],
    "zero-3-lora": ["zero=3", "lora.rank=2"],
}
ON_TWO_RANKS = [
    *product(FAMILIES, ["zero-3"]),
    *product(DISTINCT, ["zero-1", "zero-2"]),
    ("qwen3_5_moe", "zero-3-lora"),
]
PICTURES, WITH_VIDEO = (["b.png", "c.png"], []), (["c.png"], ["clip.mp4"])
# For each kind of export: how it is assembled, what it is asked about, and at which block sizes.
KINDS = {
    "stock": ({"merger": "mlp", "size": 8}, PICTURES, {}),
    "code": ({}, WITH_VIDEO, {}),
    "elastic": ({"sizes": (2, 3, 4), "inherit": True}, WITH_VIDEO, {"size": 2, "video_size": 4}),
    "drop": ({"merger": "drop", "size": 5, "inherit": True}, WITH_VIDEO, {}),
}
EXPORTS = [
    *product(FAMILIES, ["stock", "code"]),
    *product(DISTINCT, ["elastic"]),
    *((family, "drop") for family in DISTINCT if not family_of(family).needs_grid),
]


@pytest.fixture(scope="module")
def chosen(request):
    """The families that `-k` has left."""
    items = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    return {item.callspec.params.get("family") for item in items}


@pytest.fixture(scope="module")
def plans(chosen, model_of, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families-on-two-ranks")
    shared = [*settings, "steps=2", "batch_size=5", "pack_tokens=300", "checkpoint_layers=2"]
    plans = {
        (family, name): [*shared, f"model={model_of(family)}", f"out={folder / family / name}", *RUNS[name]]
        for family, name in ON_TWO_RANKS
        if family in chosen
    }
    run_on_two_ranks(folder, "stage2", plans, {})
    return plans


@pytest.mark.parametrize("family, name", ON_TWO_RANKS)
def test_two_ranks_give_the_plain_references_losses_and_gradients(plans, family, name):
    config = load_config("stage2", plans[family, name])
    assert json.loads(Path(config.out, "outcome.json").read_text())["error"] is None
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=5e-4, atol=0)


@pytest.fixture(scope="module")
def cases(chosen, model_of, media, tmp_path_factory):
    """Each export, with its source, its question and its sizes."""
    folder, cases = tmp_path_factory.mktemp("families-exported"), {}
    for family, kind in EXPORTS:
        if family in chosen:
            assembly, (pictures, videos), sizes = KINDS[kind]
            sample = question_about(
                "What is this?", [media / name for name in pictures], [media / name for name in videos]
            )
            source, export = model_of(family, **assembly), folder / f"{family}-{kind}"
            cli("export", source, "--out", export)
            cases[family, kind] = source, export, sample, sizes
    return cases


@pytest.fixture(scope="module", params=["current", "oldest"])
def outside(request, cases, media, tmp_path_factory):
    oldest = request.param == "oldest"
    if oldest and not OLDEST.is_dir():
        pytest.skip("transformers 5.17 is not installed beside this environment")
    asked = {
        f"{family} {kind}": {
            "folder": str(export),
            "remote": kind != "stock",
            "messages": messages_of(sample, media),
            "options": sizes and {"images_kwargs": {"merge_size": 2}, "videos_kwargs": {"merge_size": 4}},
        }
        for (family, kind), (_, export, sample, sizes) in cases.items()
        if not oldest or (OLDEST / "transformers/models" / family).is_dir()
    }
    (file := tmp_path_factory.mktemp("outside") / "cases").write_text(json.dumps(asked))
    variables = {"PYTHONPATH": OLDEST if oldest else "", "HF_MODULES_CACHE": file.with_name("code")}
    run(sys.executable, "-P", Path(__file__).with_name("outsider.py"), file, **variables)
    return torch.load(f"{file}.pt")


@pytest.mark.parametrize("family, kind", EXPORTS)
def test_an_export_loads_without_our_package(cases, outside, family, kind):
    if not (found := outside.get(f"{family} {kind}")):
        pytest.skip("this transformers is older than the model type")
    source, export, sample, sizes = cases[family, kind]
    answerer, classes = Answerer(ModelSource(str(source)), device="cpu", **sizes), family_of(family)
    prompt = answerer.encode(sample)
    assert found["class"] == (classes.stock_class if kind == "stock" else classes.model_class).__name__
    assert any(export.glob("*.py")) == (kind != "stock")
    assert found["ids"].tolist() == prompt.input_ids.tolist()
    with torch.no_grad():
        expected = answerer.model(**answerer.preprocessing.model_inputs([prompt])).logits[0]
    torch.testing.assert_close(found["logits"], expected, rtol=1e-4, atol=1e-4)
    assert found["answer"] == answerer.answer([prompt], 3)[0]


def test_an_exports_code_is_a_copy_of_ours(cases, family):
    carried = {file.name: file.read_bytes() for file in cases[family, "code"][1].glob("*.py")}
    assert "modeling.py" in carried
    assert carried == {name: (ROOT / "vlm_merger/model" / name).read_bytes() for name in carried}


def test_the_stock_class_refuses_an_export_with_code(cases, family):
    with pytest.raises(Exception, match="trust_remote_code=True"):
        getattr(transformers, family_of(family).stock_class.__name__).from_pretrained(cases[family, "code"][1])
