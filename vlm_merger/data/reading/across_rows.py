"""What a row means only beside the file's other rows. A file is read again only if it has such a row."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from vlm_merger.data.reading.choices import position_in
from vlm_merger.data.reading.keys import INLINE_PICTURE, MEDIA_FILE, ROLES, plain
from vlm_merger.data.sample import BadRow
from vlm_merger.support.terminal import log

LONGEST_INDEX = 64  # characters; VLMEvalKit takes a longer cell for a picture
Rows = Iterator[tuple[int | None, Any]]


def resolved(read: Callable[[], Rows]) -> Rows:
    """The rows of `read`, with pictures in place of indices, and letters in place of positions that count from 1."""

    def again() -> Iterator[dict[str, Any]]:
        with log.capture():  # what the reader says of the file has been said
            yield from (row for _, row in read() if isinstance(row, dict))

    pictures = cache(lambda: shared_pictures(again))
    from_one = cache(lambda: counts_from_one(again()))
    for line, row in read():
        if isinstance(row, dict) and (found := position_in(row)) and from_one() and found.number <= len(found.letters):
            key = next(key for key in row if plain(key) in ROLES["answer"] and row[key] == found.answer)
            row = row | {key: f"({found.letters[found.number - 1]})"}
        if isinstance(row, dict) and (index := index_named(row)):
            picture = pictures().get(index, row["image"])
            row = picture if isinstance(picture, BadRow) else row | {"image": picture}
        yield line, row


def counts_from_one(rows: Iterator[dict[str, Any]]) -> bool:
    """Whether no answer is position 0, and one is the number of its options."""
    reaches_count = False
    for found in filter(None, map(position_in, rows)):
        if found.number == 0:
            return False
        reaches_count |= found.number == len(found.letters)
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


def shared_pictures(read: Callable[[], Iterator[dict[str, Any]]]) -> dict[str | None, Any]:
    """By index, for those that are named. In a table without inline pictures, one that no row has is a file's name."""
    wanted = {index_named(row) for row in read()}
    pictures: dict[str | None, Any] = {}
    has_inline = False
    for row in read():
        if "index" not in row or not row.get("image") or index_named(row):
            continue
        has_inline |= bool(INLINE_PICTURE.match(str(row["image"])))
        index = index_text(row["index"])
        if index in wanted and pictures.setdefault(index, row["image"]) != row["image"]:
            pictures[index] = BadRow("bad picture index", f"rows with different pictures have the index {index}")
    for missing in wanted - pictures.keys() if has_inline else ():
        pictures[missing] = BadRow("bad picture index", f"no row with the index {missing} holds a picture")
    return pictures
