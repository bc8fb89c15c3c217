import shutil
import signal
from contextlib import nullcontext

import pytest
import yaml
from safetensors.torch import load_file

from tests.helpers import cli, metrics
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.evaluation.paper import PAPER_SCORES
from vlm_merger.reports.arms import unfairness
from vlm_merger.support.files import read_json
from vlm_merger.support.locks import InUse
from vlm_merger.training.config import Recipe, load_config
from vlm_merger.training.train import StageTrainer
from vlm_merger.workflows import training
from vlm_merger.workflows.compare import read_arms
from vlm_merger.workflows.study_config import load_study
from vlm_merger.workflows.training import choose_rate

SMALL = {
    "synthetic": {"rows": {"words": 12}, "held_out": 3},
    "base": {
        "model": {"vision": "random-qwen3-vl", "llm": "random-qwen3-vl"},
        "stages": {"stage2": {"batch_size": 4, "lr": 1e-3, "dtype": "float32", "save_every": 1}},
        "eval": {"max_new_tokens": 2},
    },
    "arms": {"ttr": None},
    "sweep": False,
}


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(SMALL))
    return lambda *overrides, out="out": cli("study", tmp_path / "study.yaml", "--out", tmp_path / out, *overrides)


def test_the_tiny_study(tiny_study):
    arms = {arm["name"]: arm for arm in read_json(tiny_study / "results.json")["arms"]}
    tokens = {name: (arm["visual_tokens"], len(arm["runs"])) for name, arm in arms.items()}
    assert tokens == {"mlp-2x2": (18, 2), "mlp-2x2-shrunk": (8, 1), "ttr_conv-3x3": (8, 2), "mean-3x3": (8, 1)}
    assert all(arm["prefill_ms"] > 0 for arm in arms.values()) and arms["ttr_conv-3x3"]["difference"]["with_seeds"]
    assert read_json(tiny_study / "results.json")["warnings"] == [
        "mlp-2x2-shrunk saw 44% of the pixels that mlp-2x2 saw, as it shrinks its pictures."
    ]
    full, shrunk, *_ = read_arms([str(tiny_study)], tiny_study)
    assert unfairness([full], shrunk) == [
        "mlp-2x2 saw 225% of the pixels that mlp-2x2-shrunk saw, as mlp-2x2-shrunk shrinks its pictures."
    ]
    steps = {
        (run.parts[-3], run.parts[-2]): metrics(run, "supervised_tokens") for run in tiny_study.glob("arms/*/*/stage2")
    }
    assert all(steps[arm, "seed-0"] == steps["mlp-2x2", "seed-0"] for arm in arms)
    assert steps["ttr_conv-3x3", "seed-1"] == steps["mlp-2x2", "seed-1"] != steps["mlp-2x2", "seed-0"]
    pictures = len({path.read_bytes() for path in tiny_study.glob("data/*/media/*")})
    (curve,) = read_json(tiny_study / "results.json")["smaller_pictures"]
    assert curve["points"][0]["score"] == arms["mlp-2x2"]["runs"][0]["score"] and len(curve["points"]) > 3
    swept = (len(curve["points"]) - 1) * len(Store(tiny_study / "data/all", "held_out").hashes)
    assert 2 * pictures <= len(list(tiny_study.rglob("features/*/*/*.safetensors"))) <= 2 * pictures + swept


def test_a_broken_study_resumes_to_the_same_weights_and_passes_over_what_is_done(study, tmp_path, monkeypatch):
    study(out="whole")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="The same command resumes"):
        patch.setattr(StageTrainer, "restore", lambda _: signal.raise_signal(signal.SIGTERM))
        study()
    assert len(metrics(tmp_path / "out/arms/ttr/seed-0/stage2")) == 1
    study()
    found, expected = (
        load_file(tmp_path / out / "arms/ttr/seed-0/export/model.safetensors") for out in ("out", "whole")
    )
    assert all(found[name].equal(expected[name]) for name in expected)

    monkeypatch.setattr(training, "run_stage", None)  # from here on, training would fail
    shutil.rmtree(tmp_path / "whole")
    (tmp_path / "out").rename(tmp_path / "whole")
    study("base.eval.limit=2", out="whole")
    assert read_json(tmp_path / "whole/results.json")["questions"] == {"words": 2}
    assert read_json(tmp_path / "whole/arms/ttr/seed-0/eval.earlier-1.json")["questions"] > 2
    monkeypatch.setattr(ModelSource, "load_base", None)
    study("base.eval.limit=2", "base.eval.batch_size=1", "base.stages.stage2.save_every=9", out="whole")
    for change, named in [("base.stages.stage2.lr=2e-3", "lr"), ("base.model.options.keys=raw", "options")]:
        with pytest.raises(ValueError, match=f"ttr was run with other settings: .*{named}"):
            study(change, out="whole")


