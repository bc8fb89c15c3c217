import base64
import io
import json
from dataclasses import replace

import pytest

from tests.data.common import outcomes
from tests.helpers import chat, cli, encode, noise, picture_bytes, prepared, write_clip, write_rows
from vlm_merger.data.store import Store
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json


def test_an_exported_set_prepares_to_the_same_tensors(encoder, mixed, media, tmp_path):
    inline = "data:image/png;base64," + base64.b64encode(picture_bytes()).decode()
    noise().save(scan := io.BytesIO(), "PDF", save_all=True, append_images=[noise(seed=1)])
    unlearned = chat("One", "1", "Two", "2")
    unlearned["messages"][1]["loss"] = False
    rows = [
        chat("<image>What?", "Noise", images=[inline]),
        chat("<video>When?", "Now", videos=["clip.mp4"], video_start=0.5, video_end=2, fps=4),
        chat("<video>What?", "Frames", videos=[["a.png", "a.png"]], fps=3),
        chat("Read <image> aloud.", "Two pages", images=[{"bytes": base64.b64encode(scan.getvalue()).decode()}]),
        unlearned,
    ]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "unusual", media_root=media)
    for number, data in enumerate([mixed, tmp_path / "unusual"]):
        cli("data", "export", data, "--out", file := tmp_path / f"{number}.jsonl")
        for before, after in zip(Store(data), prepared(file, tmp_path / str(number))[1], strict=True):
            old, new = encode(encoder, before), encode(encoder, after)
            assert old.input_ids.equal(new.input_ids) and old.supervised.equal(new.supervised)
            assert all(a.equal(b) for a, b in zip(old.patches, new.patches, strict=True))
    assert sorted(path.suffix for path in (tmp_path / "1-media").iterdir()) == [".pdf", ".png"]
    with pytest.raises(UserError, match="already exists"):
        cli("data", "export", mixed, "--out", file)


def test_a_models_answers_are_marked(talkative, media, tmp_path):
    cli("data", "prepare", media, "--prompt", "What?", "--unanswered", "--workers", 1, "--out", tmp_path / "open")
    cli("data", "answer", tmp_path / "open", "--model", talkative, "--max-new-tokens", 3, "--out", tmp_path / "data")
    cli("data", "export", tmp_path / "data", "--out", tmp_path / "rows.jsonl")
    question, answer = json.loads((tmp_path / "rows.jsonl").read_bytes().splitlines()[0])["messages"]
    assert question["content"][0] == {"type": "image", "image": str(media / "a.png")} and answer["model_written"]
    assert answer["content"] + "\n" == cli("ask", talkative, "--image", media / "a.png", "--max-new-tokens", 3, "What?")
    assert prepared(tmp_path / "rows.jsonl", tmp_path / "again")[0]["kept"] == len(Store(tmp_path / "data"))


def facts(data):
    """All that a set says of its rows, but where their files lie."""
    found = {}
    for split in ("train", "held_out"):
        store = Store(data, split)
        rows = []
        for row in store:
            media = [(replace(item, places=len(item.places)), item.content_hash) for item in row.sample.media]
            rows.append((row.source, row.sample.turns, media))
        found[split] = rows, store.by_source()
    return found


def round_trip(data, *options):
    file, again = data.with_suffix(".jsonl"), data.with_name(f"{data.name}-again")
    cli("data", "export", data, "--out", file)
    cli("data", "prepare", file, "--workers", 1, "--strict", "--out", again, *options)
    return again


