"""The trainer of a vision-language stage."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from vlm_merger.data.store import Store
from vlm_merger.engine.share import RankBatch
from vlm_merger.engine.trainer import StepTrainer
from vlm_merger.training.job import Job
from vlm_merger.training.loader import Steps
from vlm_merger.training.packs import Pack
from vlm_merger.training.parts import build_optimizer
from vlm_merger.training.sized_rows import SizedRows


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
