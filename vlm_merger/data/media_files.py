"""From a place to its bytes, and to the hash of its content."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO
from urllib.request import urlopen

from PIL import Image, UnidentifiedImageError

from vlm_merger.data import limits
from vlm_merger.data.archives import read_cell, read_member
from vlm_merger.data.hashes import file_hash, hash_of, page_hash, sampled_hash
from vlm_merger.data.sample import BadRow, Media, Place
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import spread
from vlm_merger.support.files import stamp

HASHED_FRAMES = 64  # of a video that is given as pictures


@lru_cache(maxsize=64)  # each page of a file asks
def remembered_hash(path: str, stamped: object) -> int:
    return file_hash(path)


def describe(place: Place) -> str:
    return place.get("path") or place.get("url") or ("inline data" if "base64" in place else "embedded picture")


@contextmanager
def blaming(place: Place, reason: str = "unreadable file") -> Iterator[None]:
    """Turns any fault into a `BadRow` that names the file."""
    try:
        yield
    except (BadRow, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise BadRow("missing file", describe(place)) from None
    except TimeoutError as error:
        raise BadRow("timed out", f"{describe(place)}: {error}") from None
    except Image.DecompressionBombError:
        raise BadRow("too many pixels", f"{describe(place)}; the limit is {limits.MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise BadRow("unreadable file", f"{describe(place)}: it is not a picture") from None
    except Exception as error:  # decoders raise nearly anything on damaged files
        raise BadRow(reason, f"{describe(place)}: {getattr(error, 'strerror', None) or error}") from None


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
        container = place.get("table") or place.get("shard")
        return f"{self.rows}/{container}" if container else None

    def open(self, place: Place) -> str | IO[bytes]:
        """A path, or the bytes in memory."""
        file = self.file_of(place)
        if "data" in place:  # at hand already
            data = place["data"]
        elif file is None:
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

    def content_hash(self, media: Media) -> int:
        """A picture counts by all its bytes, and a video by samples of its bytes or of its list of frames."""
        places = media.places
        if media.stills:
            some = spread(len(places), min(len(places), HASHED_FRAMES))
            return hash_of(repr([len(places), *(file_hash(self.open(places[n])) for n in some)]).encode())
        file = self.open(places[0])
        if media.kind == "video":
            return sampled_hash(file)
        if media.page is not None and isinstance(file, str):
            return page_hash(remembered_hash(file, stamp(file)), media.page)
        return page_hash(file_hash(file), media.page)

    def format_2_hash(self, media: Media) -> int:
        """That format sampled pictures too, and knew a list of frames by three of them."""
        places = media.places
        if len(places) == 1:
            return sampled_hash(self.open(places[0]))
        return hash_of(repr([sampled_hash(self.open(places[n])) for n in (0, len(places) // 2, -1)]).encode())

    def is_unchanged(self, media: Media) -> bool:
        """Since it was measured."""
        return media.content_hash == self.content_hash(media) or media.content_hash == self.format_2_hash(media)

    def fetch(self, place: Place) -> None:
        target = Path(self.file_of(place) or "")
        if target.exists():
            return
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
