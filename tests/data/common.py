"""Rows, files and readings that the tests of data share."""

import io
import tarfile
import zipfile

import numpy as np
import openpyxl

from tests.helpers import prepared, write_rows
from vlm_merger.data.media import Reader

HEADER = ["image", "question", "answer"]


def llava(*texts, **media):
    return {
        "conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)],
        **media,
    }


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def pixels(row, item=0):
    return Reader(row.roots).decode(row.sample.media[item], 1, np.array)[0][0]


def texts(rows):
    return [[turn.text for turn in row.sample.turns] for row in rows]


def outcomes(folder, rows, **options):
    """Prepares the rows in `folder`. For each, its sample, or the reason why it is rejected."""
    padded = [*rows, {"question": "q", "answer": "a"}]  # since a set needs a usable row
    report, kept = prepared(write_rows(folder / "rows.jsonl", padded), folder / "prepared", **options)
    reasons = {entry["row"]: entry["reason"] for entry in report["rejected"]}
    samples = (row.sample for row in kept)
    return [reasons.get(number) or next(samples) for number in range(len(rows))]
