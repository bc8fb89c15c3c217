"""The text that a workbook's cell shows. A workbook stores 25% as 0.25, and 1 as 1.0."""

import re
import warnings
from datetime import timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

from vlm_merger.errors import UserError

MAX_CELLS = 50_000_000  # of a sheet, with the empty ones
DIGITS = 15  # that a spreadsheet keeps of a number
LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^0#?"\\\[_*/@A-Za-z])*'
# Digits with text around them, such as 000, 0.0% and "$"#,##0.00. Fractions and exponents are not of this form.
NUMBER_FORMAT = re.compile(rf"({LITERAL})([#0][#0,]*(?<!,))(?:\.(0*)(#*))?((?![,.]){LITERAL})")
ESCAPE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')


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
