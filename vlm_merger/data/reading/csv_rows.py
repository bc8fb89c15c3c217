"""Rows of CSV and TSV, as spreadsheets and pandas save them."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from vlm_merger.data import limits
from vlm_merger.data.reading.headers import TITLE_LINES, Line, header_among, keyed_rows, known_headings, report_title
from vlm_merger.data.reading.text_files import open_text
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError

SUFFIXES = (".csv", ".tsv")
DELIMITERS = "\t,;|"


def read_csv_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Every cell is text."""
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = lines_of(file, path)
        if not (head := list(islice(lines, TITLE_LINES + 1))):
            return
        split = [[] if line.startswith("sep=") else cells_of(line, delimiter_of(line)) for line in head]
        above = header_among(split)
        report_title(split[:above], str(path))
        table = parsed(chain(head[above:], lines), delimiter_of(head[above]), above, path)
        yield from keyed_rows(table, str(path))


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: the limit is {limits.MAX_ROW_CHARACTERS:,} characters.")
        if "\0" in line:
            raise UserError(f"{path}, line {number}: a NUL character, so this is no UTF-8 table. Save it as CSV UTF-8.")
        yield line


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def delimiter_of(line: str) -> str:
    """The one that would make the best header of the line."""

    def rank(delimiter: str) -> tuple[int, int]:
        cells = cells_of(line, delimiter)
        return known_headings(cells), len(cells)

    return max(DELIMITERS, key=rank)


def parsed(lines: Iterator[str], delimiter: str, above: int, path: Path) -> Iterator[Line]:
    """`lines` begin with the header, which has `above` lines before it."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if above + reader.line_num > line or line == above + 1:  # it has swallowed other rows, or is the header
                raise UserError(f"{path}, line {line}: a quotation mark is not closed properly ({error}).") from None
            yield line, BadRow("invalid CSV", f"{error}. Put the cell in quotation marks, and double those inside it")
