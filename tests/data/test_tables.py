"""Workbooks, text tables and multiple choice, as people save them."""

import base64
import csv
import datetime
import zipfile

import numpy as np
import pytest

from tests.data.common import HEADER, pixels, texts, workbook
from tests.helpers import noise, picture_bytes, prepared, write_rows
from vlm_merger.model.errors import UserError


def answers(file, **options):
    report, rows = prepared(file, file.parent.with_name("data"), **options)
    assert not report["rejected"] and all(row.sample.modality == "image" for row in rows)
    return [answer for _, answer in texts(rows)]


def test_a_workbooks_cells_are_read_as_they_are_shown(folder):
    cells = [
        (1, "General", "1"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        ("007", "@", "007"),
        (7, "000", "007"),
        (0.255, "0%", "26%"),
        (2.5, "0.00", "2.50"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-3, "#,##0.00\\ [$€-407];[Red]\\-#,##0.00\\ [$€-407]", "-3.00 €"),
        (0.5, "# ?/?", "0.5"),
        (False, "General", "FALSE"),
        (datetime.date(2024, 2, 1), "yyyy-mm-dd", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "yyyy-mm-dd hh:mm:ss", "2024-02-01 09:30:00"),
        (datetime.timedelta(hours=25, seconds=10), "[h]:mm:ss", "25:00:10"),
        (" café\nau lait ", "General", "café\nau lait"),
    ]
    book = workbook(Labels=[[], [None, "[Draft] labels"], [], [None, *HEADER], []])
    for row, (value, number_format, _) in enumerate(cells, start=6):
        for column, content in enumerate(["a.png", "What?", value], start=2):
            book.active.cell(row, column, content).number_format = number_format
    book.save(folder / "known by its content")
    assert answers(folder / "known by its content") == [text for _, _, text in cells]


def test_every_sheet_is_read_or_named(folder, capsys):
    book = workbook(
        Notes=[["Ask Monday's shift about these."]],
        First=[HEADER, ["a.png", "What?", "one"], [None, "And?", "two"]],
        Empty=[],
        Second=[["Answer", "Image", "Question"], ["three", "a.png", "What?"]],
        Old=[HEADER, ["a.png", "What?", "hidden"]],
        Test=[HEADER, ["a.png", "What?", "to score on"]],
    )
    book["First"].merge_cells("A2:A3")
    book["Old"].sheet_state = "hidden"
    book.save(folder / "book.xlsx")
    assert answers(folder / "book.xlsx") == ["one", "two", "three"]
    said = capsys.readouterr().err
    assert all(f"the sheet {name!r} is not read" in said for name in ("Notes", "Old", "Test"))
    assert "sheet 'Second': 1 rows, from row 2" in said


def test_an_opendocument_workbook(folder):
    def text(words):
        return f'<table:table-cell office:value-type="string"><text:p>{words}</text:p></table:table-cell>'

    number = '<table:table-cell office:value-type="float" office:value="1"><text:p>1</text:p></table:table-cell>'
    rows = "".join(map(text, HEADER)), text("a.png") + text("How many?") + number
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(folder / "book.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<office:body><table:table table:name="Rows">{table}</table:table></office:body>')
    assert answers(folder / "book.ods") == ["1"]


@pytest.mark.parametrize(
    "content", [b"PK\x03\x04 cut short", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)], ids=len
)
def test_a_damaged_workbook_is_named(folder, content):
    (folder / "book.xlsx").write_bytes(content)
    with pytest.raises(UserError, match=r"book\.xlsx cannot be read as a workbook"):
        answers(folder / "book.xlsx")


def test_a_far_stray_cell_is_named_before_it_takes_the_memory(folder):
    book = workbook(Rows=[HEADER, ["a.png", "What?", "tea"]])
    book.active["XFD100000"] = "x"
    book.save(folder / "book.xlsx")
    with pytest.raises(UserError, match="with XFD100000, the sheet 'Rows' spans more than"):
        answers(folder / "book.xlsx")


@pytest.mark.parametrize("title", ["[Draft] labels,,", "{v2}", "Question,What do we drink?,\n", "Labels, by Monday"])
def test_a_title_is_not_the_header(folder, title):
    (folder / "rows.csv").write_text(f'{title}\nimage, question, answer\na.png, "What, then?", image\n')
    assert answers(folder / "rows.csv") == ["image"]


def test_a_row_is_not_the_header(folder):
    (folder / "rows.txt").write_text("Meine Bilder\nBild\tFrage\tAntwort\na.png\tWas?\tlabel\n")
    assert answers(folder / "rows.txt", columns={"image": "Bild", "question": "Frage", "answer": "Antwort"}) == [
        "label"
    ]


def test_a_column_that_no_row_has_is_an_error(folder):
    (folder / "rows.csv").write_text("image,question,answer,corrected\na.png,What?,wrong,right\n")
    with pytest.raises(UserError, match="No row has the key 'corected' for the answer"):
        answers(folder / "rows.csv", columns={"answer": "corected"})
    assert answers(folder / "rows.csv", columns={"answer": "corrected"}) == ["right"]


def test_a_caption_that_is_not_utf8_is_refused(folder):
    (folder / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(UserError, match=r"a\.txt, line 1: this is not UTF-8"):
        prepared(folder, folder.with_name("data"), prompt="What?")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1)])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "question,answer\rq,tea\rq,café\r"),
        ("rows.jsonl", '{"question": "q", "answer": "tea"}\r\n\r\n{"question": "q", "answer": "café"}'),
    ],
    ids=["csv", "jsonl"],
)
def test_a_file_that_is_not_utf8_is_refused_whole(folder, name, text, encoding, line):
    (folder / name).write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=f"{name}, line {line}: this is not UTF-8 text.*Save it as UTF-8"):
        answers(folder / name)
    assert not folder.with_name("data").joinpath("manifest.json").exists()


