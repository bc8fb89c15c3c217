"""`ask`: streaming, sampling, a chat, and a whole folder."""

import csv
import json
import shutil

import pytest
from PIL import Image
from typer.testing import CliRunner

import vlm_merger
from tests.helpers import cli
from vlm_merger.cli.main import app
from vlm_merger.data.sample import Sample, Turn
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.questions import Outcome
from vlm_merger.model.errors import UserError


@pytest.fixture(scope="module")
def loaded(talkative):
    return vlm_merger.load(talkative)


def generated(model, sample, limit):
    return model.answerer.generate([model.answerer.encode(sample)], limit)[0]


def test_the_pieces_make_generates_answer_from_a_path_or_a_picture(loaded, media):
    for name in "abc":
        pieces = list(loaded.stream("What?", media / f"{name}.png", max_new_tokens=40))
        assert len(pieces) > 3 and "".join(pieces) == generated(
            loaded, question_about("What?", [media / f"{name}.png"]), 40
        )
    assert loaded.ask("What?", [Image.open(media / "c.png")], max_new_tokens=40) == "".join(pieces)


def test_sampling_follows_its_seed_and_its_limits(loaded):
    greedy, first, again, other, narrow, cold = (
        loaded.ask("What?", max_new_tokens=8, **options)
        for options in (
            {}, {"temperature": 1, "seed": 1}, {"temperature": 1, "seed": 1}, {"temperature": 1, "seed": 2},
            {"temperature": 5, "top_k": 1}, {"top_p": 1e-6},
        )
    )  # fmt: skip
    assert first == again and len({greedy, first, other}) == 3 and greedy == narrow == cold


def test_a_chat_keeps_the_system_prompt_the_picture_and_its_answers(loaded, talkative, media):
    command = ["ask", str(talkative), "--image", str(media / "a.png"), "--system", "Be a cat.", "--max-new-tokens", "4"]
    printed = CliRunner().invoke(app, command, input="What?\n\nWhy?\n", catch_exceptions=False).stdout
    asked = question_about("What?", [media / "a.png"])
    turns = [Turn("system", ["Be a cat."]), *asked.turns]
    first = generated(loaded, Sample(turns, asked.media), 4)
    second = generated(loaded, Sample([*turns, Turn("assistant", [first]), Turn("user", ["Why?"])], asked.media), 4)
    assert printed == f"{first}\n{second}\n" and first != generated(loaded, asked, 4)


def test_each_file_is_answered_once_and_a_bad_one_is_named(loaded, talkative, media, tmp_path, monkeypatch):
    folder, out = shutil.copytree(media, tmp_path / "photos"), tmp_path / "answers.jsonl"
    (folder / "more").mkdir()
    (folder / "more/bad.JPG").write_text("no picture")
    command = "ask", talkative, "--each", folder, "--out", out, "--max-new-tokens", 3
    assert "4 of 5 files" in cli(*command, "What?")
    rows = list(map(json.loads, (whole := out.read_bytes()).splitlines()))
    assert [row["file"] for row in rows] == ["a.png", "b.png", "c.png", "clip.mp4", "more/bad.JPG"]
    assert rows[1]["answer"] == loaded.ask("What?", folder / "b.png", max_new_tokens=3)
    assert rows[3]["answer"] == loaded.ask("What?", videos=folder / "clip.mp4", max_new_tokens=3)
    assert rows[4]["answer"] is None and "bad.JPG" in rows[4]["error"]

    asked, answer_group = [], Answerer.answer_group
    monkeypatch.setattr(Answerer, "answer_group", lambda *given: asked.extend(given[1]) or answer_group(*given))
    out.write_bytes(whole[:70])
    shutil.copy(folder / "a.png", folder / "more/bad.JPG")
    assert "5 of 5 files" in cli(*command, "What?") and len(asked) == 1
    with pytest.raises(UserError, match="another question"):
        cli(*command, "Why?")
    out.write_text(out.read_text().replace("a.png", "my note"))
    with pytest.raises(UserError, match="would be lost"):
        cli(*command, "What?")


def test_in_csv_no_answer_or_name_is_a_formula(loaded, media, tmp_path, monkeypatch):
    texts = ['=HYPERLINK("x")', "+1", " -1", "@a", 'Plain, "quoted",\nin two lines: é']
    (folder := tmp_path / "photos").mkdir()
    for number in range(5):
        shutil.copy(media / "a.png", folder / f"={number}.png")
    monkeypatch.setattr(Answerer, "answer_group", lambda *given: list(map(Outcome, texts)))
    for _ in range(2):
        assert [row["answer"] for row in loaded.ask_each("What?", folder, tmp_path / "a.csv")] == texts
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["answer"] for row in rows] == [*(f"'{text}" for text in texts[:4]), texts[4]]
    assert rows[0]["file"] == "'=0.png"