def test_exporting_and_preparing_gives_the_same_set(talkative, folder):
    write_clip(folder / "clip.mp4", frames=30)
    noise().save(folder / "scan.tif", save_all=True, append_images=[noise(seed=1)])
    for number in range(8):
        noise(seed=number + 2).save(folder / f"{number}.png")
    answers = [{"answers": ["a", "b"]}, {"options": ["pot", "mug"], "answer": "mug"}, {}, {}]
    write_rows(folder / "asked.jsonl", [{"image": f"{n}.png", "question": "What?", **answers[n % 4]} for n in range(8)])
    unusual = [
        chat("<video>When?", "Now", videos=["clip.mp4"], video_start=0.5, video_end=2, fps=4),
        chat("<video>What?", "Frames", videos=[["a.png"] * 4], fps=3, video_start=0.5),
        chat("Read <image> and <image>.", "Three pages", images=["scan.tif", "a.png"], system="Be brief."),
        chat([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}], "Parts"),
    ]
    write_rows(folder / "unusual.jsonl", unusual)
    write_rows(folder / "markup.jsonl", [chat("What are <image> and <audio> for?", "As <bbox> is.")])
    (folder / "mix.yaml").write_text(
        "sources: [{path: asked.jsonl, held_out: 3}, {path: unusual.jsonl, name: odd},"
        " {path: markup.jsonl, ignore: [<image>, <audio>, <bbox>]}]"
    )
    prepared(folder / "mix.yaml", folder / "open", unanswered=True, strict=True)
    cli("data", "answer", folder / "open", "--model", talkative, "--max-new-tokens", 3, "--out", folder / "first")

    first, again = facts(folder / "first"), round_trip(folder / "first")
    assert facts(again) == first and not read_json(again / "report.json")["notes"]
    turns = [turn for rows, _ in first.values() for _, own, _ in rows for turn in own]
    assert (len(first["held_out"][0]), len(first["train"][1])) == (3, 3)
    assert sum(turn.by_model for turn in turns) == sum(bool(turn.references) for turn in turns) == 4
    assert {turn.cut_at for turn in turns} == {None, 3}


def test_an_exported_split_is_kept_and_protected(folder):
    rows = [chat(f"<image>{number}", "a", images=["a.png"]) for number in range(6)]
    file = write_rows(folder / "rows.jsonl", rows)
    cli("data", "prepare", file, "--held-out", 2, "--overlap", "allow", "--workers", 1, "--out", folder / "first")
    again = round_trip(folder / "first")
    assert facts(again) == facts(folder / "first")
    assert "4 training rows have the picture" in read_json(again / "report.json")["advice"][0]

    def sizes(*arguments):
        cli("data", "prepare", folder / "first.jsonl", *arguments, "--workers", 1, "--out", folder / "other")
        return [len(Store(folder / "other", split)) for split in ("train", "held_out")]

    assert sizes("--held-out", 3, "--overlap", "allow") == [3, 3]
    assert sizes("--ignore", "split") == [6, 0]
    with pytest.raises(UserError, match="--overlap drop"):
        sizes(file)
    (folder / "mix.yaml").write_text("sources: [{path: first.jsonl, name: mine}]")
    assert {row.source for row in prepared(folder / "mix.yaml", folder / "named")[1]} == {"mine"}


def test_an_exported_row_that_was_edited(folder):
    def edited(**facts):
        row = chat("Who?", "Ada", source="wiki", split="train")
        row["messages"][1] |= facts
        return row

    rows = [edited(references=["Eve", "Bob"]), edited(cut_at=4.0), edited(cut=False, cut_at=4), edited(cut_at="n/a")]
    corrected, saved_by_pandas, completed, wrong = outcomes(folder, rows)
    assert corrected.turns[1].references == ["Ada", "Eve", "Bob"]
    assert (saved_by_pandas.turns[1].cut_at, completed.turns[1].cut_at) == (4, None)
    assert "cut_at must be a number of tokens" in wrong


def test_other_rows_keep_their_own_meaning_of_those_keys(folder):
    row = chat("Who?", "Ada", source="wiki", split="test")
    row["messages"][1]["references"] = ["A book"]
    report, (found,) = prepared(write_rows(folder / "rows.jsonl", [row]), folder / "data")
    assert found.source.endswith("rows.jsonl") and not found.sample.turns[1].references
    assert [note["subject"] for note in report["notes"]] == ["the key 'references' is not read"]
