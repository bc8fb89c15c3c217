"""Chosen frames of a video file, upright, at their true shape and with their true times, through PyAV."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .errors import UserError
from .footage import MAX_FRAMES, Footage
from .pictures import MAX_PIXELS, File, opened, viewable

try:  # transformers demands every other import of an export's code in advance
    import av
    from av.sidedata.sidedata import SideDataContainer
except ImportError as error:
    raise ImportError("Reading a video file needs PyAV: pip install av") from error

# These open other files, hosts or devices, or run a script.
REACHING_OUT = {"concat", "hls", "dash", "webm_dash_manifest", "imf", "image2", "mlv", "vobsub", "sdp", "rtp", "rtsp"}
REACHING_OUT |= {"sap", "lavfi", "avisynth", "vapoursynth", "fbdev", "kmsgrab", "x11grab", "video4linux2", "v4l2"}
TEXT = {"tty", "bin", "xbin", "adf", "idf", "svg_pipe"}  # FFmpeg would draw these
ARCHIVES = (
    b"PK\3\4",
    b"PAR1",
    b"ARROW1",
    b"\xff\xff\xff\xff",
)  # FFmpeg would play what it finds in zip, parquet or Arrow
TAR = b"ustar"  # and in tar


@cache
def allowed_formats() -> str:
    return ",".join(sorted({name for names in av.formats_available for name in names.split(",")} - REACHING_OUT - TEXT))


@contextmanager
def open_video(file: File) -> Iterator[Any]:
    # Opened by its descriptor, it has no name, so FFmpeg cannot be misled by a wrong suffix.
    with open(os.open(file, os.O_RDONLY), "rb") if isinstance(file, str) else opened(file) as content:
        head = content.read(262)
        content.seek(0)
        if head.startswith(ARCHIVES) or head[257:] == TAR:
            raise UserError("it is an archive or a table")
        options = {"format_whitelist": allowed_formats(), "protocol_whitelist": "file"}
        kind = "pam_pipe" if head.startswith(b"P7\n") else None  # FFmpeg knows this one by its suffix alone
        with av.open(content, "r", kind, container_options=options, metadata_errors="ignore") as container:
            stream = main_stream(container)
            has_only_embedded_jpegs = container.format.name == "mjpeg" and not head.startswith(b"\xff\xd8")
            if stream is None or has_only_embedded_jpegs:
                raise UserError("it has no video stream")
            if stream.codec_context is None:
                raise UserError("FFmpeg has no decoder for its video")
            if stream.width * stream.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield container


def main_stream(container: Any) -> Any:
    """A cover picture is a video stream to FFmpeg, also in a sound file."""
    cover = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def display_matrix(frame: Any) -> tuple[float, float, float, float]:
    """a, b, c and d, which take (x, y) to (a·x + c·y, b·x + d·y)."""
    try:
        # `frame.side_data` would keep the frame alive until the next garbage collection.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV fails on side data that it has no name for, as in a spatial video
        cos, sin = math.cos(math.radians(frame.rotation)), math.sin(math.radians(frame.rotation))
        return cos, -sin, sin, cos
    if matrix is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a, b, c, d


@dataclass(frozen=True)
class Display:
    """How a player shows a stream: stretched to square pixels, then transposed, then flipped."""

    height: int
    width: int
    transposed: bool = False
    down: int = 1  # -1 flips
    across: int = 1

    @classmethod
    def of(cls, stream: Any, frame: Any) -> "Display":
        width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
        if width * frame.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        a, b, c, d = display_matrix(frame)
        transposed = abs(b) > abs(a)
        down, across = (b, c) if transposed else (d, a)
        return cls(frame.height, width, transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width on the screen."""
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    def pixels(self, frame: Any) -> np.ndarray:
        """[H,W,3] uint8, with transparency over white."""
        size = {"width": self.width, "height": self.height}
        if any(component.is_alpha for component in frame.format.components):
            pixels = np.array(viewable(Image.fromarray(frame.to_ndarray(format="rgba", **size))))
        else:
            pixels = frame.to_ndarray(format="rgb24", **size)
        if self.transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self.down, :: self.across]


class Packet(NamedTuple):
    """What a file says of a frame before it is decoded. Times are in the stream's unit, and may be None."""

    pts: Any  # when it is shown
    dts: Any  # when it is decoded
    is_keyframe: bool
    is_hidden: bool
    duration: Any