def test_the_search_sets_the_rate_of_every_seed_and_later_stages_keep_theirs(study, tmp_path):
    first = "base.stages.stage2=null", "base.stages.a={config: stage1, batch_size: 4, dtype: float32}"
    second = "base.stages.b={config: stage2, steps: 1, batch_size: 4, dtype: float32}"
    study(*first, second, "base.search.lr=[1.0e-9, 1.0e-3]", "base.seeds=0,1", "keep=exports")
    results = read_json(tmp_path / "out/results.json")
    (arm,), home = results["arms"], tmp_path / "out/arms/ttr"
    assert arm["lr"] == [1e-3, 2e-5] and [trial["chosen"] for trial in arm["search"]] == [False, True]
    assert [run["seeds"] for run in arm["runs"]] == [[0, 0], [1, 1]] and "edge of its search" in results["warnings"][-1]
    assert sorted(path.name for path in (home / "seed-1").iterdir() if path.name[0] != ".") == [
        "a-lr0.001", "b", "eval.json", "export",
    ]  # fmt: skip
    assert not list(home.rglob("checkpoint-*"))


def test_a_diverged_rate_is_never_chosen():
    assert [trial["chosen"] for trial in choose_rate({1e-3: 2.0, 1e-2: None, 1e-4: 3.0})] == [True, False, False]
    with pytest.raises(ValueError, match="diverged"):
        choose_rate({1e-3: None})


def test_a_run_in_other_hands_or_a_failed_one_holds_up_no_other(study, tmp_path, monkeypatch):
    def locked(folder, wait=False):
        if folder.name == "seed-1":
            raise InUse
        return nullcontext()

    arms = "arms.mean={model: {merger: mean}}", "arms.ttr={model: {vision: ./gone}}"
    with pytest.raises(ValueError, match=r"ttr, seed 0 failed: .*gone"):
        study(*arms)
    assert (tmp_path / "out/arms/mean/seed-0/eval.json").exists()
    (notes := tmp_path / "out/arms/ttr/notes.txt").write_text("mine")
    monkeypatch.setattr("vlm_merger.workflows.study.locked", locked)
    study(arms[0], "arms.mean.seeds=0,1")
    assert (tmp_path / "out/arms/ttr/seed-0/eval.json").exists() and not (tmp_path / "out/results.json").exists()
    assert notes.exists()


@pytest.mark.parametrize(
    "change, message",
    [
        ("arms.last={model: {merger: ttx}}", "arm last: Unknown merger"),
        ("arms.last={stages: {stage2: {learning_rate: 1}}}", "arm last, stage2.*learning_rate"),
        ("arms.last={sede: 1}", "seeds"),
        ("arms.a/b={}", "cannot name a folder"),
        ("base.stages.stage2.seed=1", "sets seed itself"),
        ("baseline=mlp", "not among the arms"),
        ("baseline=ttr-4x4", "not among the arms"),
        ("synthetic.rows.wrods=5", "unknown kind"),
    ],
)
def test_a_slip_in_any_arm_is_refused_before_anything_runs(study, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        study(change)
    assert not (tmp_path / "out").exists()


def test_no_arm_is_scored_on_its_training_rows(study, mixed):
    with pytest.raises(ValueError, match="scored on its training rows"):
        study("synthetic=null", f"base.stages.stage2.data={mixed}")


def test_nor_on_those_rows_in_another_order(study, mixed, media, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(reversed(mixed.with_name("rows.jsonl").read_text().splitlines())))
    cli("data", "prepare", tmp_path / "rows.jsonl", "--media-root", media, "--out", tmp_path / "again")
    with pytest.raises(ValueError, match="100% of the questions"):
        study("synthetic=null", f"base.stages.stage2.data={mixed}", f"base.eval.data={tmp_path / 'again'}")


def test_an_elastic_arm_as_the_baseline_stands_for_its_default_size(study, tmp_path):
    study("base.model.sizes=3,4", "base.model.merger=ttr_multi", "base.model.size=4", "baseline=ttr")
    assert read_json(tmp_path / "out/results.json")["baseline"] == "ttr-4x4"


def test_the_shipped_studies(tmp_path):
    _, arms = load_study("study/paper", [], tmp_path)
    assert [f"{arm.model.merger} {arm.model.size}×{arm.model.size}" for arm in arms] == list(PAPER_SCORES)
    keys = *Recipe.model_fields, "caps", "image", "video"
    for arm in arms:
        for name in ("stage1", "stage2"):
            assert all(getattr(arm.stages[name], key) == getattr(load_config(name), key) for key in keys)
    for name in ("cpu", "coarse", "elastic"):
        _, arms = load_study(f"study/{name}", [], tmp_path)
        assert all((arm.search, arm.seeds[0]) == (arms[0].search, arms[0].seeds[0]) for arm in arms)
        assert name == "elastic" or (arms[0].search and all(arm.stages == arms[0].stages for arm in arms))
