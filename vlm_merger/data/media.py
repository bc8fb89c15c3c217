"""Measuring and decoding a sample's pictures and videos. Every fault is a `BadRow` that names the file."""

import base64
import io
import math
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Literal, TypeVar

import numpy as np
from av import FFmpegError
from PIL import Image, UnidentifiedImageError

from vlm_merger.data import limits
from vlm_merger.data.hashes import file_hash, hash_of, page_hash
from vlm_merger.data.media_files import Roots, blaming, describe
from vlm_merger.data.probing import VideoHeader, header_of
from vlm_merger.data.sample import BadRow, Kind, Media, Place, Sample
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import File, Show, is_pdf, is_picture, opened, page_sizes, viewable
from vlm_merger.model.sizing import Resolution, spread
from vlm_merger.model.sources import open_footage, read_picture
from vlm_merger.model.video import Display, Video, main_stream, open_video

SAME_TIME = 1e-4  # seconds
LONG_WAIT = 0.5  # seconds. A segment whose first new frame comes later begins with the one that is on screen
COMPARED_FRAMES = 16  # of an animation or a list of frames, to know a copy
COMPARED_PACKETS = 300  # the same of a video file, from its start
MARGIN = 0.01  # of a side
THUMBNAILS, THUMBNAIL_SIZE = 4, (320, 240)

T = TypeVar("T")
Backend = Literal["pyav", "decord"]
Choose = Callable[[int, float], Sequence[int]]  # which to read of so many frames, shot at that rate

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the limit is MAX_PIXELS, not half of it


def within(seconds: float, work: Callable[[], T]) -> T:
    """Abandons `work` to a daemon thread when the time is up. The decoders release the GIL, so the wait can end."""
    future: Future[T] = Future()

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


class DecordVideo(Video):
    """decord decodes its frames. Their times and shape are found as for any other video."""

    def decode(self, numbers: list[int]) -> Iterator[np.ndarray]:
        import decord  # only here, after any fork: decord hangs across one

        if not isinstance(self.file, str):
            self.file.seek(0)
        reader = decord.VideoReader(self.file, num_threads=1)
        # It knows nothing of wide pixels, of mirrors, or of frames that come before the first keyframe.
        if len(reader) != len(self.starts) or self.display != Display(*reader[0].shape[:2]):
            return super().decode(numbers)
        return (reader[number].asnumpy() for number in numbers)


def segment_of(media: Media, times: Sequence[float], fps: float) -> range:
    """Which of the frames at those times are on screen in it. Both ends count."""
    start = media.start or 0
    is_backwards = media.end is not None and media.end < start
    if is_backwards or start >= times[-1] + 1 / fps - SAME_TIME:
        span = f"from {start:g} s to {'the end' if media.end is None else f'{media.end:g} s'}"
        raise BadRow("bad segment", f"{describe(media.places[0])} has no frame {span}. Its last is at {times[-1]:g} s")
    first = bisect_left(times, start - SAME_TIME)
    stop = len(times) if media.end is None else bisect_right(times, media.end + SAME_TIME)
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
    media = list(chain.from_iterable(contents))
    if len(media) == len(contents):
        return Sample(sample.turns, media)
    if len(media) > limits.MAX_MEDIA:
        raise BadRow("too many media", f"{len(media):,} with all their pages; the limit is {limits.MAX_MEDIA:,}")
    page_counts = map(len, contents)
    turns = []
    for turn in sample.turns:
        parts: list[str | None] = []
        for part in turn.parts:
            parts += [None] * next(page_counts) if part is None else [part]
        turns.append(replace(turn, parts=parts))
    return Sample(turns, media)


def pages_of(media: Media, sizes: Sequence[tuple[int, int]], hash_of_file: int) -> list[Media]:
    """One that was measured before stays one page."""
    pages = range(len(sizes)) if len(sizes) > 1 else [None]
    return [
        Media("image", media.places, height=height, width=width, page=page, content_hash=page_hash(hash_of_file, page))
        for page, (height, width) in zip(pages, sizes, strict=True)
        if media.page in (None, page)
    ]


def with_margin(frame: np.ndarray) -> np.ndarray:
    """[H,W,3] with its top and left edges drawn out. Nothing is lost, and every patch gets other pixels."""
    top, left = (math.ceil(MARGIN * side) for side in frame.shape[:2])
    return np.pad(frame, ((top, 0), (left, 0), (0, 0)), mode="edge")


