"""Whether a video file is shorter than it says. Decoders play such a file up to the cut, without a word."""

import os
import struct
from typing import IO

MATROSKA, SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
MP4_CONTENT = (b"mdat", b"moov", b"moof")


def missing_bytes(file: str | IO[bytes]) -> int:
    if isinstance(file, str):
        with open(file, "rb") as opened:
            return missing_bytes(opened)
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(256)
    stated = matroska_end(head) if head.startswith(MATROSKA) else end_of_chunks(file, size, head.startswith(b"RIFF"))
    file.seek(0)
    return max(0, stated - size)


def matroska_end(head: bytes) -> int:
    """0 for a recording that never learned its length."""
    if (start := head.find(SEGMENT) + 4) < 4 or start + 8 > len(head):
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[start : start + width]) & unknown
    return 0 if length == unknown else start + width + length


def end_of_chunks(file: IO[bytes], size: int, avi: bool) -> int:
    """AVI and MP4 are rows of chunks that each state their length. Anything else counts for nothing."""
    position = 0
    while position + 16 <= size:
        file.seek(position)
        head = file.read(16)
        if avi:
            name, length = struct.unpack("<4sI8x", head)
            length = length + 8 if name == b"RIFF" and length != 2**32 - 1 else 0
        else:
            length, name, long_length = struct.unpack(">I4sQ", head)
            length = long_length if length == 1 else length
        if position + length > size:
            return position + length if avi or name in MP4_CONTENT else 0
        if length < 8:
            break
        position += length
    return 0
