"""The part of the conformance suite that needs other processes. All families share each launch."""

import json
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from tests.families.test_conformance import messages_of
from tests.helpers import OLDEST, cli, metrics, run, run_on_two_ranks
from tests.training.reference import train_plainly
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer, model_inputs, question_about
from vlm_merger.families import FAMILIES, family_of
from vlm_merger.training.config import load_config

RUNS = {
    "zero-1": ["zero=1", "lora.rank=2"],
    "zero-2": ["zero=2"],
    "zero-3": ["zero=3", "train=mergers,llm,vision"],
}
EXPERT_LORA = "qwen3_5_moe", "zero-3-lora"


@pytest.fixture(scope="module")
def chosen(request):
    """The families that `-k` has left."""
    wanted = {item.callspec.params.get("family") for item in request.session.items if hasattr(item, "callspec")}
    return [family for family in FAMILIES if family in wanted]


@pytest.fixture(scope="module")
def plans(chosen, model_of, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families-on-two-ranks")
    shared = [*settings, "steps=2", "batch_size=5", "pack_tokens=300", "checkpoint_layers=2"]
    runs = {(family, name): changes for family in chosen for name, changes in RUNS.items()}
    runs[EXPERT_LORA] = ["zero=3", "lora.rank=2"]
    plans = {
        (family, name): [*shared, f"model={model_of(family)}", f"out={folder / family / name}", *changes]
        for (family, name), changes in runs.items()
    }
    run_on_two_ranks(folder, "stage2", plans, {})
    return plans


@pytest.mark.parametrize("family, name", [*product(FAMILIES, RUNS), EXPERT_LORA])
def test_two_ranks_give_the_plain_references_losses_and_gradients(plans, family, name):
    config = load_config("stage2", plans[family, name])
    assert json.loads(Path(config.out, "outcome.json").read_text())["error"] is None
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=5e-4, atol=0)


@pytest.fixture(scope="module")
def cases(chosen, model_of, media, tmp_path_factory):
    """For each family a stock export, one with code, an elastic inheriting_spec and `drop`; each with its question and sizes."""
    folder, cases = tmp_path_factory.mktemp("families-exported"), {}
    pictures = question_about("What is this?", [media / "b.png", media / "c.png"])
    with_video = question_about("What is this?", [media / "c.png"], [media / "clip.mp4"])
    for family in chosen:
        for kind, assembly, sample, sizes in [
            ("stock", {"merger": "mlp", "size": 8}, pictures, {}),
            ("code", {}, with_video, {}),
            ("elastic", {"sizes": (2, 3, 4), "inherit": True}, with_video, {"size": 2, "video_size": 4}),
            ("drop", {"merger": "drop", "size": 5, "inherit": True}, with_video, {}),
        ]:
            if kind == "drop" and not family_of(family).drops_tokens:
                continue
            cli("export", source := model_of(family, **assembly), "--out", export := folder / f"{family}-{kind}")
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


@pytest.mark.parametrize(
    "family, kind",
    [
        *product(FAMILIES, ["stock", "code", "elastic"]),
        *((family, "drop") for family in FAMILIES if family_of(family).drops_tokens),
    ],
)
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
        expected = answerer.model(**model_inputs([prompt], answerer.preprocessing)).logits[0]
    torch.testing.assert_close(found["logits"], expected, rtol=1e-4, atol=1e-4)
    assert found["answer"] == answerer.answer([prompt], 3)[0]


def test_the_stock_class_refuses_an_export_with_code(cases, family):
    with pytest.raises(Exception, match="trust_remote_code=True"):
        getattr(transformers, family_of(family).stock_class.__name__).from_pretrained(cases[family, "code"][1])
