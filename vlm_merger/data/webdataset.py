"""Rows of a WebDataset shard: `<key>.json` beside `<key>.jpg`, or beside `<key>.img0.jpg`, `<key>.img1.jpg`, ..."""

import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_merger.data import limits
from vlm_merger.data.conversations import Located
from vlm_merger.data.sample import BadRow
from vlm_merger.errors import UserError

PICTURE = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?)$", re.I)
VIDEO = re.compile(r"\.(mp4|mkv|webm|avi|mov)$", re.I)


def natural_order(name: str) -> list[Any]:
    """Puts img2 before img10."""
    return [int(piece) if position % 2 else piece for position, piece in enumerate(re.split(r"([0-9]+)", name))]


def read_shard_rows(path: Path) -> Iterator[Any]:
    try:
        with tarfile.open(path, "r:") as shard:
            groups = defaultdict(list)
            for member in shard:
                folder, _, name = member.name.rpartition("/")
                if member.isfile() and not name.startswith("."):
                    groups[folder, name.partition(".")[0]].append(member)
            for members in groups.values():
                try:
                    yield from rows_of(shard, path.name, sorted(members, key=lambda m: natural_order(m.name)))
                except BadRow as fault:
                    yield fault
    except tarfile.TarError as error:
        raise UserError(f"{path} cannot be read: {error}. Was its download cut short?") from None


def rows_of(shard: tarfile.TarFile, name: str, members: list[tarfile.TarInfo]) -> list[Any]:
    def places(pattern: re.Pattern[str]) -> list[Located]:
        chosen = [member for member in members if pattern.search(member.name)]
        return [Located(shard=name, offset=member.offset_data, size=member.size) for member in chosen]

    note = next((member for member in members if member.name.endswith(".json")), None)
    if note is None:
        raise BadRow("unknown layout", f"{members[0].name} has no .json beside it")
    if note.size > limits.MAX_ROW_CHARACTERS:
        raise BadRow("row too large", note.name)
    try:
        content = json.load(shard.extractfile(note))  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        raise BadRow("invalid JSON", f"{note.name}: {error}") from None

    images = places(PICTURE)
    if not isinstance(content, dict):
        content = {"conversations": content}
    if "captions" not in content:
        return [content | {key: found for key, found in [("images", images), ("videos", places(VIDEO))] if found}]
    prompts, captions = content.get("prompts"), content["captions"]
    if not (isinstance(prompts, list) and isinstance(captions, list) and len(prompts) == len(captions) == len(images)):
        raise BadRow("tags and media differ", f"{note.name} needs a prompt and a caption for {len(images)} pictures")
    return [
        {"query": q, "response": a, "images": [image]} for q, a, image in zip(prompts, captions, images, strict=True)
    ]
