"""Measuring and decoding a sample's pictures and videos. Every fault is a `BadRow` that names the file."""

import os
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice
from typing import IO, Literal, TypeVar

import numpy as np
import pillow_heif
from PIL import Image, ImageFile, UnidentifiedImageError

from vlm_merger.data import limits
from vlm_merger.data.decord_video import DecordVideo
from vlm_merger.data.marks import file_mark
from vlm_merger.data.media_files import Roots, describe
from vlm_merger.data.sample import BadRow, Media, Place
from vlm_merger.data.truncation import missing_bytes
from vlm_merger.errors import UserError
from vlm_merger.model.pictures import upright_size, viewable
from vlm_merger.model.sizing import Resolution, spread
from vlm_merger.model.video import MAX_FRAMES, Video, frame_rate, open_video

Result = TypeVar("Result")
Backend = Literal["pyav", "decord"]
# EPS is left out: Pillow would hand it to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO", "TGA", "PCX")
SAME_TIME = 1e-4  # seconds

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


@cache
def known_formats() -> list[str]:
    Image.init()
    pillow_heif.register_heif_opener()
    return [name for name in FORMATS if name in Image.OPEN]


def open_picture(file: str | IO[bytes]) -> Image.Image:
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # importing lmms-eval turns it on, and half a picture would pass for whole
    return Image.open(file, formats=known_formats())


def video_header(file: str | IO[bytes]) -> tuple[int, int, int, float]:
    """Height, width, frames and rate. One frame is decoded, since the rotation comes with the frames."""
    if missing := missing_bytes(file):
        raise UserError(f"it is cut short, by {missing:,} bytes")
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


def segment_of(media: Media, times: Sequence[float]) -> range:
    """Which of the frames at those times lie in it. Both ends count."""
    first = bisect_left(times, (media.start or 0) - SAME_TIME)
    inside = range(first, len(times) if media.end is None else bisect_right(times, media.end + SAME_TIME))
    if not inside:
        span = f"from {media.start or 0:g} s to {'the end' if media.end is None else f'{media.end:g} s'}"
        raise BadRow("bad segment", f"{describe(media.places[0])} has no frame {span}. Its last is at {times[-1]:g} s")
    return inside


def evenly(indices: range, count: int) -> list[int]:
    return [indices[n] for n in spread(len(indices), min(count, len(indices)))]


def timed(media: Media, frames: int, fps: float) -> Media:
    """A row's rate that is not below the video's own only describes the video."""
    if media.start is not None or media.end is not None:
        frames = len(segment_of(media, (np.arange(frames) / fps).tolist()))
    return replace(media, frames=frames, fps=fps, rate=media.rate if media.rate and media.rate < 0.95 * fps else None)


@dataclass(frozen=True)
class Reader:
    roots: Roots = Roots()  # noqa: RUF009 (frozen)
    backend: Backend = "pyav"
    timeout: float = limits.DECODE_SECONDS

    def measure(self, media: Media) -> Media:
        """With its size filled in, from the headers, and its mark."""
        if media.kind == "video" and not media.stills:
            with blaming(place := media.places[0]):
                height, width, frames, fps = within(self.timeout, lambda: header_of(self.roots.open(place)))
                return timed(replace(media, height=height, width=width, mark=self.roots.mark(media)), frames, fps)
        for place in reversed(media.places):  # the first one sets the size
            with blaming(place), open_picture(file := self.roots.open(place)) as image:
                height, width = upright_size(image)
                mark = None if media.stills else file_mark(getattr(image, "fp", None) or file)
        if not media.stills:
            return replace(media, height=height, width=width, mark=mark)
        measured = replace(media, height=height, width=width, mark=self.roots.mark(media))
        return timed(measured, len(media.places), media.fps)

    def verify(self, media: Media) -> None:
        """Decodes every picture, and the frames that the default settings read of a video."""
        count = len(media.places)
        if media.kind == "video" and not media.stills:
            count = Resolution().frame_count(media.frames, media.fps)
        self.decode(replace(media, mark=None), count, lambda frame: None)

    def decode(
        self, media: Media, count: int, shrink: Callable[[np.ndarray], Result]
    ) -> tuple[list[Result], list[float]]:
        """Up to `count` evenly spaced frames, and their times. Each [H,W,3] frame is shrunk before the next is read."""

        def picture(place: Place) -> Result:
            with blaming(place), open_picture(self.roots.open(place)) as image:
                return shrink(np.array(viewable(image)))

        def read() -> tuple[list[Result], list[float]]:
            file = self.roots.open(media.places[0])
            video = DecordVideo(file) if self.backend == "decord" else Video(file)
            indices = evenly(segment_of(media, video.times), count)
            return [shrink(frame) for frame in video.frames(indices)], [video.times[index] for index in indices]

        with blaming(first := media.places[0]):
            if media.stills:
                indices = evenly(segment_of(media, [n / media.fps for n in range(len(media.places))]), count)
                decoded = [picture(media.places[n]) for n in indices], [n / media.fps for n in indices]
            else:
                decoded = ([picture(first)], []) if media.kind == "image" else within(self.timeout, read)
            if media.mark is not None and media.mark != self.roots.mark(media):
                raise BadRow("changed file", f"{describe(first)} is not what it was when the set was prepared")
        return decoded
