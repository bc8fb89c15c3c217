"""Tells pictures and rows apart by their content, in 64 bits."""

import os
from hashlib import sha1
from typing import IO

from vlm_merger.data.sample import Sample
from vlm_merger.model.pictures import opened

SLICE, SLICES = 2**14, 16  # a larger video counts by its size and these, so that terabytes of video are not read


def hash_of(content: bytes) -> int:
    return int.from_bytes(sha1(content, usedforsecurity=False).digest()[:8])


def text_hash(sample: Sample) -> int:
    return hash_of(repr([(turn.role, turn.text) for turn in sample.turns]).encode())


def file_hash(file: str | IO[bytes]) -> int:
    """Of all its bytes. For a small file it equals `sampled_hash`."""
    with opened(file) as content:
        hashed = sha1(b"%d" % content.seek(0, os.SEEK_END), usedforsecurity=False)
        content.seek(0)
        while piece := content.read(2**18):
            hashed.update(piece)
        content.seek(0)
    return int.from_bytes(hashed.digest()[:8])


def page_hash(whole: int, page: int | None) -> int:
    """`whole` is its file's."""
    return whole if page is None else hash_of(b"%d page %d" % (whole, page))


def sampled_hash(file: str | IO[bytes]) -> int:
    if isinstance(file, str):
        with open(file, "rb", buffering=0) as content:
            return sampled_hash(content)
    size, pieces = file.seek(0, os.SEEK_END), []
    starts = [0] if size <= SLICE * SLICES else [(size - SLICE) * n // (SLICES - 1) for n in range(SLICES)]
    for start in starts:
        file.seek(start)
        pieces.append(file.read(size if len(starts) == 1 else SLICE))
    file.seek(0)
    return hash_of(b"".join([b"%d" % size, *pieces]))
