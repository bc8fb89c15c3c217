"""Measuring and decoding a sample's pictures and videos. Every fault is a `BadRow` that names the file."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import IO, Literal, TypeVar

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from vlm_merger.data import limits
from vlm_merger.data.decord_video import DecordVideo
from vlm_merger.data.media_files import Roots, describe
from vlm_merger.data.sample import BadRow, Media, Place
from vlm_merger.errors import UserError
from vlm_merger.model.pictures import upright_size, viewable
from vlm_merger.model.sizing import Resolution, spread
from vlm_merger.model.video import MAX_FRAMES, Video, frame_rate, open_video

Result = TypeVar("Result")
Backend = Literal["pyav", "decord"]
# EPS is left out: Pillow would hand it to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA", "PCX")

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the limit is MAX_PIXELS, not half of it


@contextmanager
def blaming(place: Place, reason: str = "unreadable file") -> Iterator[None]:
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


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """Abandons `work` to a daemon thread when the time is up. The decoders release the GIL, so the wait can end."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not future.done():
        raise TimeoutError(f"decoding took over {seconds:g} seconds")
    return future.result()


def open_picture(file: str | IO[bytes]) -> Image.Image:
    Image.init()
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # importing lmms-eval turns it on, and half a picture would pass for whole
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def video_header(file: str | IO[bytes]) -> tuple[int, int, int, float]:
    """Height, width, frames and rate. One frame is decoded, since the rotation comes with the frames."""
    with open_video(file) as container:
        stream = container.streams.video[0]
        if stream.width * stream.height > limits.MAX_PIXELS:
            raise Image.DecompressionBombError
        frame = next(islice(container.decode(stream), 1), None)
        if frame is None:
            raise UserError("it has no frames")
        size = (frame.width, frame.height) if round(frame.rotation / 90) % 2 else (frame.height, frame.width)
        frames, fps = stream.frames, frame_rate(stream)
        # Only MP4's count can be trusted, and only while an edit list has not trimmed the clip.
        played = float((stream.duration or 0) * stream.time_base) * fps
        trusted = "mp4" in container.format.name and 0 < frames <= MAX_FRAMES and abs(played - frames) < 0.5
    if not trusted:
        video = Video(file)
        frames, fps = len(video.times), video.fps
    return *size, frames, fps


@lru_cache(maxsize=2**16)  # many rows ask about one video
def remembered_header(path: str, modified: int) -> tuple[int, int, int, float]:
    return video_header(path)


def header_of(file: str | IO[bytes]) -> tuple[int, int, int, float]:
    return remembered_header(file, os.stat(file).st_mtime_ns) if isinstance(file, str) else video_header(file)


@dataclass(frozen=True)
class Reader:
    roots: Roots = Roots()  # noqa: RUF009 (frozen)
    backend: Backend = "pyav"
    timeout: float = limits.DECODE_SECONDS

    def measure(self, media: Media) -> Media:
        """With its size filled in, from the headers."""
        if media.kind == "video" and not media.stills:
            with blaming(place := media.places[0]):
                height, width, frames, fps = within(self.timeout, lambda: header_of(self.roots.open(place)))
            return replace(media, height=height, width=width, frames=frames, fps=fps)
        for place in reversed(media.places):  # the first one sets the size
            with blaming(place), open_picture(self.roots.open(place)) as image:
                height, width = upright_size(image)
        return replace(media, height=height, width=width)

    def verify(self, media: Media) -> None:
        """Decodes every picture, and the frames that the default settings read of a video."""
        count = len(media.places)
        if media.kind == "video" and not media.stills:
            count = Resolution().frame_count(media.frames, media.fps)
        self.decode(media, count, lambda frame: None)

    def decode(
        self, media: Media, count: int, shrink: Callable[[np.ndarray], Result]
    ) -> tuple[list[Result], list[float]]:
        """Up to `count` evenly spaced frames, and their times. Each [H,W,3] frame is shrunk before the next is read."""
        if media.kind == "image" or media.stills:
            indices, frames = spread(len(media.places), count), []
            for index in indices:
                with blaming(place := media.places[index]), open_picture(self.roots.open(place)) as image:
                    frames.append(shrink(np.array(viewable(image))))
            return frames, [index / media.fps for index in indices] if media.stills else []

        def read() -> tuple[list[Result], list[float]]:
            file = self.roots.open(media.places[0])
            video = DecordVideo(file) if self.backend == "decord" else Video(file)
            indices = spread(len(video.times), min(count, len(video.times)))
            return [shrink(frame) for frame in video.frames(indices)], [video.times[index] for index in indices]

        with blaming(media.places[0]):
            return within(self.timeout, read)
