"""data_prep/sroie.py, on drawn receipts in SROIE's layout."""

import json
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image, ImageDraw

from data_prep import sroie
from vlm_merger.data.store import Store

COMPANIES = [
    "ACME STORES SDN BHD",
    "Acme Stores (M) Sdn. Bhd.",
    "RESTORAN BLUE WAVE",
    "RSTORAN BLUE WAVE",
    "CORNER SHOP",
    "ZED",
]


@pytest.fixture
def root(tmp_path):
    """Printed row r of a receipt is a bar of grey r, with two boxes: the right one is listed first, and sits higher."""
    for name in ("img", "box", "key"):
        (tmp_path / name).mkdir()
    for number, company in enumerate(COMPANIES):
        picture, lines = Image.new("L", (200, 340), 255), []
        for row in range(11):
            ImageDraw.Draw(picture).rectangle((0, 30 * row + 8, 200, 30 * row + 22), 20 * row)
            picture.putpixel((8 * number, 30 * row + 15), 255)  # so that no two receipts are one picture
            for left, top, text in [(120, 30 * row + 5, f"1,{row}00"), (10, 30 * row + 9, f"R{number}")]:
                corners = left, top, left + 60, top, left + 60, top + 16, left, top + 16
                lines.append(",".join(map(str, (*corners, text))))
        picture.save(tmp_path / f"img/{number}.jpg", quality=100)
        (tmp_path / f"box/{number}.csv").write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
        (tmp_path / f"key/{number}.json").write_text(json.dumps({"company": company, "total": f"{number}.00"}))
    return tmp_path


def test_a_band_shows_the_rows_that_its_answer_has(root):
    sroie.main(root, root / "out")
    rows = [row for row in Store(root / "out") if row.source == "bands"]
    assert {len(row.sample.turns[1].text.splitlines()) for row in rows} == {5, 6}
    for row in rows:
        lines = [line.split() for line in row.sample.turns[1].text.splitlines()]
        column = np.asarray(Image.open(row.roots.open(row.sample.media[0].places[0])))[:, 100]
        seen = sorted({round(grey / 20) for grey in column.tolist() if grey < 230})
        assert [line[1] for line in lines] == [f"1,{printed}00" for printed in seen] and lines[0][0][0] == "R"


@pytest.mark.parametrize("seed", range(4))
def test_a_company_is_on_one_side_however_it_is_spelled(root, seed):
    sides = sroie.split(list(sroie.read_receipts(root)), 0.5, seed, None)
    train, held_out = ({int(receipt.picture.stem) for receipt in sides[side]} for side in ("train", "held_out"))
    assert train | held_out == set(range(6)) and not train & held_out and min(len(train), len(held_out)) >= 2
    assert all((a in train) == (b in train) for a, b in [(0, 1), (2, 3)])


def test_the_prepared_sides_share_no_receipt(root):
    sroie.main(root, root / "out", held_out=0.5)
    stores = [Store(root / "out", split) for split in ("train", "held_out")]
    train, held_out = ({Path(row.sample.media[0].places[0]["path"]).name[0] for row in store} for store in stores)
    assert not train & held_out and sum(len(store.by_source()["fields"]) for store in stores) == 12


@pytest.mark.parametrize(
    "file, content, message",
    [
        ("box/2.csv", "1,2,3,TOTAL", "2.csv, line 1: expected eight"),
        ("box/2.csv", "", "2.csv is empty"),
        ("key/3.json", "{}", "3.json must have a company"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(root, capsys, file, content, message):
    (root / file).write_text(content)
    with pytest.raises(typer.Exit):
        sroie.main(root, root / "out")
    assert message in capsys.readouterr().err and not (root / "out").exists()