def test_a_picture_is_found_by_the_index_of_the_row_that_holds_it(folder, monkeypatch):
    monkeypatch.setattr("vlm_merger.data.scan.PART_ROWS", 2)
    first, second = (base64.b64encode(picture_bytes(seed=seed)).decode() for seed in (1, 2))
    images = {"1000007": "7.0", "0": first, "x_1": "0", "9": "8", "7": second}
    with (folder / "rows.tsv").open("w", newline="") as file:
        rows = [[index, image, "What?", "tea"] for index, image in images.items()]
        csv.writer(file, delimiter="\t").writerows([["index", *HEADER], *rows])
    report, rows = prepared(folder / "rows.tsv", folder.with_name("data"))
    assert all(np.array_equal(pixels(row), noise(seed=seed)) for row, seed in zip(rows, (2, 1, 1, 2), strict=True))
    assert [(entry["line"], entry["reason"]) for entry in report["rejected"]] == [
        (5, "bad picture index: no row with the index 8 holds a picture")
    ]


def choices(folder, rows):
    """The options as the prompt lists them, with the answer; and the reasons for the rows that are rejected."""
    file = write_rows(folder / "rows.jsonl", [{"question": "Which?", **row} for row in rows])
    report, kept = prepared(file, folder.with_name("data"))
    found = [(question.splitlines()[1:-1], answer) for question, answer in texts(kept)]
    return found, [entry["reason"] for entry in report["rejected"]]


def test_each_options_letter_stands_once(folder):
    spellings = ["{}. {}", "{}.{}", "({}) {}", "{}) {}", "{}: {}", "[{}] {}", "{} - {}", "{}、{}", "（{}）{}"]
    rows = [
        {"options": [spelling.format(one, "Green."), spelling.format(two, "Red.")], "answer": answer}
        for spelling in spellings
        for one, two in ("AB", "ab")
        for answer in ("B", "(b)", "B)", "red", "Red.", spelling.format(two, "Red."))
    ]
    rows += [
        {"A": "A. Green.", "B": "B. Red.", "answer": "B"},
        {"options": "A. Green.\nB. Red.", "answer": "B"},
        {"options": ["1. Green.", "2. Red."], "answer": 2},
        {"question": "Which?\nA. Green.\nB. Red.", "options": ["Green.", "Red."], "answer": "B"},
    ]
    assert choices(folder, rows) == ([(["A. Green.", "B. Red."], "B")] * len(rows), [])


def test_an_option_keeps_its_own_words(folder):
    pairs = [
        ["A cat", "B cells"],
        ["Elvis", "B. B. King"],
        ["A. Lincoln", "Nixon"],
        ["A.D. 79", "B.C. 44"],
        ["A-frame", "B-tree"],
        ["1.5", "2.5"],
        ["1:30", "2:30"],
        ["B. Obama", "A. Lincoln"],
    ]
    rows = [{"options": pair, "answer": pair[1]} for pair in pairs]
    rows += [{"options": ["A. Elvis", "B. B. B. King"], "answer": "B. B. King"}]
    rows += [{"options": ["B. red", "A. green"], "answer": "A"}, {"options": ["A. x", "B. y"], "answer": "A. y"}]
    found, reasons = choices(folder, rows)
    assert found == [([f"A. {one}", f"B. {two}"], "B") for one, two in [*pairs, ["Elvis", "B. B. King"]]]
    assert "could mean A or B" in reasons[0] and "is no option's letter" in reasons[1]


@pytest.mark.parametrize(("positions", "letters"), [([1, 3, "2"], "ACB"), ([1, 2], "BC"), ([1, 3, 0], "BA")])
def test_positions_count_from_1_where_the_file_shows_that_they_do(folder, positions, letters):
    found, _ = choices(folder, [{"options": ["pot", "mug", "jug"], "answer": number} for number in positions])
    assert "".join(answer for _, answer in found) == letters
