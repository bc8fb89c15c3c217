import shlex
import signal
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file

from tests.helpers import cli, metrics, noise, prepared, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.families import family_of
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.results import Answer, Result, Task
from vlm_merger.search.trials import Trials
from vlm_merger.support.files import read_json
from vlm_merger.support.terminal import log
from vlm_merger.training.train import StageTrainer
from vlm_merger.workflows.verdict import SEARCHED, how_to, verdict

SHORT = "--max-new-tokens", 3, "--held-out", 2, "steps=3", "dtype=float32", "workers=0"


def write_pictures(folder, count=8):
    folder.mkdir(exist_ok=True)
    for seed in range(count):
        noise(192, 192, seed).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def finished(teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrofit")
    command = "retrofit", teacher, write_pictures(folder / "pictures"), "--prompt", "What?", "--size", 3, *SHORT
    return folder / "out", command, cli(*command, "--out", folder / "out")


def test_a_folder_of_pictures_becomes_a_stock_export_and_a_verdict(finished):
    out, _, printed = finished
    summary = read_json(out / "results.json")
    tokens = {arm["name"]: arm["visual_tokens"] for arm in summary["arms"]}
    assert tokens == {"stock": 36, "retrofit": 16, "smaller pictures, capped": 16, "smaller pictures, shrunk": 16}
    assert summary["arms"][0]["score"] == 100 and len(summary["smaller_pictures"][0]["points"]) > 3
    assert summary["verdict"][0] == "Too few to tell." and "smaller" not in " ".join(summary["verdict"])
    assert summary["verdict"][0] in printed and "references are model-written" in printed
    assert "trained on" not in printed and (len(Store(out / "answered")), summary["questions"].popitem()[1]) == (6, 2)
    for name in ("results.md", "report.html"):
        assert summary["verdict"][1] in (out / name).read_text().replace("&#39;", "'").rpartition("Verdict")[2]
    assert not any((out / "export").glob("*.py")) and (out / "export/inheritance.json").exists()
    assert not (out / "features").exists()
    assert read_json(out / "export/training.json")["stages"][0]["held_out_losses"][-1][0] == 3


def test_too_few_pictures_are_called_so_before_a_model_is_loaded(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "load_base", lambda *_: 1 / 0)
    with log.capture() as said, pytest.raises(ZeroDivisionError):
        cli(*finished[1], "--out", tmp_path / "out")
    assert "about 2 different pictures or texts, and a verdict needs at least 8" in said.get()


def test_a_stopped_one_resumes_with_its_own_rows_to_the_same_weights(finished, teacher, tmp_path, monkeypatch):
    command = "retrofit", teacher, write_pictures(tmp_path / "pictures"), *finished[1][3:], "--out", tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="The same command resumes"):
        patch.setattr(StageTrainer, "restore", lambda _: signal.raise_signal(signal.SIGTERM))
        cli(*command)
    assert len(metrics(tmp_path / "out/train")) == 1
    write_pictures(tmp_path / "pictures", 12)
    cli(*command)
    found, expected = (load_file(out / "export/model.safetensors") for out in (tmp_path / "out", finished[0]))
    assert all(found[name].equal(expected[name]) for name in expected)

    cli(*command)
    assert len(Store(tmp_path / "out/answered")) == 10 and (tmp_path / "out/model.earlier-1/export").exists()


