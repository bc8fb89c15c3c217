"""Tables and folders as people have them."""

import base64
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.data.common import pixels, texts
from tests.helpers import chat, noise, picture_bytes, prepared, write_clip, write_rows
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError

TABLE = 'image,question,answer\na.png,"What, then?",007\na.png,Größe?,"two\nlines"\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", TABLE),
        ("rows.CSV", "\ufeff" + TABLE.replace("\n", "\r\n") + ",,\r\n"),
        ("rows.csv", "sep=;\n" + TABLE.replace(",", ";").replace("; then", ", then")),
        ("rows.tsv", TABLE.replace(",", "\t").replace("\t then", ", then")),
        ("rows.csv", "Our receipts\n\n" + TABLE.replace("image,question,answer", "Image , Question,ANSWER")),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(folder, name, text):
    (folder / name).write_bytes(text.encode())
    report, rows = prepared(folder / name, folder.with_name("data"))
    assert texts(rows) == [["What, then?", "007"], ["Größe?", "two\nlines"]] and not report["rejected"]
    assert all(row.sample.modality == "image" for row in rows)


def test_a_tables_faults_are_named(folder):
    (folder / "rows.csv").write_text(TABLE + "a.png,One, two?,3\n")
    report, rows = prepared(folder / "rows.csv", folder.with_name("data"))
    assert len(rows) == 2
    assert [(entry["line"], entry["reason"].partition(":")[0]) for entry in report["rejected"]] == [(5, "invalid CSV")]
    (folder / "rows.csv").write_text(TABLE.replace("007", '"007') + "a.png,q,a\n")
    with pytest.raises(UserError, match="line 2: a quotation mark"):
        prepared(folder / "rows.csv", folder.with_name("data"))


def test_multiple_choice_with_the_picture_in_a_cell(folder):
    cell = base64.b64encode(picture_bytes(kind="JPEG")).decode()
    (folder / "rows.tsv").write_text(f"index\timage\tquestion\tA\tB\tC\tanswer\n0\t{cell}\tWhat?\tpot\tmug\t\tB\n")
    _, (row,) = prepared(folder / "rows.tsv", folder.with_name("data"))
    assert row.sample.turns[0].text.startswith("What?\nA. pot\nB. mug\nAnswer") and row.sample.turns[1].text == "B"
    assert pixels(row).shape == (64, 96, 3)


def test_an_imagefolder(folder):
    (folder / "train").mkdir()
    (folder / "a.png").rename(folder / "train/a.png")
    (folder / "train/metadata.csv").write_text("file_name,text\na.png,A kettle.\n")
    assert texts(prepared(folder, folder.with_name("data"), prompt="What?")[1]) == [["What?", "A kettle."]]


def test_a_folder_saved_by_datasets(folder):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["pot", "mug"]))
    table = datasets.Dataset.from_dict({"image": [noise(seed=n) for n in (0, 1)], "label": [1, 0]}, features)
    datasets.DatasetDict(train=table, test=table).save_to_disk(folder / "saved")
    _, rows = prepared(folder / "saved", folder.with_name("data"), prompt="What?")
    assert texts(rows) == [["What?", "mug"], ["What?", "pot"]] and (pixels(rows[1]) == np.array(noise(seed=1))).all()


def test_a_bare_folder_needs_only_a_prompt(folder):
    write_clip(folder / "b.mp4")
    (folder / "._a.png").write_bytes(b"a Mac's own")
    (folder / "b.txt").write_text("Bars.\n")
    with pytest.raises(UserError, match="--prompt TEXT"):
        prepared(folder, folder / "data")
    for _ in range(2):  # the second time, the set lies among the pictures
        report, rows = prepared(folder, folder / "data", prompt="What?")
        assert texts(rows) == [["What?", ""], ["What?", "Bars."]] and not report["rejected"]
        assert [row.sample.modality for row in rows] == ["image", "video"]


def test_pictures_are_read_as_a_viewer_shows_them(folder):
    import pillow_heif

    pillow_heif.from_pillow(noise()).save(folder / "phone.heic", quality=100)
    noise().save(folder / unicodedata.normalize("NFD", "café.png"))
    Image.fromarray(np.linspace(0, 1.001, 64 * 64, dtype=np.float32).reshape(64, 64)).save(folder / "float.tiff")
    names = "phone.heic", unicodedata.normalize("NFC", "café.png"), "float.tiff"
    file = write_rows(folder / "rows.jsonl", [chat("<image>", "a", images=[name]) for name in names])
    phone, cafe, ramp = map(pixels, prepared(file, folder.with_name("data"))[1])
    assert np.abs(phone.astype(int) - noise()).mean() < 4 and (cafe == np.array(noise())).all()
    assert ramp.mean() == pytest.approx(127, abs=2)


@pytest.mark.parametrize(("name", "codec"), [("clip.mkv", "libx264"), ("clip.avi", "mpeg4")])
def test_a_video_that_is_cut_short_is_rejected(folder, name, codec):
    whole = write_clip(folder / name, frames=200, codec=codec).read_bytes()
    (folder / f"cut-{name}").write_bytes(whole[: len(whole) // 2])
    file = write_rows(folder / "rows.jsonl", [chat("<video>", "a", videos=[n]) for n in (name, f"cut-{name}")])
    report, rows = prepared(file, folder.with_name("data"))
    assert len(rows) == 1 and "cut short" in report["rejected"][0]["reason"]


def test_a_picture_that_was_replaced_since_is_not_read(folder):
    _, (row,) = prepared(write_rows(folder / "rows.jsonl", [chat("<image>", "a", images=["a.png"])]), folder / "data")
    noise(seed=5).save(folder / "a.png")
    with pytest.raises(BadRow, match="changed"):
        pixels(row)
