"""The trainer of a vision-language stage, and its loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from vlm_merger.data.media import Reader
from vlm_merger.data.plan import spread_step
from vlm_merger.data.sample import TOO_LONG, BadRow
from vlm_merger.data.store import Store
from vlm_merger.engine.trainer import RankBatch, StepTrainer
from vlm_merger.training.job import Job
from vlm_merger.training.packs import Pack
from vlm_merger.training.parts import build_optimizer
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


class StageTrainer(StepTrainer):
    job: Job

    def new_optimizer(self) -> torch.optim.AdamW:
        return build_optimizer(self.model.vlm, self.job.config, self.job.source.inheritance)

    def loader(
        self, store: Store, rows_of: Callable[[int], list[int]], scale_of: Callable[[int], SizedRows], numbers: range
    ) -> DataLoader[RankBatch]:
        return self.loading(Steps(store, rows_of, scale_of, numbers, self.ranks.rank, self.ranks.count))

    def get_train_dataloader(self) -> DataLoader[RankBatch]:
        job = self.job
        return self.loader(job.store, job.plan.rows_of, job.scale_of, range(self.first_step, job.steps))

    def counts(self, step: int, pack: Pack) -> dict[str, int]:
        visual = self.job.scale_of(step).shapes.visual_tokens(pack.grids)
        return {"tokens": len(pack.input_ids), "visual_tokens": visual, "supervised_tokens": len(pack.targets)}

    def arrange(self, step: int, share: RankBatch) -> dict[str, Any]:
        scale = self.job.scale_of(step)
        self.model.computed.seen.clear()
        self.model.recomputed_layers = scale.memory.layers_to_recompute(share.largest_pack, self.capacity)
        return {"size": scale.encoder.size, "recomputed_layers": self.model.recomputed_layers}

    def flops(self, step: int, share: RankBatch) -> float:
        scale = self.job.scale_of(step)
        return self.model.computed.of_step(share.packs, scale.shapes, scale.teacher and scale.teacher.shapes)

    def idle_pack(self) -> Pack:
        return self.job.scales[0].pack([])

    def validation_losses(self) -> dict[str, float | None]:
        """By source, and for an elastic model by size too."""
        elastic = len(self.job.scales) > 1
        return {
            source + f" {scale.encoder.size}×{scale.encoder.size}" * elastic: self.validation_loss(rows, scale)
            for source, rows in self.job.held_out.by_source().items()
            for scale in self.job.scales
        }

    def validation_loss(self, rows: list[int], scale: SizedRows) -> float | None:
        rows_of, numbers = self.in_steps(rows)
        return self.mean_loss(self.loader(self.job.held_out, rows_of, lambda _: scale, numbers))
