"""The one rule: change any input and the result is made again; change nothing that matters and no model is loaded."""

import csv
import os
import shutil
from contextlib import chdir
from dataclasses import fields, replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import cli, noise, write_rows
from vlm_merger import UserError
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.prefill import answer_timed
from vlm_merger.model.sizing import Resolution
from vlm_merger.search import asking
from vlm_merger.support.files import read_json
from vlm_merger.support.reuse import key_of

PREPARE = "data prepare rows.jsonl --workers 1 --out data"
COMMANDS = {
    "eval": "eval model --data data --max-new-tokens 3 --out eval.json",
    "compare": "compare model --data data --max-new-tokens 3 --no-pictures --out compared",
    "sweep": "sweep model --data open --max-new-tokens 3 --visual-tokens 4 --minimise tokens --out swept",
    "answer": "data answer open --model model --max-new-tokens 3 --out answered",
    "each": "ask model What? --each photos --max-new-tokens 3 --out answers.csv",
    "retrofit": "retrofit model photos --prompt What? --size 3 --held-out 2 --max-new-tokens 3 --no-pictures "
    "--out mine steps=1 dtype=float32",  # in bfloat16, cached features keep the rounding of their batch
}
OUT = {name: command.partition("--out ")[2].split()[0] for name, command in COMMANDS.items()}


def prepare():
    cli(*PREPARE.split())
    cli(*["data", "prepare", "photos", "--prompt", "What?", "--unanswered", "--workers", "1", "--out", "open"])


@pytest.fixture(scope="module")
def finished(teacher, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("reuse")):
        shutil.copytree(teacher, "model")
        Path("photos").mkdir()
        for seed in range(5):
            noise(96, 96, seed).save(f"photos/{seed}.bmp")
        rows = [{"image": f"photos/{n}.bmp", "question": "What?", "answer": "A cat."} for n in range(5)]
        write_rows(Path("rows.jsonl"), rows)
        prepare()
        for command in COMMANDS.values():
            cli(*command.split())
    return folder


