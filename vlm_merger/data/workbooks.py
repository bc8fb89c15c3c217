"""Rows of Excel and OpenDocument workbooks, from every sheet, with each cell as the text that it shows."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from vlm_merger.data.cell_text import number_formats, shown
from vlm_merger.data.headers import TITLE_LINES, filled, header_among, keyed_rows, known_headings, report_title
from vlm_merger.data.keys import MEDIA_FILE, OTHER_SPLITS, plain
from vlm_merger.errors import UserError
from vlm_merger.terminal import log

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # .xls, and any Excel workbook with a password
XLSX_MEMBER = "xl/workbook.xml"

Sheet = list[list[str]]  # from its first row and column, also where those are empty


def members_of(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as zipped:
            return zipped.namelist()
    except zipfile.BadZipFile:
        return []


def is_workbook(path: Path, head: bytes) -> bool:
    if not head.startswith(b"PK\x03\x04"):
        return head.startswith(COMPOUND_FILE)
    members = {XLSX_MEMBER, "xl/workbook.bin", "content.xml"}
    return path.suffix.lower() in SUFFIXES or not members.isdisjoint(members_of(path))


def read_workbook_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """A row's line is its number in its sheet."""
    sheets = without_notes(read_sheets(path), path)
    if any(member.startswith(("xl/media/", "Pictures/")) for member in members_of(path)):
        log.print(f"{path}: the pictures inside the workbook are not read. A row names its picture's file.")
    first = 0
    for name, sheet in sheets.items():
        where = f"{path}, sheet {name!r}"
        above = header_among(sheet[: TITLE_LINES + 1])
        report_title(sheet[:above], where)
        rows = list(keyed_rows(enumerate(sheet[above:], start=above + 1), where))
        if len(sheets) > 1:
            log.print(f"{where}: {len(rows):,} rows, from row {first:,}.")
        first += len(rows)
        yield from rows


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Those that are visible and not empty."""
    sheets, is_xlsx = {}, XLSX_MEMBER in members_of(path)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            formats = number_formats(path) if is_xlsx else {}
            for about in book.sheets_metadata:
                if about.visible != SheetVisibleEnum.Visible:
                    log.print(f"{path}: the sheet {about.name!r} is not read, since it is hidden.")
                    continue
                sheet = texts_of(book.get_sheet_by_name(about.name), formats.get(about.name, {}))
                if any(map(filled, sheet)):
                    sheets[about.name] = sheet
    except CalamineError as error:
        raise UserError(f"{path} cannot be read as a workbook: {error}. Is it damaged, or has it a password?") from None
    return sheets


def texts_of(sheet: CalamineSheet, formats: dict[tuple[int, int], str]) -> Sheet:
    texts = [
        [shown(value, formats.get((row, column), "")) for column, value in enumerate(values)]
        for row, values in enumerate(sheet.to_python(skip_empty_area=False))
    ]
    # A cell that is merged downwards, such as a picture's name beside its questions, belongs to each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for cells in texts[top + 1 : bottom + 1]:
            cells[left : left + 1] = texts[top][left : left + 1]
    return texts


def without_notes(sheets: dict[str, Sheet], path: Path) -> dict[str, Sheet]:
    """Leaves out the sheets that hold no rows to train on, unless those are all that there are."""
    tables = {name: sheet for name, sheet in sheets.items() if holds_rows(sheet)} or sheets
    chosen = {name: sheet for name, sheet in tables.items() if not OTHER_SPLITS.search(plain(name))} or tables
    for name in sheets:
        if name not in chosen:
            cause = "it is a test or validation split" if name in tables else "it names no question, answer or picture"
            log.print(f"{path}: the sheet {name!r} is not read, since {cause}. To read it, save it as its own file.")
    return chosen


def holds_rows(sheet: Sheet) -> bool:
    head = sheet[: TITLE_LINES + 1]
    return any(known_headings(cells) or any(map(MEDIA_FILE.search, filled(cells))) for cells in head)
