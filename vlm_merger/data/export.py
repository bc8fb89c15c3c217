"""A prepared set as JSONL, which other tools and `data prepare` can read."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_merger.data.media import blaming
from vlm_merger.data.media_files import Roots, describe
from vlm_merger.data.sample import BadRow, Media, Place, Turn
from vlm_merger.data.store import Row, Store
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import is_pdf, open_picture
from vlm_merger.support.files import atomic_file
from vlm_merger.support.ownership import claimed_file


def answer_of(turn: Turn) -> dict[str, Any]:
    marks = {"model_written": turn.by_model, "cut": bool(turn.cut_at), "references": list(turn.references)}
    stated = {key: value for key, value in marks.items() if value} | ({} if turn.supervised else {"loss": False})
    return {"role": turn.role, "content": turn.text, **stated}


@dataclass
class Writer:
    unpacked: Path  # for the media that are no files of their own

    def path_of(self, place: Place, media: Media, roots: Roots) -> str:
        with blaming(place):
            if isinstance(opened := roots.open(place), str) and "url" not in place:
                return opened
            content = Path(opened).read_bytes() if isinstance(opened, str) else opened.read()
            if is_pdf(opened):
                suffix = ".pdf"
            elif media.kind == "image" or media.stills:
                with open_picture(opened) as picture:
                    suffix = f".{picture.format}".lower()
            else:
                suffix = Path(describe(place).partition("?")[0]).suffix or ".mp4"
        if not (file := self.unpacked / f"{hashlib.sha256(content).hexdigest()[:24]}{suffix}").exists():
            with atomic_file(file) as scratch:
                scratch.write_bytes(content)
        return os.path.abspath(file)

    def part_of(self, media: Media, roots: Roots) -> dict[str, Any]:
        paths = [self.path_of(place, media, roots) for place in media.places]
        timing = {"video_start": media.start, "video_end": media.end, "fps": media.fps if media.stills else media.rate}
        stated = {key: value for key, value in timing.items() if value is not None}
        return {"type": media.kind, media.kind: paths if media.stills else paths[0], **stated}

    def record_of(self, row: Row) -> dict[str, Any]:
        # A file of several pages is written once, in the place of its first.
        media = (None if item.page else self.part_of(item, row.roots) for item in row.sample.media)

        def question_of(turn: Turn) -> dict[str, Any]:
            parts = [next(media) if part is None else {"type": "text", "text": part} for part in turn.parts]
            return {"role": turn.role, "content": list(filter(None, parts)) if None in turn.parts else turn.text}

        messages = [answer_of(turn) if turn.role == "assistant" else question_of(turn) for turn in row.sample.turns]
        return {"messages": messages, "source": row.source}


def export_rows(stores: Sequence[Store], out: Path) -> int:
    """Returns how many. Nothing is overwritten: the file may have been edited since."""
    if out.suffix.lower() != ".jsonl":
        raise UserError(f"{out} must end in .jsonl.")
    if out.is_file() and out.stat().st_size:
        raise UserError(f"{out} already exists. Choose another name, or delete it.")
    stores[0].require_media()
    writer = Writer(out.with_name(f"{out.stem}-media"))
    with claimed_file(out, lambda path: False), atomic_file(out) as scratch, scratch.open("wb") as file:
        for store in stores:
            for row in map(store.__getitem__, range(len(store))):
                try:
                    record = writer.record_of(row) | {"split": store.split}
                except BadRow as fault:
                    raise UserError(f"{row.name}: {fault}") from None
                file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    return sum(map(len, stores))
