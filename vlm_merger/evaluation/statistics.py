"""How far a score would move on other pictures, and whether there are enough of them for a verdict.

It is the Bayesian bootstrap over pictures, with one more picture that is as bad as can be for the low end, and as good
as can be for the high end (Gaffke's bound). That one stands for what the sample has missed, so no interval is empty.
For right-or-wrong scores of one question a picture, it gives the Clopper–Pearson interval and the exact sign test.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from vlm_merger.data.hashes import Hashes, text_hash
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Sample
from vlm_merger.data.store import Row, Store, hash_or_none
from vlm_merger.model.sizing import spread
from vlm_merger.support.files import digest
from vlm_merger.support.terminal import log

DRAWS = 10_000
TAIL = 0.025  # beyond each end of a 95% interval
CLEAR_TAIL = 0.02  # a best case that only just reaches TAIL would pass or fail by the luck of the draws
BLOCK = 500  # draws at a time, to bound the memory


def resampled_totals(
    pictures: np.ndarray, weights: np.ndarray, columns: list[np.ndarray], draws: int
) -> list[np.ndarray]:
    """Each question's picture, its weight and its value in each column, all [Q] → sums [draws].

    They are each column's, with a random weight on each picture, and last the weight of the added picture.
    """
    generator = np.random.default_rng(0)
    totals = np.stack([np.bincount(pictures, weights * column) for column in columns], axis=1)
    # Scores take few distinct values, and the weights of n pictures that are alike add up to one gamma variate.
    distinct, counts = np.unique(totals, axis=0, return_counts=True)
    sizes = np.diff([*range(0, draws, BLOCK), draws])
    sums = np.concatenate([generator.standard_gamma(counts, (size, len(counts))) @ distinct for size in sizes])
    return [*sums.T, typical(np.bincount(pictures, weights)) * generator.standard_exponential(draws)]


def typical(weights: np.ndarray) -> float:
    """Of pictures [P]: the mean weight of the picture that a question is about, so heavy ones count for more."""
    return float(weights @ weights / weights.sum())


def mean_draws(
    pictures: np.ndarray, weights: np.ndarray, values: np.ndarray, bounds: tuple[float, float], draws: int = DRAWS
) -> np.ndarray:
    """[Q] each → [2,draws] weighted means, for the low end and the high end. Pictures are numbered from 0."""
    total, weight, added = resampled_totals(pictures, weights, [values, np.ones(len(values))], draws)
    return np.stack([(total + bound * added) / (weight + added) for bound in bounds])


def ratio_draws(
    pictures: np.ndarray, weights: np.ndarray, part: np.ndarray, whole: np.ndarray, draws: int = DRAWS
) -> np.ndarray:
    """Likewise for the ratio of two means of scores from 0 to 1. That of `whole` must be above 0."""
    above, below, added = resampled_totals(pictures, weights, [part, whole], draws)
    return np.stack([above / (below + added), (above + added) / below])


def interval(draws: np.ndarray, tail: float = TAIL) -> list[float]:
    return [float(np.quantile(draws[0], tail)), float(np.quantile(draws[1], 1 - tail))]


def pictures_needed(weights: np.ndarray, share: float = 0.5, tail: float = TAIL) -> int:
    """How many pictures like these [P], if all are won, show that over `share` of all such pictures would be."""
    # The chance that the added picture outweighs the others is the product of 1 / (1 + odds × relative weight).
    evidence = np.log1p((1 - share) / share * weights / typical(weights)).mean()
    return math.ceil(-math.log(tail * CLEAR_TAIL / TAIL) / evidence)


def hashes_of(sample: Sample, roots: Roots) -> list[str]:
    """Of its media, or of its text if it has none. A set of format 1 holds no hashes, so its files are read."""
    found = []
    for media in sample.media:
        content_hash = hash_or_none(roots, media) if media.content_hash is None else media.content_hash
        found.append(digest(media.places) if content_hash is None else f"{content_hash:016x}")
    return found or [f"{text_hash(sample):016x}"]


def hashes_of_row(row: Row) -> list[str]:
    """Also those of its pixels, where the set holds them, so that a copy that was saved anew is the same picture."""
    of_pixels = [f"{pixel_hash:016x}" for pixel_hash in row.pixel_hashes]
    return list(dict.fromkeys(hashes_of(row.sample, row.roots) + of_pixels))


def pictures_of(hashes: Sequence[Sequence[Hashable]]) -> np.ndarray:
    """[Q]: numbers from 0, equal for questions that shared hashes link, directly or through others."""
    numbers: dict[Hashable, int] = {}
    numbered = [[numbers.setdefault(key, len(numbers)) for key in own] for own in hashes]
    groups = Hashes.of_rows(numbered).groups()
    return np.unique(groups, return_inverse=True)[1]


def with_others_media(rows: Sequence[Row]) -> list[Row | None]:
    """Each row with the media of one of its source that has the same kinds, and none of its own. None if none has."""
    hashes = [frozenset(hashes_of_row(row)) for row in rows]
    groups = defaultdict(list)
    for position, row in enumerate(rows):
        groups[row.source, tuple(media.kind for media in row.sample.media)].append(position)
    blind: list[Row | None] = [None if row.sample.media else row for row in rows]
    for group in groups.values():
        donors = donors_of({hashes[position]: rows[position] for position in group})
        for position in group:
            row, donor = rows[position], donors.get(hashes[position])
            if donor and row.sample.media:
                blind[position] = replace(row, sample=replace(row.sample, media=donor.sample.media), roots=donor.roots)
    return blind


def donors_of(rows: dict[frozenset[str], Row]) -> dict[frozenset[str], Row]:
    """By a row's hashes: the next row, in a shuffled ring, that has none of them."""
    ring = list(rows)
    if frozenset.intersection(*ring):  # or the search would take quadratic time to find none
        return {}
    random.Random(0).shuffle(ring)
    donors = {}
    for start, own in enumerate(ring):
        for step in range(1, len(ring)):
            other = ring[(start + step) % len(ring)]
            if own.isdisjoint(other):
                donors[own] = rows[other]
                break
    return donors


