"""How far a score would move on other pictures of the same kind. docs/comparing.md states the method.

It is the Bayesian bootstrap over pictures, with one more picture that is as bad as can be for the low end, and as good
as can be for the high end (Gaffke's bound). That one stands for what the sample has missed, so no interval is empty.
For right-or-wrong scores of one question a picture, it gives the Clopper–Pearson interval and the exact sign test.
"""

import math

import numpy as np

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
