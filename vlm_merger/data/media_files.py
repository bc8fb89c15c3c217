"""From a place to its bytes."""

import base64
import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.request import urlopen

from vlm_merger.data import limits
from vlm_merger.data.archives import read_member
from vlm_merger.data.marks import file_mark, mark_of
from vlm_merger.data.sample import Media, Place
from vlm_merger.data.tables import read_cell
from vlm_merger.errors import UserError


def describe(place: Place) -> str:
    return place.get("path") or place.get("url") or ("inline data" if "base64" in place else "embedded picture")


@dataclass(frozen=True)
class Roots:
    """The folders that places are relative to, so that a prepared set survives their move."""

    media: Path = Path()  # a folder, or one archive
    rows: Path = Path()  # the annotation file's folder
    downloads: Path = Path()

    def file_of(self, place: Place) -> str | None:
        """The file on disk that holds it. Paths are joined as text, since this runs for every row."""
        if "archive" in place:
            return str(self.media) if self.media.name == place["archive"] else f"{self.media}/{place['archive']}"
        if "path" in place:
            return os.path.join(self.media, place["path"])
        if "url" in place:
            return f"{self.downloads}/{hashlib.sha256(place['url'].encode()).hexdigest()}"
        return None if "base64" in place else f"{self.rows}/{place.get('table') or place['shard']}"

    def open(self, place: Place) -> str | IO[bytes]:
        """A path, or the bytes in memory."""
        if "data" in place:  # at hand already
            data = place["data"]
        elif (file := self.file_of(place)) is None:
            data = base64.b64decode(place["base64"])
        elif "cell" in place:
            data = read_cell(Path(file), place["cell"])
        elif "offset" in place:
            data = read_member(Path(file), place)
        elif os.path.getsize(file):  # zero for pipes and devices too, which must not be opened
            return os.path.abspath(file)
        else:
            data = b""
        if not data:
            raise UserError("it is empty")
        return io.BytesIO(data)

    def mark(self, media: Media) -> int:
        """A list of frames counts by its first, middle and last."""
        if len(places := media.places) == 1:
            return file_mark(self.open(places[0]))
        return mark_of(repr([file_mark(self.open(places[n])) for n in (0, len(places) // 2, -1)]).encode())

    def fetch(self, place: Place) -> None:
        target = Path(self.file_of(place) or "")
        if not target.exists():
            with urlopen(place["url"], timeout=30) as response:
                data = response.read(limits.MAX_BYTES + 1)
                if len(data) > limits.MAX_BYTES:
                    raise UserError(f"it is over {limits.MAX_BYTES:,} bytes")
                if response.length:
                    raise UserError("the download was cut short")
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch = target.with_suffix(f".{os.getpid()}")  # two workers may meet the same URL
            scratch.write_bytes(data)
            scratch.replace(target)