@dataclass(frozen=True)
class Reader:
    roots: Roots = Roots()  # noqa: RUF009 (frozen)
    backend: Backend = "pyav"
    timeout: float = limits.DECODE_SECONDS
    show: Show = viewable  # turns a picture file into RGB
    margin: bool = False  # a harmless change to every picture and frame

    def measure_sample(self, sample: Sample) -> Sample:
        """With its media measured. A file of several pages becomes several pictures, and an animation a video."""
        return with_measured(sample, [self.contents(media) for media in sample.media])

    def contents(self, media: Media) -> list[Media]:
        """The pictures or the video that it holds, each with its size and hash. The content outranks the row's word."""
        if media.stills:
            return [self._measure_stills(media)]
        with blaming(media.places[0]):
            file = self.roots.open(media.places[0])
            with opened(file) as content:
                sizes = page_sizes(content)
                if sizes and (media.kind == "image" or len(sizes) > 1 or is_pdf(content)):
                    return pages_of(media, sizes, file_hash(content))
            header = self._header(file, media.kind)
            media = replace(media, height=header.height, width=header.width)
            if media.kind == "video" or header.frames > 1:
                media = timed(replace(media, kind="video"), header.frames, header.fps)
            return [replace(media, content_hash=self.roots.content_hash(media))]

    def _header(self, file: File, kind: Kind) -> VideoHeader:
        try:
            return within(self.timeout, lambda: header_of(file))
        except (UserError, FFmpegError):
            if kind == "image" and not is_picture(file):
                raise UnidentifiedImageError from None
            raise

    def _measure_stills(self, media: Media) -> Media:
        sizes = [self._size_of_still(place) for place in media.places]
        height, width = sizes[0]
        with blaming(media.places[0]):
            measured = replace(media, height=height, width=width, content_hash=self.roots.content_hash(media))
        return timed(measured, len(media.places), media.fps)

    def _size_of_still(self, place: Place) -> tuple[int, int]:
        with blaming(place):
            file = self.roots.open(place)
            sizes = page_sizes(file)
            if sizes is None:
                header = self._header(file, "image")
                if header.frames == 1:
                    return header.height, header.width
            elif len(sizes) == 1:
                return sizes[0]
        raise BadRow("bad frame list", f"{describe(place)} has several pages or frames of its own")

    def verify(self, media: Media) -> None:
        """Decodes every picture, and the frames that the default settings read of a video."""
        count = len(media.places)
        if media.kind == "video" and not media.stills:
            count = Resolution().frame_count(media.frames, media.fps)
        self.decode(replace(media, content_hash=None), count, lambda frame: None)

    def decode(
        self, media: Media, count: int, shrink: Callable[[np.ndarray], T], choose: Choose | None = None
    ) -> tuple[list[T], list[float]]:
        """Up to `count` frames, evenly spaced in time unless `choose` says which, and their times.

        Each [H,W,3] frame is shrunk before the next is read.
        """

        def chosen(times: Sequence[float], fps: float) -> list[int]:
            indices: Sequence[int] = segment_of(media, times, fps)
            if choose:
                indices = [indices[n] for n in choose(len(indices), fps)]
            return [indices[n] for n in spread(len(indices), min(count, len(indices)))]

        def sized(frame: np.ndarray) -> T:
            return shrink(with_margin(frame) if self.margin else frame)

        def picture(place: Place) -> T:
            with blaming(place):
                return sized(np.array(read_picture(self.roots.open(place), media.page or 0, self.show)))

        def video() -> tuple[list[T], list[float]]:
            file = self.roots.open(first)
            footage = DecordVideo(file) if self.backend == "decord" and not is_picture(file) else open_footage(file)
            indices = chosen(footage.times, footage.fps)
            return [sized(frame) for frame in footage.frames(indices)], footage.markers(indices)

        first = media.places[0]
        with blaming(first):
            if media.stills:
                indices = chosen([n / media.fps for n in range(len(media.places))], media.fps)
                frames = [picture(media.places[n]) for n in indices]
                times = [n / media.fps for n in indices]
            elif media.kind == "image":
                frames, times = [picture(first)], []
            else:
                frames, times = within(self.timeout, video)
            if media.content_hash is not None and not self.roots.is_unchanged(media):
                raise BadRow("changed file", f"{describe(first)} is not what it was when the set was prepared")
        return frames, [max(time, media.start or 0) for time in times]


def pixel_hash(media: Media, roots: Roots, known: dict[int | None, int]) -> int:
    """Stays the same when a picture is saved again with other tags, or in another lossless format.

    `known` keeps them by content hash, so that a file is decoded once, however many rows are about it.
    """
    if media.content_hash is None or media.content_hash not in known:
        known[media.content_hash] = media.content_hash or 0  # a file that does not decode is reported when it is used
        with suppress(BadRow), blaming(media.places[0]):
            known[media.content_hash] = hash_of(repr(pixels_in_brief(media, roots)).encode())
    return known[media.content_hash]


def pixels_in_brief(media: Media, roots: Roots) -> object:
    """A video file counts by its coded frames, which a copy keeps, and which need no decoding."""
    if media.kind == "video" and not media.stills:
        file = roots.open(media.places[0])
        if not is_picture(file):
            header = header_of(file)
            with open_video(file) as container:
                packets = islice(container.demux(main_stream(container)), COMPARED_PACKETS)
                return header.height, header.width, header.frames, [hash_of(bytes(packet)) for packet in packets]
    whole = replace(media, start=None, end=None, content_hash=None)
    frames, _ = Reader(roots).decode(whole, COMPARED_FRAMES, lambda frame: (frame.shape, hash_of(frame.tobytes())))
    return frames


def data_url(content: bytes, mime_type: str) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def thumbnails_of(sample: Sample, roots: Roots) -> list[str]:
    """Small copies of its media, as URLs that a page can carry inside itself."""
    urls = []
    for media in sample.media[:THUMBNAILS]:
        frames, _ = Reader(roots).decode(media, min(media.frames, THUMBNAILS), Image.fromarray)
        for frame in frames:
            jpeg = io.BytesIO()
            frame.thumbnail(THUMBNAIL_SIZE)
            frame.save(jpeg, "JPEG", quality=85)
            urls.append(data_url(jpeg.getvalue(), "image/jpeg"))
    return urls[:THUMBNAILS]
