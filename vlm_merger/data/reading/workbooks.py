"""Rows of Excel and OpenDocument workbooks, from every sheet, with each cell as the text that it shows."""

import re
import warnings
import zipfile
from datetime import timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from vlm_merger.data.reading.csv_rows import TITLE_LINES, filled, find_header, keyed_rows, known_headings
from vlm_merger.data.reading.json_rows import Rows
from vlm_merger.data.reading.keys import MEDIA_FILE, OTHER_SPLITS, plain
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # .xls, and any Excel workbook with a password
XLSX_MEMBER = "xl/workbook.xml"
ODS_MEMBER = "content.xml"
MAX_CELLS = 50_000_000  # of a sheet, with the empty ones
DIGITS = 15  # that a spreadsheet keeps of a number
LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^0#?"\\\[_*/@A-Za-z])*'
# Digits with text around them, such as 000, 0.0% and "$"#,##0.00. Fractions and exponents are not of this form.
NUMBER_FORMAT = re.compile(rf"({LITERAL})([#0][#0,]*(?<!,))(?:\.(0*)(#*))?((?![,.]){LITERAL})")
ESCAPE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')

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
    members = {XLSX_MEMBER, "xl/workbook.bin", ODS_MEMBER}
    return path.suffix.lower() in SUFFIXES or not members.isdisjoint(members_of(path))


def read_workbook_rows(path: Path) -> Rows:
    """A row's line is its number in its sheet."""
    sheets = without_notes(read_sheets(path), path)
    if any(member.startswith(("xl/media/", "Pictures/")) for member in members_of(path)):
        log.print(f"{path}: the pictures inside the workbook are not read. A row names its picture's file.")
    first = 0
    for name, sheet in sheets.items():
        where = f"{path}, sheet {name!r}"
        above = find_header(sheet[: TITLE_LINES + 1], where)
        rows = list(keyed_rows(enumerate(sheet[above:], start=above + 1), where))
        if len(sheets) > 1:
            log.print(f"{where}: {len(rows):,} rows, from row {first:,}.")
        first += len(rows)
        yield from rows


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Those that are visible and not empty."""
    sheets = {}
    merges = ODS_MEMBER not in members_of(path)  # calamine cannot read those of an .ods file
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            formats = number_formats(path) if XLSX_MEMBER in members_of(path) else {}
            for about in book.sheets_metadata:
                if about.visible != SheetVisibleEnum.Visible:
                    log.print(f"{path}: the sheet {about.name!r} is not read, since it is hidden.")
                    continue
                values = book.get_sheet_by_name(about.name, load_merged_cells=merges)
                sheet = texts_of(values, formats.get(about.name, {}), merges)
                if any(map(filled, sheet)):
                    sheets[about.name] = sheet
    except CalamineError as error:
        raise UserError(f"{path} cannot be read as a workbook: {error}. Is it damaged, or has it a password?") from None
    return sheets


def texts_of(sheet: CalamineSheet, formats: dict[tuple[int, int], str], merges: bool) -> Sheet:
    texts = [
        [shown(value, formats.get((row, column), "")) for column, value in enumerate(values)]
        for row, values in enumerate(sheet.to_python(skip_empty_area=False))
    ]
    # A cell that is merged downwards, such as a picture's name beside its questions, belongs to each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else []:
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


def number_formats(path: Path) -> dict[str, dict[tuple[int, int], str]]:
    """Of an .xlsx file's numbers, by sheet and by (row, column) from 0. calamine gives only their values."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of what it would lose in saving
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: formats_in(sheet) for sheet in book.worksheets}
        except Exception as error:  # it has no error class of its own
            raise UserError(f"{path} cannot be read as a workbook: {error}") from None


def formats_in(sheet: Any) -> dict[tuple[int, int], str]:
    """Also refuses a sheet that calamine, which holds its empty cells too, would have no memory for."""
    formats, width = {}, 0
    sheet.reset_dimensions()  # some writers state too few
    for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value is not None):
        width = max(width, cell.column)
        if cell.row * width > MAX_CELLS:
            raise UserError(f"with {cell.coordinate}, the sheet {sheet.title!r} spans more than {MAX_CELLS:,} cells.")
        if type(cell.value) in (int, float):
            formats[cell.row - 1, cell.column - 1] = cell.number_format
    return formats


def shown(value: Any, number_format: str = "") -> str:
    """Dates and times are in ISO form, since the form that is shown depends on the computer."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return number_text(Decimal(f"{value:.{DIGITS}g}"), number_format)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".rstrip("0").rstrip(".")
    return str(value).replace("\r\n", "\n")


def number_text(number: Decimal, number_format: str) -> str:
    sections = number_format.split(";")  # for positive numbers, and then for negative ones
    has_own_section = number < 0 and len(sections) > 1
    match = NUMBER_FORMAT.fullmatch(sections[1] if has_own_section else sections[0])
    if not match or not number.is_finite():
        return f"{number:f}"
    before, digits, places, optional_places, after = match.groups("")
    size = abs(number) * 100 if "%" in ESCAPE.sub("", before + after) else abs(number)
    size = size.quantize(Decimal(10) ** -len(places + optional_places), ROUND_HALF_UP, Context(prec=400))
    whole, _, fraction = f"{size:f}".partition(".")
    whole = f"{int(whole):,}" if "," in digits else whole.zfill(digits.count("0"))
    fraction = fraction.rstrip("0").ljust(len(places), "0")
    sign = "-" if number < 0 and size and not has_own_section else ""
    text = f"{whole}.{fraction}" if fraction else whole
    return (sign + ESCAPE.sub(r"\1\2\3", before) + text + ESCAPE.sub(r"\1\2\3", after)).strip()
