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

from vlm_merger.data.hashes import text_hash
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Sample
from vlm_merger.data.sides import Hashes
from vlm_merger.data.store import Row, Store, hash_or_none
from vlm_merger.model.sizing import spread
from vlm_merger.support.files import digest
from vlm_merger.support.terminal import log

DRAWS = 10_000
TAIL = 0.025  # beyond each end of a 95% interval
CLEAR_TAIL = 0.02  # a best case that only just reaches TAIL would pass or fail by the luck of the draws
BLOCK = 500  # draws at a time, to bound the memory


def resampled_totals(
    pictures: np.ndarray, columns: list[np.ndarray], random: np.random.Generator, draws: int
) -> np.ndarray:
    """Each question's picture [Q] and C columns [Q] → their sums [C,draws], with a random weight on each picture."""
    totals = np.stack([np.bincount(pictures, column) for column in columns], axis=1)
    # Scores take few distinct values, and the weights of n pictures that are alike add up to one gamma variate.
    kinds, counts = np.unique(totals, axis=0, return_counts=True)
    sizes = np.diff([*range(0, draws, BLOCK), draws])
    return np.concatenate([random.standard_gamma(counts, (size, len(counts))) @ kinds for size in sizes]).T


def typical(weights: np.ndarray) -> float:
    """Of pictures [P]: the mean weight of the picture that a question is about, so heavy ones count for more."""
    return float(weights @ weights / weights.sum())


def unseen_weight(pictures: np.ndarray, weights: np.ndarray, random: np.random.Generator, draws: int) -> np.ndarray:
    """[draws]: of the added picture."""
    return typical(np.bincount(pictures, weights)) * random.standard_exponential(draws)


def mean_draws(
    pictures: np.ndarray, weights: np.ndarray, values: np.ndarray, bounds: tuple[float, float], draws: int = DRAWS
) -> np.ndarray:
    """[Q] each → [2,draws] weighted means, for the low end and the high end. Pictures are numbered from 0."""
    random = np.random.default_rng(0)
    total, weight = resampled_totals(pictures, [weights * values, weights], random, draws)
    unseen = unseen_weight(pictures, weights, random, draws)
    return np.stack([(total + bound * unseen) / (weight + unseen) for bound in bounds])


def ratio_draws(pictures: np.ndarray, weights: np.ndarray, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Likewise for the ratio of two means of scores from 0 to 1. That of `whole` must be above 0."""
    random = np.random.default_rng(0)
    above, below = resampled_totals(pictures, [weights * part, weights * whole], random, DRAWS)
    unseen = unseen_weight(pictures, weights, random, DRAWS)
    return np.stack([above / (below + unseen), (above + unseen) / below])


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


def weights_of(tasks: Sequence[str]) -> np.ndarray:
    """Each question's task → its part in the score [Q], in which every task weighs the same."""
    counts = Counter(tasks)
    return np.array([1 / (counts[task] * len(counts)) for task in tasks])


def too_few(pictures: np.ndarray, weights: np.ndarray, keep: float | None = None, rivals: int = 1) -> str | None:
    """The reason, if not even the best case would show a lead over `rivals`, or that a share `keep` is kept."""
    sizes = np.bincount(pictures, weights) if len(pictures) else np.ones(1)
    share = max(keep, 0.5) if keep and keep < 1 else 0.5  # to keep it all, smaller pictures must be shown to lead
    count, needed = len(set(pictures.tolist())), pictures_needed(sizes, share, TAIL / rivals)
    if count >= needed:
        return None
    aim = f"showing that {100 * keep:g}% of the score is kept" if keep else "a verdict"
    about = "1 picture or text" if count == 1 else f"{count:,} different pictures or texts"
    uneven = "" if np.allclose(sizes, sizes[0]) else ", as some weigh more in the score than others"
    return f"the questions are about {about}, and {aim} needs at least {needed:,}{uneven}."


def warn_if_too_few(
    store: Store, limit: int | None = None, keep: float | None = None, rivals: int = 1, advice: str = ""
) -> str | None:
    """Prints and returns what the verdict on these rows is bound to be."""
    rows = [store[position] for position in spread(len(store), min(len(store), limit or len(store)))]
    asked = [(row.source, hashes) for row in rows for hashes in [hashes_of_row(row)] * len(row.sample.answers)]
    pictures = pictures_of([hashes for _, hashes in asked]) if asked else np.zeros(0, int)
    reason = too_few(pictures, weights_of([source for source, _ in asked]), keep, rivals)
    if not reason:
        return None
    if len(rows) < len(store):
        advice = f"The limit leaves out {len(store) - len(rows):,} of the rows. {advice}"
    text = f"Too few to tell: {reason} {advice}".strip()
    log.print(text)
    return text
