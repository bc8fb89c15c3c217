"""Rows of a JSON array or of JSON Lines, read in constant memory, and each with its line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from vlm_merger.data import limits
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError

PIECE = 2**20  # characters
SPACE = re.compile(r"[\s\ufeff]*")
BETWEEN_ROWS = re.compile(r"[\s,]*")
DECODER = json.JSONDecoder()

Rows = Iterator[tuple[Any, Any]]  # each after its line, or after None. A row that cannot be read is a `BadRow`


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A file that is not UTF-8 is refused whole, since the rows that decode are no fair sample."""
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


def read_json_rows(path: Path) -> Rows:
    with open_text(path) as file:
        head = file.read(PIECE).lstrip()
        file.seek(0)
        if "\0" in head[:64] or not (head.startswith("[") or "{" in head or not head):
            raise UserError(f"{path} is not UTF-8 JSON or JSON Lines. If it is a table, end its name in .csv.")
        packed_lines = re.match(r"\[.*\][ \t]*\n\s*\[", head)
        if head.startswith("[") and not packed_lines:
            yield from stream_values(path, file, in_array=True)
        elif re.match(r"\{[ \t]*\n", head):  # indented objects, one after another
            yield from stream_values(path, file, in_array=False)
        else:
            yield from read_lines(file)


def read_lines(file: TextIO) -> Rows:
    limit = limits.MAX_ROW_CHARACTERS
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
        if len(line) > limit:
            while line and not line.endswith("\n"):
                line = file.readline(PIECE)
            yield number, BadRow("row too large", f"the limit is {limit:,} characters")
            continue
        text = line.strip().lstrip("\ufeff")  # joined files keep their byte-order marks
        if text:
            try:
                yield number, json.loads(text)
            except ValueError as error:
                yield number, BadRow("invalid JSON", str(error).replace("line 1 ", ""))
            except RecursionError:
                yield number, too_deep()


def stream_values(path: Path, file: TextIO, in_array: bool) -> Rows:
    """There is no finding the next row after a broken one, so a fault here ends the file with an error."""
    text, position, line, row = "", 0, 1, 0

    def advance(to: int) -> None:
        nonlocal position, line
        line += text.count("\n", position, to)
        position = to

    def read_more() -> bool:
        nonlocal text, position
        more = file.read(max(PIECE, len(text) - position))
        text, position = text[position:] + more, 0
        return bool(more)

    def next_character(skip: re.Pattern[str]) -> str:
        while True:
            advance(skip.match(text, position).end())  # type: ignore[union-attr]
            if position < len(text) or not read_more():
                return text[position : position + 1]

    def fault(cause: object) -> UserError:
        return UserError(f"{path}, row {row} (line {line}): {cause}")

    if in_array:
        next_character(SPACE)
        advance(position + 1)
    while next_character(BETWEEN_ROWS) not in ("", "]"):
        try:
            value, end = DECODER.raw_decode(text, position)
        except RecursionError:
            raise fault(too_deep()) from None
        except json.JSONDecodeError as error:
            # JSON strings hold no line breaks, so a fault with one after it is not the end of the piece.
            cut_short = "\n" not in text[error.pos :] and (error.pos > len(text) - 16 or "Unterminated" in error.msg)
            if cut_short and len(text) - position > limits.MAX_ROW_CHARACTERS:
                raise fault(f"row too large: the limit is {limits.MAX_ROW_CHARACTERS:,} characters") from None
            fault_line = line + text.count("\n", position, error.pos)
            if cut_short and read_more():
                continue
            raise fault(f"invalid JSON at line {fault_line}: {error.msg}") from None
        yield line, value
        advance(end)
        row += 1
    if in_array:
        if not next_character(SPACE):
            raise fault("invalid JSON: the file ends before the array does. Was its download cut short?")
        advance(position + 1)
    if next_character(SPACE):
        raise fault("invalid JSON: there is more text after the last row")


def too_deep() -> BadRow:
    return BadRow("nested too deeply", f"the limit is {limits.MAX_NESTING} levels")


def require_shallow(value: Any) -> None:
    layer = [value]
    for _ in range(limits.MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in layer if type(item) in (dict, list)]
        if not containers:
            return
        layer = [child for container in containers for child in container]
    raise too_deep()
