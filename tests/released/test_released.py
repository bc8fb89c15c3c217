"""What a release stored still opens, resumes and scores the same."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import transformers

from tests.helpers import cli, metrics
from tests.released.write import last_logits
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import tracking_id
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.each import ForEach, format_1_key
from vlm_merger.support.files import digest, read_json, stamp

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
# The releases had these wrong: empty intervals, verdicts from three pictures, and rows that kept their own picture.
MENDED = {
    "intervals", "over_questions", "with_seeds", "verdict", "pareto", "blind_answer", "blind_accuracy", "blind",
    "warnings", "digests",
}  # fmt: skip


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def expected(request, tmp_path, monkeypatch):
    """Also moves into a fresh copy of the release's files."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return read_json(tmp_path / "expected.json")


def assert_close(found, expected):
    """Another processor rounds otherwise."""
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["run", "lora", "elastic", "lm"])
def test_a_stopped_run_goes_on_as_it_would_have(expected, name):
    run, saved = expected["training"][name], metrics(name)[:2]
    tracked_as = tracking_id(Path(name))
    cli(*run["command"].split(), f"out={name}")
    assert tracking_id(Path(name)) == tracked_as
    assert metrics(name)[:2] == saved  # with their times, so these steps were not run again
    assert_close(metrics(name, "loss", "grad_norm"), run["steps"])


def test_the_same_commands_assemble_and_train_the_same_model(expected):
    shutil.rmtree("model")
    cli("assemble", "--vision", "stock", "--out", "model")
    cli(*expected["training"]["run"]["command"].split(), "out=again", "feature_cache=null")
    assert_close(metrics("again", "loss", "grad_norm"), expected["training"]["run"]["steps"])


def test_the_feature_cache_is_still_found(expected):
    before = set(Path("features").rglob("*"))
    cli(*expected["training"]["run"]["command"].split(), "out=again")
    assert set(Path("features").rglob("*")) == before and len(before) > 7


def test_models_give_the_same_logits(expected):
    for name, logits in expected["logits"].items():
        cli("export", name, "--out", f"{name}-again")
        assert_close([last_logits(name), last_logits(f"{name}-again")], [logits, logits])
    assert_close(last_logits("elastic-export", size=4, video_size=2), expected["elastic logits"])


def test_an_exports_own_code_still_runs(expected):
    answerer = Answerer(ModelSource("run-export"), device="cpu")
    prompt = answerer.encode(question_about("What is this?", ["0.png"], ["clip.mp4"]))
    model = transformers.AutoModelForImageTextToText.from_pretrained("run-export", trust_remote_code=True)
    logits = model(**answerer.preprocessing.model_inputs([prompt])).logits[0, -1, :16]
    assert_close(logits.tolist(), expected["logits"]["run-export"])


def test_a_prepared_set_keeps_its_splits_when_it_is_prepared_again(expected):
    def sides():
        stores = Store("data"), Store("data", "held_out")
        return [(store.fingerprint, [row.sample for row in store]) for store in stores]

    before = sides()
    assert [len(samples) for _, samples in before] == [7, 2]
    assert before[0][0] == read_json(Path("run/run.json"))["identity"]["data"]
    cli("data", "prepare", "rows.jsonl", "--held-out", 2, "--workers", 1, "--out", "data")
    assert sides() == before and Store("data").manifest["format_version"] == 3


def without(keys, rows):
    return [{key: value for key, value in row.items() if key not in keys} for row in rows]


def contains(found, stored):
    """A later release may add keys."""
    if isinstance(stored, dict):
        return all(key in found and contains(found[key], value) for key, value in stored.items() if key not in MENDED)
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(contains, found, stored))
    return found == (pytest.approx(stored, rel=1e-3, abs=1e-5) if isinstance(stored, float) else stored)


def test_models_score_as_they_did(expected):
    for name in ("run", "elastic"):
        cli("eval", f"{name}-export", "--data", "data", "--max-new-tokens", 4, "--blind", "--out", "again.json")
        (stored,) = without(["data", "prefill"], [read_json(Path(f"{name}.json"))])
        assert contains(read_json(Path("again.json")), stored)
    cli("lm", "eval", "lm-export", "--lengths", 96, "--samples", 2, "--out", "again.json")
    assert contains(read_json(Path("again.json"))["rows"], read_json(Path("lm.json"))["rows"])
    budget = cli("budget", "--video", "640x480x8", "--model", "run-export", "--json")
    assert contains(json.loads(budget), expected["budget"])
    assert contains(json.loads(cli("inspect", "run-export", "--image", "0.png", "--json")), expected["inspection"])


@pytest.mark.parametrize("metric", ["exact_match", "word_f1"])
def test_results_compare_as_they_did(expected, metric):
    """Also by a metric that came after them."""
    cli("compare", "run.json", "elastic.json", "--metric", metric, "--out", "again")
    cli("compare", "run.json", "elastic.json", "--out", shutil.copytree("comparison", "replaced"))
    stored = read_json(Path("comparison/results.json")) | {"metric": metric}
    found = read_json(Path("again/results.json"))
    assert "shows nothing" in found["warnings"][0] and contains(found, stored)


def test_a_finished_study_is_not_trained_again(expected, monkeypatch):
    stored = without(["prefill_ms"], read_json(Path("study/results.json"))["arms"])
    results = {file: read_json(file) for file in Path("study/arms").rglob("eval*.json")}
    monkeypatch.setattr("vlm_merger.workflows.training.run_stage", None)
    cli("study", "study.yaml", "--out", "study")
    assert contains(read_json(Path("study/results.json"))["arms"], stored)
    assert sorted(Path("study/arms").rglob("eval*.json")) == sorted(results) and len(results) == 2
    for file, before in results.items():  # only the prefill is timed anew, for all arms together
        assert contains(read_json(file), before | {"prefill": {}})


def point_the_answers_here():
    """Their record knew the folder's place and each file's exact time, and an archive keeps neither."""
    note = Path(".answers.csv.json")
    record = read_json(note)
    written_in = Path(re.search(r'"([^"]+/photos)"', Path("unanswered/manifest.json").read_text())[1])
    asked = Answerer(ModelSource("stock"), device="cpu"), ForEach("What?", None, 3)
    assert record["asked"] == format_1_key(*asked, written_in)
    record["asked"] = format_1_key(*asked, Path("photos"))
    record["rows"] = {digest(row["file"], stamp(f"photos/{row['file']}")[:2]): row for row in record["rows"].values()}
    note.write_text(json.dumps(record))


def test_finished_work_of_the_later_formats_goes_on(expected):
    if "later" not in expected:
        pytest.skip("this release had no retrofit, sweep or folder of answers")
    point_the_answers_here()
    kept = {file: file.read_bytes() for file in [Path("answers.csv"), *Path("retrofit/export").iterdir()]}
    answered = Store("answered").identity
    scores = [arm["score"] for arm in read_json(Path("retrofit/results.json"))["arms"]]
    cli("compare", "sweep", *Path("sweep/evaluations").glob("*.json"), "--metric", "word_f1", "--out", "compared")
    assert read_json(Path("compared/results.json"))["smaller_pictures"]
    for command in expected["later"].values():
        cli(*command.split())
    assert {file: file.read_bytes() for file in kept} == kept and Store("answered").identity == answered
    assert [arm["score"] for arm in read_json(Path("retrofit/results.json"))["arms"]] == scores
    assert not list(Path().glob("answers.earlier*"))
