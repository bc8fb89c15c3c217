"""Annotation files are UTF-8. One that is not is refused whole, since the rows that decode are no fair sample."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vlm_merger.model.errors import UserError

PIECE = 2**20  # characters


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(
            f"{path}, line {first_bad_line(path)}: this is not UTF-8 text, so the file is not read. Save it as UTF-8. "
            'From Excel, save as "CSV UTF-8", or give the workbook itself.'
        ) from None


def first_bad_line(path: Path) -> int:
    line = 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while text := file.read(PIECE):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                return line + text.count("\n", 0, error.start)
            line += text.count("\n")
    return line
