"""Measuring and decoding a sample's pictures and videos. Every fault is a `BadRow` that names the file."""

import os
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from av import FFmpegError
from PIL import Image, UnidentifiedImageError

from vlm_merger.data import limits
from vlm_merger.data.decord_video import DecordVideo
from vlm_merger.data.hashes import file_hash, page_hash
from vlm_merger.data.media_files import Roots, describe
from vlm_merger.data.reading.grounding import fill_boxes
from vlm_merger.data.sample import BadRow, Kind, Media, Place, Sample
from vlm_merger.data.truncation import missing_bytes
from vlm_merger.model.errors import UserError
from vlm_merger.model.footage import MAX_FRAMES
from vlm_merger.model.pictures import File, Show, is_pdf, is_picture, opened, page_sizes, viewable
from vlm_merger.model.sizing import Resolution, spread
from vlm_merger.model.sources import open_footage, read_picture
from vlm_merger.model.video import Display, frame_rate, main_stream, open_video

Result = TypeVar("Result")
Backend = Literal["pyav", "decord"]
Choose = Callable[[int, float], Sequence[int]]  # which to read of so many frames, shot at that rate
SAME_TIME = 1e-4  # seconds
LONG_WAIT = 0.5  # seconds. A segment whose first new frame comes later begins with the one that is on screen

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


def kind_of(path: str | os.PathLike[str]) -> Kind | None:
    """By its content. None for what is neither, and for a file that is too damaged to tell."""
    file = os.path.abspath(path)
    if not os.path.isfile(file):
        return None
    try:
        if is_pdf(file):
            return "image"
        if is_picture(file):
            with suppress(Exception):  # what is wrong with its pages is said when it is read
                if page_sizes(file) is None:
                    return "video"
            return "image"
        with open_video(file) as container:
            stream = main_stream(container)
            if not stream.width:
                return None
            packets = list(islice((packet for packet in container.demux(stream) if packet.size), 2))
            return "image" if len(packets) == 1 and container.format.name.endswith("_pipe") else "video"
    except Image.DecompressionBombError:
        return "image"
    except Exception:  # decoders raise nearly anything on files that are not theirs
        return None


class Header(NamedTuple):
    height: int
    width: int
    frames: int
    fps: float


def mp4_header(file: File) -> Header | None:
    """Spares reading the whole file, for a clip at a constant rate that nothing has trimmed."""
    with open_video(file) as container:
        stream = main_stream(container)
        frames, fps = stream.frames, frame_rate(stream)
        if "mp4" not in container.format.name or not 0 < frames <= MAX_FRAMES:
            return None
        seconds = float((stream.duration or 0) * stream.time_base)
        if any(abs(seconds * rate - frames) >= 0.5 for rate in (fps, stream.base_rate or 0)):
            return None
        packets = container.demux(stream)
        first = next(packets)
        frame = next((frame for packet in chain([first], packets) for frame in packet.decode()), None)
        if frame is None or not first.is_keyframe or frame.pts != first.pts or frame.pts != stream.start_time:
            return None
        return Header(*Display.of(stream, frame).size, frames, fps)


def video_header(file: File) -> Header:
    if not is_picture(file):
        if missing := missing_bytes(file):
            raise UserError(f"it is cut short, by {missing:,} bytes")
        if header := mp4_header(file):
            return header
    footage = open_footage(file)
    return Header(*footage.size, len(footage.times), footage.fps)


@lru_cache(maxsize=2**16)  # many rows ask about one video
def remembered_header(path: str, modified: int) -> Header:
    return video_header(path)


def header_of(file: File) -> Header:
    return remembered_header(file, os.stat(file).st_mtime_ns) if isinstance(file, str) else video_header(file)


def segment_of(media: Media, times: Sequence[float], fps: float) -> range:
    """Which of the frames at those times are on screen in it. Both ends count."""
    start, ends_at = media.start or 0, times[-1] + 1 / fps
    first = bisect_left(times, start - SAME_TIME)
    stop = len(times) if media.end is None else bisect_right(times, media.end + SAME_TIME)
    is_backwards = media.end is not None and media.end < start
    if is_backwards or start >= ends_at - SAME_TIME:
        span = f"from {start:g} s to {'the end' if media.end is None else f'{media.end:g} s'}"
        raise BadRow("bad segment", f"{describe(media.places[0])} has no frame {span}. Its last is at {times[-1]:g} s")
    if first >= stop or times[first] > start + LONG_WAIT:
        first -= 1
    return range(first, stop)


def timed(media: Media, frames: int, fps: float) -> Media:
    """A row's rate that is not below the video's own only describes the video."""
    if media.start is not None or media.end is not None:
        frames = len(segment_of(media, (np.arange(frames) / fps).tolist(), fps))
    return replace(media, frames=frames, fps=fps, rate=media.rate if media.rate and media.rate < 0.95 * fps else None)