def test_rows_about_one_picture_stay_together_and_written_answers_are_kept(tmp_path):
    family_of("idefics3").write_random(tmp_path / "model")
    write_pictures(tmp_path)
    rows = [{"image": f"{n // 2}.png", "question": f"Q{n}?", "answer": f"A{n}"} for n in range(16)]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "set")
    keys = "teacher=null", "model.merger=ttr_conv", "--max-pixels", 1
    printed = cli(
        "retrofit", tmp_path / "model", tmp_path / "set", "--size", 5, *SHORT, *keys, "--out", tmp_path / "out"
    )
    train, held = (Store(tmp_path / "out/data", split) for split in ("train", "held_out"))
    assert (len(train), len(held)) == (14, 2) and not set(train.hashes) & set(held.hashes)
    assert "learned your answers" in printed and "model-written" not in printed
    arms = read_json(tmp_path / "out/results.json")["arms"]
    assert arms[1]["merger"] == "ttr_conv 5×5" and arms[1]["visual_tokens"] == arms[2]["visual_tokens"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--size", 2], "--size must be above 2"),
        (["--size", 9], "8"),
        (["--size", 3, "learning_rate=1"], "Did you mean 'lr'"),
        (["--size", 3, "model.size=4"], "the command's own arguments"),
    ],
)
def test_a_slip_is_refused_before_anything_is_written(teacher, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        cli("retrofit", teacher, tmp_path, *arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_the_users_is_refused(finished, tmp_path):
    (tmp_path / "features").mkdir()
    with pytest.raises(ValueError, match="is not part of a retrofit"):
        cli(*finished[1], "--out", tmp_path)


def test_the_advice_on_shrinking_gives_the_model_that_was_scored(finished, tmp_path):
    out = finished[0]
    file = Path(read_json(out / "results.json")["arms"][3]["runs"][0]["file"])
    advice = how_to({"shrink": 1.5}, Arm("", [Result(file, scored := read_json(file), {})]))
    cli(*shlex.split(advice.partition("vlm-merger ")[2])[:-1], tmp_path / "model")
    cli("eval", tmp_path / "model", "--data", out / "answered", "--max-new-tokens", 3, "--out", tmp_path / "eval.json")
    assert read_json(tmp_path / "eval.json")["rows"] == scored["rows"]


def arm(name, right, tokens=16, rows=100):
    answers = {(row, 1): Answer(float(row < right), "", "", "") for row in range(rows)}
    return Arm(name, [Result(Path(), {"visual_tokens": tokens}, {"task": Task(right, answers)})])


@pytest.mark.parametrize(
    "stock, ours, rivals, conclusion, reason",
    [
        (80, 78, (50, 60), "The retrofit beats smaller pictures.", "+18.0 points"),
        (80, 60, (30, 40), "The retrofit beats smaller pictures.", "costs 25% of the score"),
        (80, 78, (50, 76), "No difference shown.", "shows no difference"),
        (80, 50, (78, 40), "Just make your pictures smaller.", "Set max_pixels=0."),
        (0, 5, (0, 0), "This shows nothing.", "scores 0"),
    ],
)
def test_the_verdict_needs_a_lead_over_the_best_rival(stock, ours, rivals, conclusion, reason):
    arms = [arm("stock", stock, 36), arm("retrofit", ours), *(arm(str(n), right) for n, right in enumerate(rivals))]
    found = verdict(arms, ["task"], {str(n): {"max_pixels": n} for n in range(2)}, "export")
    assert found[0] == conclusion and reason in " ".join(found)
    assert ("max_pixels" in " ".join(found)) == ("Just make" in conclusion)


@pytest.mark.parametrize("rows, conclusion", [(7, "Too few to tell."), (8, "The retrofit beats smaller pictures.")])
def test_the_best_case_wins_from_the_number_of_pictures_that_is_named(rows, conclusion):
    arms = [arm(name, right, rows=rows) for name, right in [("stock", 100), ("retrofit", 100), ("capped", 0)]]
    assert verdict(arms, ["task"], {"capped": {"max_pixels": 1}}, "export")[0] == conclusion


def test_the_search_brings_a_rival_that_skips_blank_paper(teacher, tmp_path, monkeypatch):
    (tmp_path / "pages").mkdir()
    for seed in range(8):
        page = Image.new("RGB", (256, 256), "white")
        page.paste(noise(64, 64, seed))
        page.save(tmp_path / f"pages/{seed}.png")
    scores = Trials.scores

    def only_skipping_is_right(self, candidate, groups):
        found = scores(self, candidate, groups)
        return found._replace(ours=found.questions * ("boldness" in candidate.changes))

    monkeypatch.setattr(Trials, "scores", only_skipping_is_right)
    cli("retrofit", teacher, tmp_path / "pages", "--prompt", "What?", "--size", 3, *SHORT, "--out", tmp_path / "out")
    arms = {arm["name"]: arm for arm in read_json(tmp_path / "out/results.json")["arms"]}
    assert read_json(Path(arms[SEARCHED]["runs"][0]["file"]))["resolution"]["boldness"]
    assert arms[SEARCHED]["visual_tokens"] <= arms["retrofit"]["visual_tokens"]


def test_a_searched_rival_that_leads_is_named():
    arms = [arm("stock", 80, 36), arm("retrofit", 50), arm(SEARCHED, 78)]
    found = verdict(arms, ["task"], {SEARCHED: {"boldness": 3}}, "export")
    assert found[0] == "A setting that needs no training is better." and "boldness=3 keeps" in found[2]
