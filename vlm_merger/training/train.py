"""Runs a vision-language stage, or resumes it."""

from functools import partial
from threading import Event
from typing import Any

import torch

from vlm_merger.checkpoints.features import cache_features
from vlm_merger.checkpoints.lora import plain_name
from vlm_merger.checkpoints.runs import Checkpoint
from vlm_merger.data.encoding import marked
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow
from vlm_merger.engine.job import RankBatch
from vlm_merger.engine.ranks import Ranks
from vlm_merger.engine.trainer import Trainer, run_job
from vlm_merger.model.ttr import TTR
from vlm_merger.support.terminal import log
from vlm_merger.training.attention import choose_backend
from vlm_merger.training.config import StageConfig, unlike_the_authors
from vlm_merger.training.flops import FlopCounter
from vlm_merger.training.job import Job
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.parts import build_optimizer, choose_trainable, teacher_mergers

SHOWN_CHARACTERS = 2000


def train(config: StageConfig) -> None:
    """Every rank calls this."""
    run_job(config, Job, StageTrainer)


class StageTrainer(Trainer):
    job: Job
    model: PackedModel

    def __init__(self, job: Job, ranks: Ranks, resumed: Checkpoint | None, stop: Event) -> None:
        super().__init__(job, ranks, resumed, stop)
        config = job.config
        dtype = getattr(torch, config.dtype)
        backend = choose_backend(config.attention, ranks.device, dtype)
        vlm, changed = job.source.load_with_changes(dtype)
        teacher = teacher_mergers(job.teacher, vlm) if job.teacher else None
        choose_trainable(vlm, config)
        for module in vlm.modules():
            if isinstance(module, TTR):
                module.kernel = config.ttr_kernel
        # What an earlier stage trained is saved too, so that this run never needs that one's folder.
        self.load_saved(
            {name: p for name, p in vlm.named_parameters() if p.requires_grad or plain_name(name) in changed}
        )

        self.model = PackedModel(vlm, job.preprocessing.pixels, backend, teacher, config.router_loss)
        self.counter = FlopCounter(self.model, config)
        if config.feature_cache:
            cache_features(vlm.tower, config.feature_cache, self.model.vit_hints)
        self.capacity = min(ranks.gather(ranks.capacity))

    def new_optimizer(self) -> torch.optim.AdamW:
        return build_optimizer(self.model.vlm, self.job.config, self.job.source.inheritance)

    def begin_step(self, batch: RankBatch) -> dict[str, Any]:
        packer = self.job.packer_of(self.step)
        self.counter.vit_grids.clear()
        self.model.recomputed_layers = self.job.memory_at(packer).layers_to_recompute(batch.largest_pack, self.capacity)
        return {"size": packer.encoder.size, "recomputed_layers": self.model.recomputed_layers}

    def flops(self, batch: RankBatch) -> float:
        return self.counter.of_step(batch.packs, self.job.packer_of(self.step))

    def validation_losses(self) -> dict[str, float | None]:
        """By source, and for an elastic model by size too."""
        losses = {}
        for source, rows in self.job.held_out.by_source().items():
            for packer in self.job.packers:
                size = packer.encoder.size
                name = f"{source} {size}×{size}" if len(self.job.packers) > 1 else source
                losses[name] = self.mean_loss(
                    rows, partial(self.job.held_out_batch, packer=packer, rank=self.ranks.rank)
                )
        return losses

    def summary(self) -> str:
        job = self.job
        parameters = f"{job.memory.trainable:,} of {job.memory.parameters:,} parameters"
        return f"{job.identity['merger']}: training {', '.join(job.config.train)} ({parameters})"

    def announce(self) -> None:
        super().announce()
        if self.ranks.first:
            show_caps(self.job)
            show_first_sample(self.job, self.step)


def show_caps(job: Job) -> None:
    preprocessing = job.preprocessing
    own = unlike_the_authors(preprocessing.pixels.resolution, preprocessing.patch * preprocessing.size)
    if own:
        log.print(f"The caps for {' and '.join(own)} are not the paper's. {preprocessing.describe()}")
    else:
        log.print("The caps for pictures and videos are the paper's.")


def show_first_sample(job: Job, step: int) -> None:
    packer = job.packer_of(step)
    for position in job.plan.rows_of(step):
        row = job.store[position]
        try:
            reader = Reader(row.roots, "pyav", job.config.video.timeout)  # decord must not run before the workers fork
            encoded = packer.encoder.encode(packer.layout(row.sample), reader)
        except BadRow:
            continue
        text = marked(encoded, packer.encoder.tokenizer)
        if len(text) > SHOWN_CHARACTERS:
            text = text[: SHOWN_CHARACTERS // 2] + " … " + text[-SHOWN_CHARACTERS // 2 :]
        log.print(f"{row.name}, with the supervised part in ⟦ ⟧:")
        log.print(text)
        return
