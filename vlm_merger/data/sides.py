"""Which rows are held out. docs/data.md states the rule."""

import math
from dataclasses import dataclass

import numpy as np

from vlm_merger.model.errors import UserError


@dataclass
class Hashes:
    """What some rows are about. A row has the hashes of its media, or that of its text if it has none."""

    values: np.ndarray  # uint64, row after row
    counts: np.ndarray  # [rows]

    @classmethod
    def joined(cls, pieces: list["Hashes"]) -> "Hashes":
        return cls(np.concatenate([p.values for p in pieces]), np.concatenate([p.counts for p in pieces]))

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def of(self, rows: np.ndarray) -> np.ndarray:
        """The hashes of the rows at some positions."""
        wanted = np.zeros(len(self.counts), bool)
        wanted[rows] = True
        return self.values[np.repeat(wanted, self.counts)]

    def among(self, others: np.ndarray) -> np.ndarray:
        """[rows]: whether a row has one of those hashes."""
        rows = np.repeat(np.arange(len(self.counts)), self.counts)[np.isin(self.values, others)]
        return np.bincount(rows, minlength=len(self.counts)) > 0

    def with_copies_alike(self, pixel_hashes: np.ndarray) -> "Hashes":
        """Media with the same pixels get the least of their hashes. `pixel_hashes` has one for each of `values`."""
        distinct, picture = np.unique(pixel_hashes, return_inverse=True)
        least = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(least, picture, self.values)
        return Hashes(least[picture], self.counts)

    def groups(self) -> np.ndarray:
        """[rows]: the least hash among all the rows that shared media link to a row."""
        lower: dict[int, int] = {}

        def least(content_hash: int) -> int:
            while content_hash in lower:
                lower[content_hash] = lower.get(lower[content_hash], lower[content_hash])
                content_hash = lower[content_hash]
            return content_hash

        starts, several = self.starts, self.counts > 1
        for start, count in zip(starts[several].tolist(), self.counts[several].tolist(), strict=True):
            first, *others = sorted(
                {least(content_hash) for content_hash in self.values[start : start + count].tolist()}
            )
            lower |= dict.fromkeys(others, first)
        groups = self.values[starts]
        linked = np.isin(groups, np.fromiter(lower, np.uint64))
        groups[linked] = np.fromiter(map(least, groups[linked].tolist()), np.uint64)
        return groups


def lots(groups: np.ndarray, seed: int) -> np.ndarray:
    """From 0 to 1, by SplitMix64's mixing."""
    x = groups + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return (x ^ x >> np.uint64(31)) / 2.0**64


def hold_out(
    groups: np.ndarray, amount: float, seed: int, free: np.ndarray, held: np.ndarray, label: str
) -> np.ndarray:
    """The groups of a source [rows] to add to its `held` rows, from among its `free` ones."""
    candidates, sizes = np.unique(groups[free], return_counts=True)
    order = np.argsort(drawn := lots(candidates, seed))
    if amount < 1:
        taken = max(int((drawn < amount).sum()), not held.any())
    else:
        taken = int((np.cumsum(sizes[order]) - sizes[order] < math.ceil(amount) - held.sum()).sum())
    if amount >= len(groups) or held.sum() + sizes[order[:taken]].sum() == len(groups):
        raise UserError(
            f"{label} has {len(groups):,} usable rows about {len(np.unique(groups)):,} different pictures or texts, "
            f"too few to hold out {amount:g}. With --overlap allow, rows about one picture may fall on both sides."
        )
    return candidates[order[:taken]]
