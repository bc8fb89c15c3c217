"""Tells pictures and rows apart by their content, in 64 bits, and finds the rows that share a picture."""

import os
from dataclasses import dataclass
from hashlib import sha1
from typing import IO

import numpy as np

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


def page_hash(hash_of_file: int, page: int | None) -> int:
    return hash_of_file if page is None else hash_of(b"%d page %d" % (hash_of_file, page))


def sampled_hash(file: str | IO[bytes]) -> int:
    with opened(file) as content:
        size = content.seek(0, os.SEEK_END)
        if size <= SLICE * SLICES:
            return file_hash(content)
        pieces = [b"%d" % size]
        for number in range(SLICES):
            content.seek((size - SLICE) * number // (SLICES - 1))
            pieces.append(content.read(SLICE))
        content.seek(0)
    return hash_of(b"".join(pieces))


@dataclass
class Hashes:
    """What some rows are about. A row has the hashes of its media, or that of its text if it has none."""

    values: np.ndarray  # uint64, row after row
    counts: np.ndarray  # [rows]

    @classmethod
    def of_rows(cls, rows: list[list[int]]) -> "Hashes":
        values = np.array([value for row in rows for value in row], np.uint64)
        return cls(values, np.array([len(row) for row in rows], int))

    def of(self, rows: np.ndarray) -> np.ndarray:
        """The hashes of some rows, which are given as positions or as a mask."""
        wanted = np.zeros(len(self.counts), bool)
        wanted[rows] = True
        return self.values[np.repeat(wanted, self.counts)]

    def among(self, others: np.ndarray) -> np.ndarray:
        """[rows]: whether a row has one of those hashes."""
        rows = np.repeat(np.arange(len(self.counts)), self.counts)[np.isin(self.values, others)]
        return np.bincount(rows, minlength=len(self.counts)) > 0

    def merged_by(self, labels: np.ndarray) -> "Hashes":
        """`labels` has one for each of `values`. Hashes with the same label become the least of them."""
        distinct, numbers = np.unique(labels, return_inverse=True)
        least = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(least, numbers, self.values)
        return Hashes(least[numbers], self.counts)

    def groups(self) -> np.ndarray:
        """[rows]: the least hash among all the rows that shared media link to a row."""
        from scipy.sparse import coo_array, csgraph  # slow to import, and most commands never split a set

        distinct, nodes = np.unique(self.values, return_inverse=True)
        starts = np.cumsum(self.counts) - self.counts
        first_of_row = np.repeat(nodes[starts], self.counts)
        links = coo_array((np.ones(len(nodes), bool), (first_of_row, nodes)), shape=(len(distinct), len(distinct)))
        _, components = csgraph.connected_components(links, directed=False)
        return self.merged_by(components[nodes]).values[starts]