class Video(Footage):
    """Lists the frames from the packets, since a header may claim more than there are."""

    def __init__(self, file: File) -> None:
        self.file = file
        with open_video(file) as container:
            stream = main_stream(container)
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_corrupt)
            listed = [
                Packet(packet.pts, packet.dts, packet.is_keyframe, packet.is_discard, packet.duration)
                for packet in islice(packets, MAX_FRAMES + 1)
            ]
            # AVI and raw streams store no presentation times, so their frames are counted from the start.
            self.seekable = container.format.name != "avi" and all(packet.pts is not None for packet in listed)
            fps = frame_rate(stream)
            unit = stream.time_base
        if len(listed) > MAX_FRAMES:
            raise UserError(f"it has over {MAX_FRAMES:,} frames")
        # A recording may begin with frames whose keyframe it lacks. Players start at the first that they can show.
        self.skipped = next((number for number, packet in enumerate(listed) if packet.is_keyframe), 0)
        keyframes = ((packet.pts, packet.dts) for packet in listed if packet.is_keyframe)
        self.keyframes = sorted(keyframes) if self.seekable else []
        visible = (packet for packet in listed[self.skipped :] if not packet.is_hidden)
        kept = [(packet.pts if self.seekable else packet.dts, packet.duration) for packet in visible]
        with open_video(file) as container:
            decoded = self._decode_all(container)
            first = next(decoded, None)
            if first is None or not kept:
                raise UserError("it has no frames")
            self.display = Display.of(main_stream(container), first)
            if self.seekable and first.pts is not None:
                kept = [(stamp, length) for stamp, length in kept if stamp >= first.pts]
            elif self.skipped:
                kept = kept[-1 - sum(1 for _ in decoded) :]
        self.size = self.display.size
        if any(stamp is None for stamp, _ in kept):
            self.set_times([number / fps for number in range(len(kept))], 1 / fps, fps)
        else:
            kept.sort(key=lambda packet: packet[0])
            self.stamps = [stamp for stamp, _ in kept]
            starts = [(stamp - self.stamps[0]) * unit.numerator / unit.denominator for stamp in self.stamps]
            self.set_times(starts, float((kept[-1][1] or 0) * unit), fps)

    def _packets(self, container: Any) -> Iterator[Any]:
        """From the first keyframe."""
        packets = container.demux(main_stream(container))
        return dropwhile(lambda packet: not packet.is_keyframe, packets) if self.skipped else packets

    def _decode_all(self, container: Any) -> Iterator[Any]:
        return (frame for packet in self._packets(container) for frame in packet.decode())

    def decode(self, numbers: list[int]) -> Iterator[np.ndarray]:
        with open_video(self.file) as container:
            main_stream(container).thread_type = "AUTO"
            decoded = self._seeking(container, numbers) if self.seekable else enumerate(self._decode_all(container))
            position, frame = -1, None
            for number in numbers:
                while position < number:
                    position, frame = next(decoded, (len(self.starts), None))
                if position != number or frame is None:
                    raise UserError(f"frame {number} of {len(self.starts)} does not decode")
                yield self.display.pixels(frame)

    def _seeking(self, container: Any, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """(number, frame) for at least the wanted frames, decoding as few others as the codec allows."""
        stream = main_stream(container)
        wanted = {self.stamps[number]: number for number in numbers}
        key_stamps = [pts for pts, _ in self.keyframes]
        runs: dict[int, list[int]] = {}  # by the keyframe that they follow
        for stamp in wanted:
            runs.setdefault(max(0, bisect_right(key_stamps, stamp) - 1), []).append(stamp)

        def decode(packets: Iterator[Any]) -> Iterator[Any]:
            for packet in packets:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                yield from packet.decode()

        frames = decode(self._packets(container))
        reached = 0
        for key, stamps in runs.items():
            if key > reached:
                pts, dts = self.keyframes[key]
                # MPEG streams seek by decoding time, and would land after the keyframe.
                by_dts = dts is not None and container.format.name in ("mpeg", "mpegts")
                container.seek(dts if by_dts else pts, stream=stream)
                frames = decode(container.demux(stream))
            for frame in frames:
                if frame.pts in wanted:
                    yield wanted[frame.pts], frame
                if frame.pts is not None and frame.pts >= stamps[-1]:
                    break
            reached = key
