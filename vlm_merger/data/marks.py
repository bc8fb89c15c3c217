"""Tells pictures and rows apart by their content, in 64 bits."""

import os
from hashlib import sha1
from typing import IO

from vlm_merger.data.sample import Sample

SLICE, SLICES = 2**14, 16  # a larger file counts by its size and these, so that terabytes of video are not read


def mark_of(content: bytes) -> int:
    return int.from_bytes(sha1(content, usedforsecurity=False).digest()[:8])


def text_mark(sample: Sample) -> int:
    return mark_of(repr([(turn.role, turn.text) for turn in sample.turns]).encode())


def file_mark(file: str | IO[bytes]) -> int:
    if isinstance(file, str):
        with open(file, "rb", buffering=0) as opened:
            return file_mark(opened)
    size, pieces = file.seek(0, os.SEEK_END), []
    starts = [0] if size <= SLICE * SLICES else [(size - SLICE) * n // (SLICES - 1) for n in range(SLICES)]
    for start in starts:
        file.seek(start)
        pieces.append(file.read(size if len(starts) == 1 else SLICE))
    file.seek(0)
    return mark_of(b"".join([b"%d" % size, *pieces]))
