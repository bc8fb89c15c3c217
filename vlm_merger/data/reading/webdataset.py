"""Rows of a WebDataset shard: `<key>.json` beside `<key>.jpg`, or beside `<key>.img0.jpg`, `<key>.img1.jpg`, ..."""

import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_merger.data import limits
from vlm_merger.data.reading.keys import Located
from vlm_merger.data.reading.media_entries import PICTURE, VIDEO
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError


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

    def text_of(member: tarfile.TarInfo) -> str:
        if member.size > limits.MAX_ROW_CHARACTERS:
            raise BadRow("row too large", member.name)
        return shard.extractfile(member).read().decode("utf-8-sig", "surrogateescape")  # type: ignore[union-attr]

    note = next((member for member in members if member.name.endswith(".json")), None)
    try:
        content = json.loads(text_of(note)) if note else {}
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadRow("invalid JSON", f"{note and note.name}: {error}") from None
    if not isinstance(content, dict):
        content = {"conversations": content}
    for member in members:  # any other member is a key, named by its ending
        if member is not note and not (PICTURE.search(member.name) or VIDEO.search(member.name)):
            ending = member.name.rpartition("/")[2].partition(".")[2]
            is_text = ending in ("txt", "cls")
            content.setdefault(
                "caption" if ending == "txt" else ending, text_of(member).strip() if is_text else member.name
            )

    images, videos = places(PICTURE), places(VIDEO)
    if "prompts" not in content:
        return [content | {key: found for key, found in [("images", images), ("videos", videos)] if found}]
    prompts, captions = content.pop("prompts"), content.pop("captions", None)
    if not (isinstance(prompts, list) and isinstance(captions, list) and len(prompts) == len(captions) == len(images)):
        raise BadRow(
            "tags and media differ", f"{members[0].name} needs a prompt and a caption for {len(images)} pictures"
        )
    rounds = zip(prompts, captions, images, strict=True)
    return [content | {"query": q, "response": a, "images": [image], "videos": videos} for q, a, image in rounds]
