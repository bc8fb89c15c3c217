"""Rows of CSV and TSV, as spreadsheets and pandas save them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from vlm_merger.data import limits
from vlm_merger.data.answers import listed
from vlm_merger.data.keys import ROLES, plain
from vlm_merger.data.sample import BadRow
from vlm_merger.errors import UserError
from vlm_merger.terminal import log

SUFFIXES = (".csv", ".tsv")
DELIMITERS = "\t,;|"
TITLE_LINES = 10  # the most that may stand above the header
MEDIA_KEYS = {*ROLES["image"], *ROLES["video"]}


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: the limit is {limits.MAX_ROW_CHARACTERS:,} characters.")
        if "\0" in line:
            raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
        yield line


def find_header(lines: list[str]) -> tuple[int, str]:
    """Its place and its delimiter: the first line that names a role, or else the first with the most cells."""
    known = {key for keys in ROLES.values() for key in keys}

    def merit(choice: tuple[int, str]) -> tuple[bool, int]:
        cells = [plain(cell) for cell in next(csv.reader([lines[choice[0]]], delimiter=choice[1]), []) if cell.strip()]
        names = all(len(cell) < 64 for cell in cells) and not known.isdisjoint(cells)
        return names, len(cells) if names or choice[0] == first else 0

    first = next(
        (place for place, line in enumerate(lines) if line.strip(DELIMITERS + " \r\n") and line[:4] != "sep="), 0
    )
    choices = [(place, delimiter) for place in range(first, len(lines)) for delimiter in DELIMITERS]
    return max(choices, key=lambda choice: (min(merit(choice), (True, 2)), -choice[0], merit(choice)), default=(0, ","))


def read_csv_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Every cell is text. Bytes that are not UTF-8 come through as surrogates, so that only their row is rejected."""
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        head = list(islice(lines_of(file, path), TITLE_LINES + 1))
        above, delimiter = find_header(head)
        if title := next((line for line in head[:above] if line.strip(DELIMITERS + " \n") and line[:4] != "sep="), ""):
            log.print(f"{path}: the header is line {above + 1}. What is above it is not read: {title.strip():.60}")
        file.seek(0)
        reader = csv.reader(islice(lines_of(file, path), above, None), delimiter=delimiter, strict=True)
        header: list[str] = []
        while True:
            line = above + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if above + reader.line_num > line or not header:  # it has swallowed other rows
                    raise UserError(
                        f"{path}, line {line}: a quotation mark is not closed properly ({error})."
                    ) from None
                yield (
                    line,
                    BadRow("invalid CSV", f"{error}. Put the cell in quotation marks, and double those inside it"),
                )
                continue
            if cells is None:
                return
            if not header:
                header = header_of(cells, f"{path}, line {line}")
            elif (
                any(map(str.strip, cells))
                and [plain(cell) or name for cell, name in zip(cells, header, strict=False)] != header
            ):
                yield line, row_of(header, cells)


def header_of(cells: list[str], where: str) -> list[str]:
    header = [plain(cell) or f"column_{number}" for number, cell in enumerate(cells, start=1)]
    if len(set(header)) < len(header):
        raise UserError(f"{where}: two columns are named {next(n for n in header if header.count(n) > 1)!r}.")
    return header


def row_of(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if any(map(str.strip, cells[len(header) :])):
        return BadRow("invalid CSV", f"{len(cells)} cells under {len(header)} headings. Is a delimiter not quoted?")
    row = {name: re.sub(r"^[ \xa0]+|[ \xa0]+$", "", cell) for name, cell in zip(header, cells, strict=False)}
    return {name: listed(cell) if name in MEDIA_KEYS else cell for name, cell in row.items()}
