"""Turns a step's rows into one rank's packs. Every rank lays out the whole step, and decodes only its share."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.utils.data import Dataset

from vlm_merger.data.media import Reader
from vlm_merger.data.plan import spread_step
from vlm_merger.data.sample import TOO_LONG, BadRow
from vlm_merger.data.store import Store
from vlm_merger.engine.share import RankBatch
from vlm_merger.training.sized_rows import SizedRows


@dataclass(eq=False)
class Steps(Dataset[RankBatch]):
    store: Store
    rows_of: Callable[[int], list[int]]
    scale_of: Callable[[int], SizedRows]
    numbers: range
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, position: int) -> RankBatch:
        share, usable = RankBatch(), []
        scale = self.scale_of(step := self.numbers[position])
        for row in map(self.store.__getitem__, self.rows_of(step)):
            share.rows.append(row.name)
            try:
                usable.append((row, scale.layout(row.sample)))
            except BadRow as fault:
                if fault.reason == TOO_LONG:
                    share.too_long.append(f"{row.name}: {fault}")
                elif self.rank == 0:  # the ranks' lists of these are joined
                    share.skipped.append(f"{row.name}: {fault}")
        costs = [scale.flops(layout) for _, layout in usable]
        tokens = [layout.tokens for _, layout in usable]
        spread = spread_step(costs, tokens, self.ranks, scale.pack_tokens)
        share.shortened.update(loss for _, layout in usable for loss in layout.shortened)
        share.largest_pack = max(sum(tokens[item] for item in items) for packs in spread for items in packs)

        for items in spread[self.rank]:
            samples = []
            for row, layout in map(usable.__getitem__, items):
                try:
                    reader = Reader(row.roots, scale.config.video.backend, scale.config.video.timeout)
                    samples.append(scale.encode(layout, reader))
                except BadRow as fault:
                    share.skipped.append(f"{row.name}: {fault}")
            share.packs.append(scale.pack(samples))
        return share
