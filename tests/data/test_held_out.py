"""Held-out means unseen, and a set's own files win."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.helpers import chat, cli, noise, write_rows
from vlm_merger.data.derived import split_in_two
from vlm_merger.data.hashes import Hashes, sampled_hash
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.model.errors import UserError
from vlm_merger.support.reuse import Kept


@pytest.fixture
def rows(tmp_path):
    """Two about each of 60 pictures, the second under another file's name."""
    for number in range(60):
        noise(16, 16, number).save(tmp_path / f"{number}.png")
        shutil.copy(tmp_path / f"{number}.png", tmp_path / f"copy-{number}.png")
    return [chat(f"<image>{q}", str(n), images=[f"{q}{n}.png"]) for n in range(60) for q in ("", "copy-")]


def sides(out, *arguments):
    cli("data", "prepare", *arguments, "--workers", 1, "--out", out)
    return [{row.sample.turns[1].text for row in Store(out, split)} for split in ("train", "held_out")]


def test_a_rows_side_follows_from_its_content_and_the_seed(rows, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", rows)
    train, held = sides(tmp_path / "all", file, "--held-out", 0.3)
    assert not train & held and 8 < len(held) < 28
    assert sides(tmp_path / "reseeded", file, "--held-out", 0.3, "--seed", 1)[1] != held
    some = write_rows(tmp_path / "some.jsonl", random.Random(0).sample(rows, 70))
    now_train, now_held = sides(tmp_path / "some", some, "--held-out", 0.3)
    assert now_train <= train and now_held <= held


def test_no_training_row_becomes_held_out_when_pictures_are_lost(rows, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", rows)
    train, held = sides(tmp_path / "data", file, "--held-out", 20)
    for number in (min(train), min(held)):
        for name in (f"{number}.png", f"copy-{number}.png"):
            (tmp_path / name).unlink()
    assert sides(tmp_path / "data", file, "--held-out", 20) == [train - {min(train)}, held - {min(held)}]


def test_a_file_that_is_listed_twice_is_not_on_both_sides(rows, tmp_path):
    files = [write_rows(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl")]
    train, held = sides(tmp_path / "data", *files, "--held-out", 10)
    assert held and not train & held


def test_overlap_with_rows_that_the_user_holds_out_is_refused(rows, tmp_path):
    write_rows(tmp_path / "train.jsonl", rows[20:])
    write_rows(tmp_path / "test.jsonl", rows[:20])
    (mixture := tmp_path / "mix.yaml").write_text("sources: [{path: '*.jsonl'}, {path: test.jsonl, split: held_out}]")
    with pytest.raises(UserError, match=r"20 training rows .*test.jsonl, row 0.*--overlap drop"):
        sides(tmp_path / "data", mixture)
    train, held = sides(tmp_path / "data", mixture, "--overlap", "drop")
    assert (len(train), len(held), train & held) == (50, 10, set())
    assert len(sides(tmp_path / "data", mixture, "--overlap", "allow")[0]) == 60


@pytest.mark.parametrize("seed", range(5))
def test_groups_are_the_rows_that_shared_media_link(seed):
    generator = random.Random(seed)
    rows = [generator.sample(range(1, 80), generator.choice([1, 1, 2, 3])) for _ in range(40)]
    linked = [set(row) for row in rows]
    for _ in rows:
        linked = [set().union(*(other for other in linked if other & own)) for own in linked]
    assert Hashes.of_rows(rows).groups().tolist() == list(map(min, linked))


def make_set(folder, seed, out="."):
    folder.mkdir()
    noise(seed=seed).save(folder / "a.png")
    sides(folder / out, write_rows(folder / "rows.jsonl", [chat("<image>", "a", images=["a.png"])]))


def picture_of(folder, **options):
    (store := Store(folder, **options)).require_media()
    return Reader(store[0].roots).decode(store[0].sample.media[0], 1, np.array)[0][0]


@pytest.mark.parametrize("out", [".", "prepared"])
def test_a_renamed_set_keeps_its_own_pictures(tmp_path, out):
    make_set(tmp_path / "words", 1, out)
    (tmp_path / "words").rename(tmp_path / "old")
    make_set(tmp_path / "words", 2, out)
    assert (picture_of(tmp_path / "old" / out) == np.array(noise(seed=1))).all()


def test_other_pictures_in_the_old_place_are_refused(tmp_path):
    make_set(tmp_path / "words", 1, "../data")
    (tmp_path / "words").rename(tmp_path / "old")
    make_set(tmp_path / "words", 2)
    with pytest.raises(UserError, match=r"a.png has changed.*media_root=DIR"):
        picture_of(tmp_path / "data")
    assert (picture_of(tmp_path / "data", media_root=tmp_path / "old") == np.array(noise(seed=1))).all()


def test_copies_with_the_same_pixels_stay_on_one_side(tmp_path, monkeypatch):
    exif, rows = Image.Exif(), []
    exif[305] = "A photo manager"
    for number in range(30):
        noise(16, 16, number).save(tmp_path / f"{number}.jpg")
        noise(16, 16, number).save(tmp_path / f"{number}-tagged.jpg", exif=exif)
        Image.open(tmp_path / f"{number}.jpg").save(tmp_path / f"{number}.png")
        rows += [chat("<image>", str(number), images=[f"{number}{end}"]) for end in (".jpg", "-tagged.jpg", ".png")]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    sides(tmp_path / "data", file)  # its parts know no pixels, so the next call cannot use them
    halves = split_in_two(store := Store(tmp_path / "data"), 0.3, 0, Kept(tmp_path / "kept")).values()
    later = [{store.sample(*row).turns[1].text for row in index.tolist()} for index in halves]
    train, held = sides(tmp_path / "data", file, "--held-out", 0.3)
    assert held and not train & held and later == [train, held]
    monkeypatch.setattr("vlm_merger.data.media.pixels_in_brief", None)  # what is kept needs no decoding
    again = split_in_two(store, 0.3, 0, Kept(tmp_path / "kept")).values()
    assert all(map(np.array_equal, again, halves))


def test_large_scans_that_differ_in_one_dot_are_told_apart(tmp_path):
    def write_form(name, row):
        page = Image.new("L", (1000, 1000), 255)
        page.putpixel((500, row), 0)
        page.save(tmp_path / name)
        return chat("<image>", name, images=[name])

    file = write_rows(tmp_path / "rows.jsonl", [write_form("a.tif", 30), write_form("b.tif", 31)])
    sides(tmp_path / "data", file)
    first, second = Store(tmp_path / "data")
    (media,), reader = first.sample.media, Reader(first.roots)
    assert media.content_hash != second.sample.media[0].content_hash
    # A set of format 2 has the sampled hash, and a run on one remembers it.
    older = replace(media, content_hash=sampled_hash(str(tmp_path / "a.tif")))
    assert older.content_hash != media.content_hash and reader.decode(older, 1, np.min)[0] == [0]
    assert Store(tmp_path / "data").among(np.array([older.content_hash], np.uint64), [0]).all()
    write_form("a.tif", 32)
    with pytest.raises(UserError, match="changed file"):
        reader.decode(media, 1, np.min)
