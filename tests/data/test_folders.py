"""Every file of a folder is read or accounted for, and what vlm-merger wrote there is never data."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vlm_merger
from tests.data.common import HEADER, workbook, write_tar
from tests.helpers import chat, cli, noise, picture_bytes, prepared, write_clip
from vlm_merger.reports.drawing import figure, save
from vlm_merger.support.files import write_json

PICTURES = [f"{number}.jpg" for number in range(4)]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(PICTURES):
        noise(seed=seed).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def read(folder, out=None, **options):
    """Each row's file and answer, the reason for each file that is left out, and the reasons for rejected rows."""
    report, rows = prepared(folder, out or folder.with_name("data"), **options)
    found = [(row.sample.media[0].places[0].get("path"), row.sample.turns[-1].text) for row in rows]
    left_out = {name: entry["reason"] for entry in report["left_out"] for name in entry["files"]}
    return found, left_out, [entry["reason"] for entry in report["rejected"]]


def unanswered(names):
    return [(name, "") for name in names]


def test_a_table_of_some_pictures_hides_none_of_the_others(photos):
    (photos / "checked.csv").write_text(f"image,question,answer\n./1.jpg,What?,a cup\n{photos}/2.jpg,What?,a pot\n")
    labelled = [("1.jpg", "a cup"), ("2.jpg", "a pot")]
    assert read(photos, prompt="What?") == (labelled + unanswered(["0.jpg", "3.jpg"]), {}, [])
    found, left_out, _ = read(photos)
    assert found == labelled and list(left_out) == ["0.jpg", "3.jpg"] and "--prompt" in left_out["0.jpg"]
    assert "2 left out as a picture or video that no usable row names" in cli(
        "data", "prepare", photos, "--workers", 1, "--out", photos.with_name("data")
    )


def test_other_tables_are_no_annotations(photos):
    (photos / "budget.csv").write_text("month,spent\nMay,3\n")
    (photos / "0.jpg.json").write_text(json.dumps({"title": "0.jpg", "views": 3}, indent=2))
    pq.write_table(pa.table({"embedding": [[0.5]]}), photos / "vectors.parquet")
    write_tar(photos / "backup.tar", {"0.jpg": picture_bytes()})
    strays = {"budget.csv", "0.jpg.json", "vectors.parquet", "backup.tar"}
    found, left_out, rejected = read(photos, prompt="What?")
    assert (found, set(left_out), rejected) == (unanswered(PICTURES), strays, [])

    workbook(Rows=[HEADER, *([name, "How many?", 1] for name in PICTURES)]).save(photos / "labels.xlsx")
    (photos / "~$labels.xlsx").write_bytes(b"\x06Monday")
    found, left_out, rejected = read(photos)
    assert (found, set(left_out), rejected) == ([(name, "1") for name in PICTURES], {*strays, "~$labels.xlsx"}, [])
    assert read(photos / "*.xlsx", photos.with_name("data"))[0] == found

    (photos / "labels.csv").write_text("image,question,answer\n" + "".join(f"{n},How many?,1\n" for n in PICTURES))
    assert read(photos)[0] == found


def test_pictures_of_a_test_split_or_beside_a_packed_set_do_not_become_rows(photos):
    (photos / "test").mkdir()
    (photos / "3.jpg").rename(photos / "test/3.jpg")
    (photos / "train.csv").write_text("image,answer\n0.jpg,a cup\n")
    (photos / "val.csv").write_text("image,answer\n1.jpg,a pot\n")
    found, left_out, _ = read(photos, prompt="What?")
    assert found == [("0.jpg", "a cup"), ("2.jpg", "")] and set(left_out) == {"1.jpg", "test/3.jpg", "val.csv"}
    pq.write_table(pa.Table.from_pylist([{"image": {"bytes": picture_bytes()}, "label": "tea"}]), photos / "a.parquet")
    found, left_out, _ = read(photos, prompt="What?")
    assert found == [(None, "tea")] and {"0.jpg", "2.jpg", "train.csv"} < set(left_out)