def with_measured(sample: Sample, contents: list[list[Media]]) -> Sample:
    """`contents` has what each of its media items holds. An item's placeholder is repeated for each of its pages."""
    turns = sample.turns
    if sample.boxes:
        fill_boxes(
            sample, [found[0] for given, found in zip(sample.media, contents, strict=True) if given.kind == "image"]
        )
    media = list(chain.from_iterable(contents))
    if len(media) > len(contents):
        if len(media) > limits.MAX_MEDIA:
            raise BadRow("too many media", f"{len(media):,} with all their pages; the limit is {limits.MAX_MEDIA:,}")
        counts, turns = map(len, contents), []
        for turn in sample.turns:
            parts: list[str | None] = []
            for part in turn.parts:
                parts += [None] * next(counts) if part is None else [part]
            turns.append(replace(turn, parts=parts))
    return Sample(turns, media)


@dataclass(frozen=True)
class Reader:
    roots: Roots = Roots()  # noqa: RUF009 (frozen)
    backend: Backend = "pyav"
    timeout: float = limits.DECODE_SECONDS
    show: Show = viewable  # turns a picture file into RGB

    def measure_sample(self, sample: Sample) -> Sample:
        """With its media measured. A file of several pages becomes several pictures, and an animation a video."""
        return with_measured(sample, [self.contents(media) for media in sample.media])

    def measure(self, media: Media) -> Media:
        """For where there is room for one item only."""
        first, *others = self.contents(media)
        if others:
            raise BadRow("several pages", f"{describe(media.places[0])} has {len(others) + 1}, where one is expected")
        return first

    def contents(self, media: Media) -> list[Media]:
        """The pictures or the video that it holds, each with its size and hash. The content outranks the row's word."""
        if media.stills:
            return [self._measure_stills(media)]
        with blaming(place := media.places[0]):
            file = self.roots.open(place)
            with opened(file) as content:
                sizes = page_sizes(content)
                if sizes and (media.kind == "image" or len(sizes) > 1 or is_pdf(content)):
                    content_hash = file_hash(content)
                    pages = range(len(sizes)) if len(sizes) > 1 else [None]
                    return [
                        Media(
                            "image", media.places, False, *size, page=page, content_hash=page_hash(content_hash, page)
                        )
                        for page, size in zip(pages, sizes, strict=True)
                        if media.page in (None, page)  # one that was measured before stays one page
                    ]
            header = self._header(file, media.kind)
            media = replace(media, height=header.height, width=header.width)
            if media.kind == "video" or header.frames > 1:
                media = timed(replace(media, kind="video"), header.frames, header.fps)
            return [replace(media, content_hash=self.roots.content_hash(media))]

    def _header(self, file: File, kind: Kind) -> Header:
        try:
            return within(self.timeout, lambda: header_of(file))
        except (UserError, FFmpegError):
            if kind == "image" and not is_picture(file):
                raise UnidentifiedImageError from None
            raise

    def _measure_stills(self, media: Media) -> Media:
        for place in reversed(media.places):  # the first one sets the size
            with blaming(place):
                sizes = page_sizes(file := self.roots.open(place))
                if sizes is None:
                    header = self._header(file, "image")
                    sizes = [(header.height, header.width)] * min(header.frames, 2)
            if len(sizes) > 1:
                raise BadRow("bad frame list", f"{describe(place)} has several pages or frames of its own")
        with blaming(media.places[0]):
            measured = replace(
                media, height=sizes[0][0], width=sizes[0][1], content_hash=self.roots.content_hash(media)
            )
        return timed(measured, len(media.places), media.fps)

    def verify(self, media: Media) -> None:
        """Decodes every picture, and the frames that the default settings read of a video."""
        count = len(media.places)
        if media.kind == "video" and not media.stills:
            count = Resolution().frame_count(media.frames, media.fps)
        self.decode(replace(media, content_hash=None), count, lambda frame: None)

    def decode(
        self, media: Media, count: int, shrink: Callable[[np.ndarray], Result], choose: Choose | None = None
    ) -> tuple[list[Result], list[float]]:
        """Up to `count` frames, evenly spaced in time unless `choose` says which, and their times.

        Each [H,W,3] frame is shrunk before the next is read.
        """

        def chosen(times: Sequence[float], fps: float) -> list[int]:
            indices: Sequence[int] = segment_of(media, times, fps)
            if choose:
                indices = [indices[n] for n in choose(len(indices), fps)]
            return [indices[n] for n in spread(len(indices), min(count, len(indices)))]

        def picture(place: Place) -> Result:
            with blaming(place):
                return shrink(np.array(read_picture(self.roots.open(place), media.page or 0, self.show)))

        def read() -> tuple[list[Result], list[float]]:
            file = self.roots.open(media.places[0])
            footage = DecordVideo(file) if self.backend == "decord" and not is_picture(file) else open_footage(file)
            indices = chosen(footage.times, footage.fps)
            return [shrink(frame) for frame in footage.frames(indices)], footage.markers(indices)

        with blaming(first := media.places[0]):
            if media.stills:
                indices = chosen([n / media.fps for n in range(len(media.places))], media.fps)
                frames, times = [picture(media.places[n]) for n in indices], [n / media.fps for n in indices]
            else:
                frames, times = ([picture(first)], []) if media.kind == "image" else within(self.timeout, read)
            if media.content_hash is not None and not self.roots.is_unchanged(media):
                raise BadRow("changed file", f"{describe(first)} is not what it was when the set was prepared")
        return frames, [max(time, media.start or 0) for time in times]
