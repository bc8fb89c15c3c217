"""A prepared set as JSONL, which other tools can read, and of which `data prepare` makes the same set again."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlm_merger.data.media_files import Roots, blaming, describe
from vlm_merger.data.reading.conversations import tags_in
from vlm_merger.data.sample import BadRow, Media, Place, Turn
from vlm_merger.data.store import Row, Store
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import is_pdf, open_picture
from vlm_merger.support.files import atomic_file
from vlm_merger.support.ownership import claimed_file


def export_rows(stores: Sequence[Store], out: Path) -> int:
    """Returns how many. Nothing is overwritten: the file may have been edited since."""
    if out.suffix.lower() != ".jsonl":
        raise UserError(f"{out} must end in .jsonl.")
    if out.is_file() and out.stat().st_size:
        raise UserError(f"{out} already exists. Choose another name, or delete it.")
    stores[0].require_media()
    unpacked = out.with_name(f"{out.stem}-media")  # for the media that are no files of their own
    with claimed_file(out, lambda path: False), atomic_file(out) as scratch, scratch.open("wb") as file:
        for store in stores:
            for position in range(len(store)):
                row = store[position]
                try:
                    record = {"messages": messages_in(row, unpacked), "source": row.source, "split": store.split}
                except BadRow as fault:
                    raise UserError(f"{row.name}: {fault}") from None
                tags = tags_in(row.sample.turns)
                if tags:  # they were kept as text, and must stay so
                    record["ignore"] = tags
                file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    return sum(map(len, stores))


def messages_in(row: Row, unpacked: Path) -> list[dict[str, Any]]:
    media = iter(row.sample.media)
    messages = []
    for turn in row.sample.turns:
        parts = []
        for part in turn.parts:
            if part is not None:
                parts.append({"type": "text", "text": part})
                continue
            item = next(media)
            if not item.page:  # a file of several pages is written once, in the place of its first
                parts.append(part_of(item, row.roots, unpacked))
        is_text = turn.role == "assistant" or (len(turn.parts) < 2 and None not in turn.parts)
        messages.append({"role": turn.role, "content": turn.text if is_text else parts, **facts_of(turn)})
    return messages


def facts_of(turn: Turn) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if turn.by_model:
        facts["model_written"] = True
    if turn.cut_at:
        facts |= {"cut": True, "cut_at": turn.cut_at}
    if turn.references:
        facts["references"] = list(turn.references)
    if turn.role == "assistant" and not turn.supervised:
        facts["loss"] = False
    return facts


def part_of(media: Media, roots: Roots, unpacked: Path) -> dict[str, Any]:
    paths = [path_of(place, media, roots, unpacked) for place in media.places]
    timing = {"video_start": media.start, "video_end": media.end, "fps": media.fps if media.stills else media.rate}
    stated = {key: value for key, value in timing.items() if value is not None}
    return {"type": media.kind, media.kind: paths if media.stills else paths[0], **stated}


def path_of(place: Place, media: Media, roots: Roots, unpacked: Path) -> str:
    with blaming(place):
        file = roots.open(place)
        if isinstance(file, str) and "url" not in place:
            return file
        content = Path(file).read_bytes() if isinstance(file, str) else file.read()
        if is_pdf(file):
            suffix = ".pdf"
        elif media.kind == "image" or media.stills:
            with open_picture(file) as picture:
                suffix = f".{picture.format}".lower()
        else:
            suffix = Path(describe(place).partition("?")[0]).suffix or ".mp4"
    path = unpacked / f"{hashlib.sha256(content).hexdigest()[:24]}{suffix}"
    if not path.exists():
        with atomic_file(path) as scratch:
            scratch.write_bytes(content)
    return os.path.abspath(path)
