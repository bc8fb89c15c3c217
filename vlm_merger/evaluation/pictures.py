"""Which questions are about the same picture or video. Those are resampled together, and never swap their media."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from vlm_merger.data.marks import text_hash
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Sample
from vlm_merger.data.sides import Hashes
from vlm_merger.data.store import Row, hash_or_none
from vlm_merger.files import digest


def hashes_of(sample: Sample, roots: Roots) -> list[str]:
    """Of its media, or of its text if it has none. A set of format 1 holds no hashes, so its files are read."""
    found = []
    for media in sample.media:
        content_hash = hash_or_none(roots, media) if media.content_hash is None else media.content_hash
        found.append(digest(media.places) if content_hash is None else f"{content_hash:016x}")
    return found or [f"{text_hash(sample):016x}"]


def hashes_of_row(row: Row) -> list[str]:
    """Also those of its pixels, where the set holds them, so that a copy that was saved anew is the same picture."""
    return list(
        dict.fromkeys(
            [*hashes_of(row.sample, row.roots), *(f"{content_hash:016x}" for content_hash in row.pixel_hashes)]
        )
    )


def pictures_of(hashes: Sequence[Sequence[Hashable]]) -> np.ndarray:
    """[Q]: numbers from 0, equal for questions that shared hashes link, directly or through others."""
    numbers: dict[Hashable, int] = {}
    values = [numbers.setdefault(content_hash, len(numbers)) for own in hashes for content_hash in own]
    groups = Hashes(np.array(values, np.uint64), np.array([len(own) for own in hashes])).groups()
    return np.unique(groups, return_inverse=True)[1]


def with_others_media(rows: Sequence[Row]) -> list[Row | None]:
    """Each row with the media of one of its source that has the same kinds, and none of its own. None if none has."""
    hashes = [frozenset(hashes_of_row(row)) for row in rows]
    groups = defaultdict(list)
    for position, row in enumerate(rows):
        groups[row.source, tuple(media.kind for media in row.sample.media)].append(position)
    blind: list[Row | None] = list(rows)
    for (_, kinds), group in groups.items():
        if not kinds:
            continue
        givers = givers_of({hashes[position]: rows[position] for position in group})
        for position in group:
            row, giver = rows[position], givers.get(hashes[position])
            if giver is None:
                blind[position] = None
            else:
                blind[position] = replace(row, sample=replace(row.sample, media=giver.sample.media), roots=giver.roots)
    return blind


def givers_of(rows: dict[frozenset[str], Row]) -> dict[frozenset[str], Row]:
    """By a row's hashes: the next row, in a shuffled ring, that has none of them."""
    ring = list(rows)
    if frozenset.intersection(*ring):
        return {}
    random.Random(0).shuffle(ring)
    givers = {}
    for place, own in enumerate(ring):
        for step in range(1, len(ring)):
            other = ring[(place + step) % len(ring)]
            if own.isdisjoint(other):
                givers[own] = rows[other]
                break
    return givers
