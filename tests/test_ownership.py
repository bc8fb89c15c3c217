"""We delete or overwrite only what we wrote, and a place has one writer."""

import shutil
import sys

import pytest

from tests.helpers import chat, cli, run, write_rows
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_folder, read_json


@pytest.fixture(scope="module")
def result(model, mixed, tmp_path_factory):
    file = tmp_path_factory.mktemp("result") / "eval.json"
    cli("eval", model, "--data", mixed, "--limit", 2, "--max-new-tokens", 1, "--out", file)
    return file


@pytest.fixture
def commands(model, mixed, settings, result, tmp_path):
    rows, out = write_rows(tmp_path / "rows.jsonl", [chat("q", "a")]), tmp_path / "out"
    out.mkdir()
    return {
        "prepare": ["data", "prepare", rows, "--workers", 1, "--out", out],
        "compare": ["compare", result, "--out", out],
        "train": ["train", "stage1", *settings, f"out={out}"],
        "study": ["study", "study/tiny", "--out", out],
        "export": ["export", model, "--out", out],
        "eval": ["eval", model, "--data", mixed, "--limit", 1, "--max-new-tokens", 1, "--out", out / "mine.json"],
        "lm eval": ["lm", "eval", model, "--out", out / "mine.json"],
        "budget": ["budget", "--image", "64x64", "--plot", out / "mine.png"],
    }


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("prepare", "manifest.json"),
        ("prepare", "report.json"),
        ("compare", "results.json"),
        ("compare", "results.md"),
        ("compare", "report.html"),
        ("compare", "accuracy.png"),
        ("train", "run.json"),
        ("train", "metrics.jsonl"),
        ("study", "study.json"),
        ("study", "results.md"),
        ("export", "config.json"),
        ("eval", "mine.json"),
        ("lm eval", "mine.json"),
        ("budget", "mine.png"),
    ],
)
def test_a_file_of_the_users_is_never_replaced(commands, tmp_path, command, name):
    (file := tmp_path / "out" / name).write_text('{"format_version": 1, "mine": true}')
    with pytest.raises(UserError, match=r"lost|not an empty folder"):
        cli(*commands[command])
    assert list(file.parent.iterdir()) == [file] and read_json(file)["mine"]


@pytest.mark.parametrize("command", ["prepare", "compare", "eval", "budget"])
def test_our_own_output_is_replaced_and_the_rest_stays(commands, tmp_path, command):
    (tmp_path / "out/parts").mkdir()
    (mine := tmp_path / "out/parts/engine.arrow").write_text("mine")
    cli(*commands[command])
    cli(*commands[command])
    assert mine.read_text() == "mine"


def test_a_report_that_the_user_edited_is_theirs(commands, tmp_path):
    cli(*commands["compare"])
    (report := tmp_path / "out/results.md").write_text("My view.\n" + report.read_text())
    with pytest.raises(UserError, match=r"results.md .*Move it away"):
        cli(*commands["compare"])
    report.rename(tmp_path / "out/mine.md")
    cli(*commands["compare"])


def test_a_set_of_model_written_answers_is_not_prepared_over(commands, talkative, tmp_path):
    rows = write_rows(tmp_path / "open.jsonl", [chat("What is this?")])
    cli("data", "prepare", rows, "--unanswered", "--workers", 1, "--out", tmp_path / "open")
    cli("data", "answer", tmp_path / "open", "--model", talkative, "--max-new-tokens", 2, "--out", tmp_path / "out")
    with pytest.raises(UserError, match="could be lost"):
        cli(*commands["prepare"])


def test_a_second_writer_in_another_process_is_refused(tmp_path):
    second = (
        "import sys, pathlib, vlm_merger.support.files as f; f.atomic_folder(pathlib.Path(sys.argv[1])).__enter__()"
    )
    with atomic_folder(tmp_path / "export") as scratch:
        (scratch / "weights").write_text("whole")
        assert "in use by another run" in run(sys.executable, "-c", second, tmp_path / "export", check=False).stderr
    assert (tmp_path / "export/weights").read_text() == "whole"
    shutil.rmtree(tmp_path / "export")
    assert not list(tmp_path.iterdir())