def test_files_are_known_by_their_content_and_the_rest_is_accounted_for(photos, tmp_path, talkative, capsys):
    (photos / "0.jpg").rename(photos / "IMG_0")
    (photos / "1.jpg").rename(photos / "1.jfif")
    (photos / "2.jpg").write_text("<html>404</html>")
    write_clip(tmp_path / "clip.mp4").rename(photos / "4.dat")
    (tmp_path / "far").mkdir()
    noise().save(tmp_path / "far/5.png")
    for name, target in {"linked": "../far", "loop": ".", "up": "..", "dead": "gone", "6.png": "gone"}.items():
        (photos / name).symlink_to(target)
    os.mkfifo(photos / "pipe")
    for name in ("3.txt", "lone.txt", "README", ".DS_Store"):
        (photos / name).write_text("Tea.")
    found, left_out, rejected = read(photos, prompt="What?")
    assert found == [("1.jfif", ""), ("3.jpg", "Tea."), *unanswered(["4.dat", "IMG_0", "linked/5.png"])]
    assert set(left_out) == {"loop/", "up/", "dead", "pipe", "lone.txt", "README", ".DS_Store"}
    assert len(rejected) == 2 and "2.jpg" in rejected[0] and "6.png" in rejected[1]

    capsys.readouterr()
    answers = vlm_merger.load(talkative).ask_each("What?", photos, max_new_tokens=1)
    assert [row["file"] for row in answers if "error" not in row] == [name for name, _ in found]
    assert [row["file"] for row in answers if "error" in row] == ["2.jpg", "6.png"]
    said = capsys.readouterr().err
    assert all(name in said for name in [*left_out, "3.txt"])


def test_what_vlm_merger_wrote_among_the_pictures_is_not_data(photos, talkative):
    for name in ("answers.csv", "answers.jsonl"):
        cli("ask", talkative, "--each", photos, "--out", photos / name, "--max-new-tokens", 1, "What?")
    rows = photos.with_name("rows.parquet")
    pq.write_table(pa.Table.from_pylist([chat("<image>", "a", images=[{"bytes": picture_bytes()}])]), rows)
    prepared(rows, photos / "set")
    cli("data", "export", photos / "set", "--out", photos / "exported/mine.jsonl")
    shutil.copytree(photos / "set/parts", photos / "stopped/parts")
    shutil.copytree(talkative, photos / "model")
    write_json(photos / "model/vocab.json", {"question": 7})
    write_json(photos / "runs/mine/retrofit.json", {"format_version": 1, "identity": {}})
    noise().save(photos / "runs/mine/unsigned.png")
    for name in ("chart.png", "chart.pdf"):
        with figure(1, 1) as drawn:
            save(drawn, photos / name)
    for out in (photos / "data", photos / "data", photos):
        found, _, rejected = read(photos, out, prompt="What?")
        assert (found, rejected) == (unanswered(PICTURES), [])
    assert "4 of 4 files" in cli(
        "ask", talkative, "--each", photos, "--out", photos / "answers.csv", "--max-new-tokens", 1, "What?"
    )
    assert [answer for _, answer in read(photos / "exported", photos.with_name("again"))[0]] == ["a"]


def test_an_unchanged_folder_is_prepared_without_opening_a_picture(photos, monkeypatch, capsys):
    noise().save(photos / "4.png")
    first = read(photos, photos / "data", prompt="What?")[0]
    opened, open_path = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or open_path(path, *a, **k))
    assert read(photos, photos / "data", prompt="What?")[0] == first
    assert "Nothing has changed" in capsys.readouterr().err
    assert opened and not [path for path in opened if path.parent == photos]


def test_a_changed_folder_is_read_again(photos):
    read(photos, prompt="What?")
    (photos / "0.txt").write_text("Tea.")
    assert read(photos, prompt="What?")[0] == [("0.jpg", "Tea."), *unanswered(PICTURES[1:])]
    (photos / "3.jpg").rename(photos / "4.jpg")
    assert read(photos, prompt="What?")[0][-1] == ("4.jpg", "")
    (photos / "4.jpg").write_text("<html>404</html>")
    assert "4.jpg" in read(photos, prompt="What?")[2][0]
