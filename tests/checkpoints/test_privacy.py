"""An export holds nothing about single rows."""

import json
import shutil

import pytest

from tests.helpers import chat, cli, write_rows
from vlm_merger.support.files import read_json


def train_on(code, stock, folder, out):
    write_rows(folder / "rows.jsonl", [chat("What is the door code?", code)])
    cli("data", "prepare", folder / "rows.jsonl", "--workers", 1, "--out", folder / f"data-{code}")
    cli("train", "stage2", f"model={stock}", f"data={folder}/data-{code}", f"out={out}", "steps=1", "dtype=float32")
    return folder / f"data-{code}"


def trained_on(model, data, out):
    cli("eval", model, "--data", data, "--max-new-tokens", 1, "--out", out)
    return read_json(out)["trained_on"]


@pytest.fixture
def home(stock, tmp_path):
    train_on("481516", stock, tmp_path / "home", tmp_path / "home/run")
    cli("export", tmp_path / "home/run", "--out", tmp_path / "home/export")
    return tmp_path / "home"


def test_only_the_owner_of_the_run_learns_what_was_trained_on(home, tmp_path):
    data, elsewhere = home / "data-481516", shutil.copytree(home / "export", tmp_path / "elsewhere/export")
    assert trained_on(home / "export", data, tmp_path / "owner.json") == 1
    assert trained_on(elsewhere, data, tmp_path / "stranger.json") == 0

    fingerprints = [read_json(home / "run/run.json")["identity"][key] for key in ("data", "media")]
    assert not list(elsewhere.glob("*.npy"))
    for file in elsewhere.iterdir():
        assert not any(secret.encode() in file.read_bytes() for secret in [*filter(None, fingerprints), str(home)])


def test_an_export_of_an_export_still_finds_the_run(home, tmp_path):
    cli("export", home / "export", "--out", tmp_path / "deep/er/again")
    assert trained_on(tmp_path / "deep/er/again", home / "data-481516", tmp_path / "eval.json") == 1


def test_another_run_in_the_same_place_is_not_taken_for_its_own(home, stock, tmp_path):
    shutil.rmtree(home / "run")
    other = train_on("234200", stock, home, home / "run")
    cli("export", home / "run", "--out", home / "other")
    assert trained_on(home / "export", other, tmp_path / "eval.json") == 0


def test_exporting_an_older_export_again_leaves_its_marks_behind(home, tmp_path):
    older = shutil.copytree(home / "export", tmp_path / "older")
    shutil.copy(home / "run/trained_on.npy", older)
    stages = read_json(home / "run/checkpoint-1/checkpoint.json")["history"]
    (older / "training.json").write_text(json.dumps({"format_version": 1, "stages": stages}))
    assert trained_on(older, home / "data-481516", tmp_path / "older.json") == 1
    cli("export", older, "--out", tmp_path / "again")
    assert trained_on(tmp_path / "again", home / "data-481516", tmp_path / "again.json") == 0
    assert stages[0]["settings"]["data"] not in (tmp_path / "again/training.json").read_text()
