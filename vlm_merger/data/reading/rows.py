"""A file's rows, from the reader that its content calls for, with what they mean only beside each other resolved."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vlm_merger.data.archives import ARROW_FILE, ARROW_STREAM, PARQUET, unpack_advice
from vlm_merger.data.reading.answers import number_in, options_of
from vlm_merger.data.reading.csv_rows import read_csv_rows
from vlm_merger.data.reading.json_rows import Rows, read_json_rows
from vlm_merger.data.reading.keys import INLINE_PICTURE, MEDIA_FILE, ROLES, Fields, Reading, plain
from vlm_merger.data.reading.media_entries import named_kind
from vlm_merger.data.reading.shards import read_table_rows, read_webdataset_rows
from vlm_merger.data.reading.workbooks import is_workbook, read_workbook_rows
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*["}]')  # an object, alone or in arrays. A title may begin with [
COMPRESSED_STARTS = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh")
OPTION_KEYS = {*ROLES["options"], "a"}
LONGEST_INDEX = 64  # characters; VLMEvalKit takes a longer cell for a picture


def stored_rows(path: Path) -> Rows:
    with path.open("rb") as file:
        head = file.read(2**12)
    if head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
        yield from ((None, row) for row in read_table_rows(path))
    elif head[257:262] == b"ustar":
        yield from ((None, row) for row in read_webdataset_rows(path))
    elif is_workbook(path, head):
        yield from read_workbook_rows(path)
    elif path.suffix.lower() == ".numbers":
        raise UserError(f"{path} is a file of Apple's Numbers. Export it to Excel or CSV.")
    elif head.startswith(COMPRESSED_STARTS):
        raise UserError(unpack_advice(path))
    elif named_kind(path.name):
        raise UserError(f"{path} holds no rows. To ask about pictures or videos, give their folder and --prompt TEXT.")
    elif JSON_START.match(head) or path.suffix.lower() in JSON_SUFFIXES:
        for line, row in read_json_rows(path):
            # qwen-vl-finetune's packed files hold lists of rows.
            yield from ((line, item) for item in (row if isinstance(row, list) and row else [row]))
    else:
        yield from read_csv_rows(path)


def resolved_rows(path: Path) -> Rows:
    """With pictures in place of indices, and letters in place of positions that count from 1.

    The file is read again only if it has such a row.
    """
    pictures = cache(lambda: shared_pictures(path))
    from_one = cache(lambda: counts_from_one(path))
    for line, row in stored_rows(path):
        if isinstance(row, dict):
            position = position_in(row)
            if position and from_one() and position.number <= len(position.letters):
                key = next(key for key in row if plain(key) in ROLES["answer"] and row[key] == position.answer)
                row = row | {key: f"({position.letters[position.number - 1]})"}
            index = index_named(row)
            if index:
                picture = pictures().get(index, row["image"])
                row = picture if isinstance(picture, BadRow) else row | {"image": picture}
        yield line, row


def read_again(path: Path) -> Iterator[dict[str, Any]]:
    with log.capture():  # what the reader says of the file has been said
        yield from (row for _, row in stored_rows(path) if isinstance(row, dict))


class OptionPosition(NamedTuple):
    answer: Any  # as the row has it
    number: int
    letters: list[str]


def position_in(content: dict[str, Any]) -> OptionPosition | None:
    """Of a row whose answer can only be an option's position."""
    if OPTION_KEYS.isdisjoint(map(plain, content)):
        return None
    row = Fields(content, Reading())
    try:
        options = options_of(row)
        answer = row.take(*ROLES["answer"])
        number = number_in(answer)
    except BadRow:  # which reading the row will report
        return None
    if options is None or number is None or options.meant_by(answer):
        return None
    return OptionPosition(answer, number, list(options.texts))


def counts_from_one(path: Path) -> bool:
    """Whether no answer is position 0, and one is the number of its options."""
    reaches_count = False
    for position in filter(None, map(position_in, read_again(path))):
        if position.number == 0:
            return False
        reaches_count |= position.number == len(position.letters)
    return reaches_count


def index_text(value: Any) -> str:
    """pandas writes 41.0 in a column of numbers that has a gap."""
    return str(value).strip().removesuffix(".0")


def index_named(row: dict[str, Any]) -> str | None:
    """VLMEvalKit's tables hold a picture once. Other rows about it have the `index` of that row as their `image`."""
    if "index" not in row or type(row.get("image")) not in (str, int, float):
        return None
    text = index_text(row["image"])
    return text if 0 < len(text) <= LONGEST_INDEX and text != "nan" and not MEDIA_FILE.search(text) else None


def shared_pictures(path: Path) -> dict[str | None, Any]:
    """By index, for those that are named. In a table without inline pictures, one that no row has is a file's name."""
    wanted = {index_named(row) for row in read_again(path)}
    pictures: dict[str | None, Any] = {}
    has_inline = False
    for row in read_again(path):
        if "index" not in row or not row.get("image") or index_named(row):
            continue
        has_inline |= bool(INLINE_PICTURE.match(str(row["image"])))
        index = index_text(row["index"])
        if index in wanted and pictures.setdefault(index, row["image"]) != row["image"]:
            pictures[index] = BadRow("bad picture index", f"rows with different pictures have the index {index}")
    for missing in wanted - pictures.keys() if has_inline else ():
        pictures[missing] = BadRow("bad picture index", f"no row with the index {missing} holds a picture")
    return pictures
