"""What a media file is, and a video's size and length, found without decoding all of it."""

import os
import struct
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import IO, NamedTuple

from PIL import Image

from vlm_merger.data.sample import Kind
from vlm_merger.model.errors import UserError
from vlm_merger.model.footage import MAX_FRAMES
from vlm_merger.model.pictures import File, is_pdf, is_picture, opened, page_sizes
from vlm_merger.model.sources import open_footage
from vlm_merger.model.video import Display, frame_rate, main_stream, open_video
from vlm_merger.support.files import stamp

MATROSKA, MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
MP4_CONTENT = (b"mdat", b"moov", b"moof")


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


class VideoHeader(NamedTuple):
    height: int
    width: int
    frames: int
    fps: float


def header_of(file: File) -> VideoHeader:
    return remembered_header(file, stamp(file)) if isinstance(file, str) else read_header(file)


@lru_cache(maxsize=2**16)  # many rows ask about one video
def remembered_header(path: str, stamped: object) -> VideoHeader:
    return read_header(path)


def read_header(file: File) -> VideoHeader:
    if not is_picture(file):
        require_whole(file)
        header = mp4_header(file)
        if header:
            return header
    footage = open_footage(file)
    return VideoHeader(*footage.size, len(footage.times), footage.fps)


def mp4_header(file: File) -> VideoHeader | None:
    """Spares reading the whole file, for a clip at a constant rate that nothing has trimmed."""
    with open_video(file) as container:
        stream = main_stream(container)
        if "mp4" not in container.format.name or not 0 < stream.frames <= MAX_FRAMES:
            return None
        fps = frame_rate(stream)
        seconds = float((stream.duration or 0) * stream.time_base)
        if any(abs(seconds * rate - stream.frames) >= 0.5 for rate in (fps, stream.base_rate or 0)):
            return None
        packets = container.demux(stream)
        first = next(packets)
        frame = next((frame for packet in chain([first], packets) for frame in packet.decode()), None)
        if frame is None or not first.is_keyframe or frame.pts != first.pts or frame.pts != stream.start_time:
            return None
        end = frame.pts + stream.duration
        container.seek(end, stream=stream)
        if any((packet.pts or 0) >= end for packet in container.demux(stream)):  # a header may leave out late frames
            return None
        return VideoHeader(*Display.of(stream, frame).size, stream.frames, fps)


def require_whole(video: File) -> None:
    """Refuses a file that is shorter than it says. Decoders play such a file up to the cut, without a word."""
    with opened(video) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        head = file.read(256)
        stated = matroska_end(head) if head.startswith(MATROSKA) else chunks_end(file, size, head.startswith(b"RIFF"))
        file.seek(0)
    if stated > size:
        raise UserError(f"it is cut short, by {stated - size:,} bytes")


def matroska_end(head: bytes) -> int:
    """0 for a recording that never learned its length."""
    start = head.find(MATROSKA_SEGMENT) + len(MATROSKA_SEGMENT)
    if MATROSKA_SEGMENT not in head or start + 8 > len(head):
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[start : start + width]) & unknown
    return 0 if length == unknown else start + width + length


def chunks_end(file: IO[bytes], size: int, is_avi: bool) -> int:
    """AVI and MP4 are rows of chunks that each state their length. 0 unless one reaches past the end."""
    position = 0
    while position + 16 <= size:
        file.seek(position)
        head = file.read(16)
        if is_avi:
            name, length = struct.unpack("<4sI8x", head)
            length = length + 8 if name == b"RIFF" and length != 2**32 - 1 else 0
        else:
            length, name, long_length = struct.unpack(">I4sQ", head)
            length = long_length if length == 1 else length
        if position + length > size:
            return position + length if is_avi or name in MP4_CONTENT else 0
        if length < 8:
            break
        position += length
    return 0
