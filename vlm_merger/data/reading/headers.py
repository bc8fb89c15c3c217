"""From a table's cells to rows with keys, in the same way for CSV and for workbooks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vlm_merger.data.reading.answers import listed
from vlm_merger.data.reading.keys import MEDIA_FILE, ROLES, plain
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

TITLE_LINES = 30  # the most that may stand above the header
LONGEST_HEADING = 200  # characters
MEDIA_KEYS = {*ROLES["image"], *ROLES["video"]}
KNOWN_KEYS = {key for keys in ROLES.values() for key in keys} | {"instruction", "text"}

Line = tuple[int, list[str] | BadRow]  # its number from 1, and its cells


def filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def known_headings(cells: Sequence[str]) -> int:
    """How many known keys a line names. A line with a file's name or a long text is a row, whatever else it holds."""
    if any(len(cell) > LONGEST_HEADING or MEDIA_FILE.search(cell) for cell in filled(cells)):
        return 0
    return len(KNOWN_KEYS.intersection(map(plain, cells)))


def header_among(lines: Sequence[Sequence[str]]) -> int:
    """The position of the first line that names the most known keys, or else of the first with several cells."""

    def rank(position: int) -> tuple[int, int]:
        return known_headings(lines[position]), min(2, len(filled(lines[position])))

    return max(range(len(lines)), key=rank, default=0)


def report_title(above: Sequence[Sequence[str]], where: str) -> None:
    if title := [cell for cells in above for cell in filled(cells)]:
        log.print(f"{where}: the header is line {len(above) + 1}. What is above it is not read: {' '.join(title):.60}")


def keyed_rows(lines: Iterable[Line], where: str) -> Iterator[tuple[int, Any]]:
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
