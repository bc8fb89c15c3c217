"""CSV in which text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence

FORMULA_SIGNS = tuple("=+-@＝＋－＠")


def as_text(cell: object) -> object:
    """A spreadsheet would run what begins like a formula, unless an apostrophe comes first."""
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(FORMULA_SIGNS))
    return f"'{cell}" if risky else cell


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