@pytest.fixture
def work(finished, tmp_path, monkeypatch):
    """Moves into a copy, in which every file has a new place and time. Returns a function that runs a command again."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy", copy_function=shutil.copy))
    prepare()
    done, load, answer = {}, ModelSource.load_base, Answerer.answer_group

    def noting_load(source, *arguments):
        done["loads"] += 1
        return load(source, *arguments)

    def noting_answers(answerer, questions, batch_size):
        outcomes = answer(answerer, questions, batch_size)
        done["answers"] += sum(not outcome.fault for outcome in outcomes)
        return outcomes

    def noting_timed(answerer, question):
        done["answers"] += 1
        return answer_timed(answerer, question)

    monkeypatch.setattr(ModelSource, "load_base", noting_load)
    monkeypatch.setattr(asking, "answer_timed", noting_timed)
    monkeypatch.setattr(Answerer, "answer_group", noting_answers)

    def again(name, *more):
        done.update(loads=0, answers=0)
        cli(*COMMANDS[name].split(), *more)
        return dict(done)

    return again


def outcome(name, out):
    """What a user takes from the command."""
    if name == "each":
        return Path(out).read_text()
    if name == "answer":
        return {split: found["fingerprint"] for split, found in read_json(Path(out, "manifest.json"))["splits"].items()}
    if name == "eval":
        return read_json(Path(out))["rows"]
    if name == "sweep":
        result = read_json(Path(out, "sweep.json"))
        return result["inputs"], [(tried["choosing"], tried["confirming"]) for tried in result["tried"]]
    files = [Path(arm["runs"][0]["file"]) for arm in read_json(Path(out, "results.json"))["arms"]]
    rows = [[(row["reference"], row["answer"]) for row in read_json(file)["rows"]] for file in files]
    losses = read_json(Path(out, "export/training.json"))["stages"][0]["losses"] if name == "retrofit" else []
    return rows, [round(loss, 4) for _, loss in losses]


def change_a_picture():
    """Its size and its time stay."""
    status = os.stat("photos/0.bmp")
    noise(96, 96, 99).save("photos/0.bmp")
    os.utime("photos/0.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    prepare()
    return []


def change_the_last_weight():
    weights = load_file("model/model.safetensors")
    weights["model.language_model.layers.0.mlp.down_proj.weight"][-1, -1] += 1
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    return []


def change_the_template():
    template = Path("model/chat_template.jinja")
    template.write_text("Be brief.\n" + template.read_text())
    return []


CHANGES = {
    "a picture": change_a_picture,
    "a weight": change_the_last_weight,
    "the template": change_the_template,
    "the limit": lambda: ["--max-new-tokens", 5],
    "the pixels": lambda: ["--max-pixels", 4096],
    "the dtype": lambda: ["--dtype", "bfloat16"],
}
CASES = [(name, change) for name in ("eval", "answer") for change in CHANGES]
CASES += [("sweep", change) for change in ("the limit", "the dtype")]
CASES += [("compare", "a picture"), ("compare", "the limit"), ("each", "a picture")]
CASES += [("retrofit", change) for change in ("a picture", "a weight", "the limit")]


@pytest.mark.parametrize("name, change", CASES)
def test_another_input_gives_what_a_new_folder_gives(work, name, change):
    options = CHANGES[change]()
    assert work(name, *options)["answers"]
    fresh = f"fresh{Path(OUT[name]).suffix}"
    work(name, *options, "--out", fresh)
    assert outcome(name, OUT[name]) == outcome(name, fresh)


@pytest.mark.parametrize("name", COMMANDS)
def test_what_does_not_matter_loads_no_model(work, name):
    Path("model/README.md").write_text("My model.")
    incidental = {"compare": ["--metric", "anls"], "retrofit": ["--metric", "anls", "workers=0", "save_every=7"]}
    assert work(name, *incidental.get(name, ["--batch-size", 1])) == {"loads": 0, "answers": 0}
    assert not list(Path().rglob("*earlier*"))


@pytest.mark.parametrize("name", ["eval", "compare", "answer", "each"])
def test_one_new_picture_costs_one_answer(work, name):
    noise(96, 96, 5).save("photos/5.bmp")
    with Path("rows.jsonl").open("a") as rows:
        rows.write('{"image": "photos/5.bmp", "question": "What?", "answer": "A dog."}\n')
    prepare()
    assert work(name)["answers"] == 1


@pytest.mark.parametrize("name", ["eval", "compare", "sweep", "answer"])
def test_a_failure_is_never_kept(work, name):
    expected, other = outcome(name, OUT[name]), ("--out", f"other{Path(OUT[name]).suffix}")
    os.rename("photos/0.bmp", "away.bmp")
    work(name, *other)
    assert outcome(name, other[1]) != expected
    assert work(name, *other)["loads"] == 0
    os.rename("away.bmp", "photos/0.bmp")
    work(name, *other)
    assert outcome(name, other[1]) == expected


def test_every_field_of_a_setting_is_an_input():
    usual = Resolution()
    others = [replace(usual, **{field.name: getattr(usual, field.name) + 1}) for field in fields(usual)]
    assert len({key_of(resolution) for resolution in [usual, *others]}) == len(others) + 1


def test_a_finished_result_is_set_aside_and_comes_back(work):
    scores, model = Path("eval.json").read_bytes(), Path("mine/export/model.safetensors").read_bytes()
    work("eval", "--max-new-tokens", 2)
    assert Path("eval.earlier-1.json").read_bytes() == scores
    work("retrofit", "lr=0.5")
    assert Path("mine/model.earlier-1/export/model.safetensors").read_bytes() == model
    assert Path("mine/model.earlier-1/report.html").exists()
    assert Path("mine/export/model.safetensors").read_bytes() != model
    assert work("retrofit")["loads"] == 0 and Path("mine/export/model.safetensors").read_bytes() == model


def files_answered():
    with open("answers.csv", newline="") as file:
        return [row["file"] for row in csv.DictReader(file)]


def test_answers_stay_when_their_pictures_are_filed_away_and_go_with_their_file(work):
    shutil.move("photos", "done")
    Path("photos").mkdir()
    noise().save("photos/new.bmp")
    work("each")
    assert files_answered() == [*(f"{n}.bmp" for n in range(5)), "new.bmp"]
    os.remove("answers.csv")
    work("each")
    assert files_answered() == ["new.bmp"] and "0.bmp" not in Path(".answers.csv.json").read_text()


@pytest.mark.parametrize("edit", [lambda lines: lines[:-1], lambda lines: [lines[0], *lines[:0:-1]]])
def test_edited_answers_are_left_alone(work, edit):
    file = Path("answers.csv")
    file.write_bytes(edited := b"".join(edit(file.read_bytes().splitlines(keepends=True))))
    with pytest.raises(UserError, match="would be lost"):
        work("each")
    assert file.read_bytes() == edited
