"""Which samples make each step, and how a step is spread over ranks and packs."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np


class Plan:
    """Steps follow from the seed and the data alone. An epoch's last step may be short.

    With a `window`, that many shuffled steps are sorted by cost and cut into runs of `group` similar samples.
    Each step then takes one run from every cost band, so its samples divide evenly among up to `group` ranks.
    """

    def __init__(
        self,
        rows: int,
        batch_size: int,
        seed: int,
        window: int = 0,
        group: int = 16,
        cost: Callable[[int], float] = float,
    ) -> None:
        self.rows, self.batch_size, self.seed, self.window, self.cost = rows, batch_size, seed, window, cost
        self.group = math.gcd(group, batch_size)
        self.steps_per_epoch = math.ceil(rows / batch_size)
        self._order = lru_cache(maxsize=1)(self._shuffle)
        self._window = lru_cache(maxsize=1)(self._balance)

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 0."""
        epoch, step = divmod(step, self.steps_per_epoch)
        if self.window > 1 and step < self.rows // self.batch_size:
            return self._window(epoch, step // self.window)[step % self.window].tolist()
        return self._order(epoch)[step * self.batch_size : (step + 1) * self.batch_size].tolist()

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.RandomState([self.seed, epoch]).permutation(self.rows)  # NumPy keeps this stream fixed

    def _balance(self, epoch: int, window: int) -> np.ndarray:
        """[steps, batch_size]."""
        whole_steps = self._order(epoch)[: self.rows - self.rows % self.batch_size].reshape(-1, self.batch_size)
        steps = whole_steps[window * self.window : (window + 1) * self.window]
        rows = steps.flatten()
        ranked = rows[np.argsort([-self.cost(row) for row in rows.tolist()], kind="stable")]
        random = np.random.RandomState([self.seed, epoch, window])
        bands = ranked.reshape(-1, len(steps), self.group)
        return np.concatenate([band[random.permutation(len(steps))] for band in bands], axis=1)


def deal(costs: Sequence[float], bins: int) -> list[list[int]]:
    """The largest first, each to the bin that holds the least."""
    dealt: list[list[int]] = [[] for _ in range(bins)]
    loads = [0.0] * bins
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        lightest = loads.index(min(loads))
        dealt[lightest].append(item)
        loads[lightest] += costs[item]
    return dealt


def spread_step(costs: Sequence[float], tokens: Sequence[int], ranks: int, limit: int) -> list[list[list[int]]]:
    """[rank][pack] → samples. Every rank gets as many packs, some maybe empty, since ZeRO moves in lockstep.

    A pack exceeds `limit` tokens only when it is one sample that does.
    """
    by_rank = deal(costs, ranks)
    most_tokens = max(sum(min(tokens[item], limit) for item in items) for items in by_rank)
    packs = max(1, math.ceil(most_tokens / limit))
    while True:
        spread = []
        for items in by_rank:
            dealt = deal([tokens[item] for item in items], packs)
            spread.append([[items[position] for position in pack] for pack in dealt])
        if all(len(pack) == 1 or sum(tokens[item] for item in pack) <= limit for rank in spread for pack in rank):
            return spread
        packs += 1
