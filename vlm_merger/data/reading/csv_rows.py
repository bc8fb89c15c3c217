"""Rows of CSV and TSV, as spreadsheets and pandas save them. A workbook's header is found in the same way."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from vlm_merger.data import limits
from vlm_merger.data.reading.answers import listed
from vlm_merger.data.reading.json_rows import Rows, open_text
from vlm_merger.data.reading.keys import MEDIA_FILE, ROLES, plain
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

SUFFIXES = (".csv", ".tsv")
DELIMITERS = "\t,;|"
TITLE_LINES = 30  # the most that may stand above the header
LONGEST_HEADING = 200  # characters
MEDIA_KEYS = {*ROLES["image"], *ROLES["video"]}
KNOWN_KEYS = {key for keys in ROLES.values() for key in keys} | {"instruction", "text"}

NumberedCells = tuple[int, list[str] | BadRow]  # its number from 1, and its cells


def read_csv_rows(path: Path) -> Rows:
    """Every cell is text."""
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = lines_of(file, path)
        head = list(islice(lines, TITLE_LINES + 1))
        if not head:
            return
        split = [[] if line.startswith("sep=") else cells_of(line, delimiter_of(line)) for line in head]
        above = find_header(split, str(path))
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


def parsed(lines: Iterator[str], delimiter: str, above: int, path: Path) -> Iterator[NumberedCells]:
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


def filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def known_headings(cells: Sequence[str]) -> int:
    """How many known keys a line names. A line with a file's name or a long text is a row, whatever else it holds."""
    if any(len(cell) > LONGEST_HEADING or MEDIA_FILE.search(cell) for cell in filled(cells)):
        return 0
    return len(KNOWN_KEYS.intersection(map(plain, cells)))


def find_header(lines: Sequence[Sequence[str]], where: str) -> int:
    """The position of the first line that names the most known keys, or else of the first with several cells."""

    def rank(position: int) -> tuple[int, int]:
        return known_headings(lines[position]), min(2, len(filled(lines[position])))

    header = max(range(len(lines)), key=rank, default=0)
    title = " ".join(cell for cells in lines[:header] for cell in filled(cells))
    if title:
        log.print(f"{where}: the header is line {header + 1}. What is above it is not read: {title:.60}")
    return header


def keyed_rows(lines: Iterable[NumberedCells], where: str) -> Rows:
    """The first line is the header. Empty lines are no rows, and nor is the header where it is repeated."""
    header: list[str] = []
    for number, cells in lines:
        if isinstance(cells, BadRow):
            yield number, cells
        elif not header:
            header = header_of(cells, f"{where}, line {number}")
        elif filled(cells) and [plain(cell) or name for cell, name in zip(cells, header, strict=False)] != header:
            yield number, row_of(header, cells)


def header_of(cells: list[str], where: str) -> list[str]:
    header = [plain(cell) or f"column_{number}" for number, cell in enumerate(cells, start=1)]
    if len(set(header)) < len(header):
        raise UserError(f"{where}: two columns are named {next(n for n in header if header.count(n) > 1)!r}.")
    return header


def row_of(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if filled(cells[len(header) :]):
        return BadRow("invalid CSV", f"{len(cells)} cells under {len(header)} headings. Is a delimiter not quoted?")
    row = {name: cell.strip(" \xa0") for name, cell in zip(header, cells, strict=False)}
    return {name: listed(cell) if name in MEDIA_KEYS else cell for name, cell in row.items()}