def weights_of(tasks: Sequence[str]) -> np.ndarray:
    """Each question's task → its part in the score [Q], in which every task weighs the same."""
    counts = Counter(tasks)
    return np.array([1 / (counts[task] * len(counts)) for task in tasks])


def too_few(pictures: np.ndarray, weights: np.ndarray, rivals: int = 1) -> str | None:
    """The reason, if not even the best case would show a lead over `rivals`."""
    sizes = np.bincount(pictures, weights) if len(pictures) else np.ones(1)
    count = len(np.unique(pictures))
    needed = pictures_needed(sizes, tail=TAIL / rivals)
    if count >= needed:
        return None
    about = "1 picture or text" if count == 1 else f"{count:,} different pictures or texts"
    uneven = "" if np.allclose(sizes, sizes[0]) else ", as some weigh more in the score than others"
    return f"the questions are about {about}, and a verdict needs at least {needed:,}{uneven}."


def warn_if_too_few(store: Store, limit: int | None = None, rivals: int = 1, advice: str = "") -> str | None:
    """Prints and returns what the verdict on these rows is bound to be."""
    rows = [store[position] for position in spread(len(store), min(len(store), limit or len(store)))]
    sources, hashes = [], []
    for row in rows:
        sources += [row.source] * len(row.sample.answers)
        hashes += [hashes_of_row(row)] * len(row.sample.answers)
    pictures = pictures_of(hashes) if hashes else np.zeros(0, int)
    reason = too_few(pictures, weights_of(sources), rivals)
    if not reason:
        return None
    if len(rows) < len(store):
        advice = f"The limit leaves out {len(store) - len(rows):,} of the rows. {advice}"
    text = f"Too few to tell: {reason} {advice}".strip()
    log.print(text)
    return text
