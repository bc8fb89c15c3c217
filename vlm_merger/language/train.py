"""Trains a language model from scratch, or resumes that."""

from threading import Event
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from vlm_merger.checkpoints.runs import Checkpoint
from vlm_merger.engine import snapshots
from vlm_merger.engine.lifecycle import announce, conduct, see_through
from vlm_merger.engine.loss import HeadLoss
from vlm_merger.engine.optimizer import adamw
from vlm_merger.engine.ranks import Ranks
from vlm_merger.engine.recompute import recompute
from vlm_merger.engine.run_folder import settled
from vlm_merger.engine.trainer import RankBatch, StepTrainer
from vlm_merger.language import corpus
from vlm_merger.language.job import LMJob, TextPack, TextSteps
from vlm_merger.language.recipe import LMConfig
from vlm_merger.model.lm_modeling import SparseLMForCausalLM

MEMORY_ADVICE = "Lower pack_tokens, or set checkpoint_layers=all or a higher zero."
WAITABLE_BYTES = 2**28  # of text, which one rank tokenises well before the others' collective times out


class TextLoss(nn.Module):
    def __init__(self, lm: SparseLMForCausalLM, recomputed_layers: int) -> None:
        super().__init__()
        self.lm, self.head_loss = lm, HeadLoss(lm.lm_head)
        for layer in lm.model.layers[:recomputed_layers]:
            recompute(layer, lambda: True)

    def forward(self, pack: TextPack, scale: float = 1.0) -> Tensor:
        hidden = self.lm.model(pack.input_ids, use_cache=False).last_hidden_state
        return self.head_loss(hidden.flatten(0, 1).index_select(0, pack.predicting), pack.targets, scale)


class LMTrainer(StepTrainer):
    job: LMJob

    def new_optimizer(self) -> torch.optim.AdamW:
        return adamw(self.model.lm, self.job.config, undecayed=("norm", "embed_tokens"))

    def get_train_dataloader(self) -> DataLoader[RankBatch]:
        job, ranks = self.job, self.ranks
        return self.loading(
            TextSteps(job, job.plan.rows_of, range(self.first_step, job.steps), ranks.rank, ranks.count)
        )

    def counts(self, step: int, pack: TextPack) -> dict[str, int]:
        return {"tokens": pack.input_ids.numel() * bool(len(pack.targets)), "supervised_tokens": len(pack.targets)}

    def arrange(self, step: int, share: RankBatch) -> dict[str, Any]:
        return {"length": self.job.length_at(step)}

    def flops(self, step: int, share: RankBatch) -> float:
        sequences = sum(len(pack.input_ids) for pack in share.packs if len(pack.targets))  # type: ignore[attr-defined]
        return sequences * self.job.flops(self.job.length_at(step))

    def idle_pack(self) -> TextPack:
        return TextPack.of([], self.job.length_at(self.first_step))

    def validation_losses(self) -> dict[str, float | None]:
        rows_of, numbers = self.in_steps(self.job.held_out)
        steps = TextSteps(self.job, rows_of, numbers, self.ranks.rank, self.ranks.count, training=False)
        return {"text": self.mean_loss(self.loading(steps))}


def train(config: LMConfig) -> None:
    """Every rank calls this."""
    config = settled(config)

    def prepare() -> None:
        corpus.prepare(config, WAITABLE_BYTES if Ranks.from_environment().count > 1 else None)

    def plan(ranks: Ranks) -> LMJob:
        job = LMJob(config)
        job.check()
        return job

    def require_room(job: LMJob, capacity: int) -> None:
        job.require_disk(job.disk_needed(job.parameters))

    conduct(config, prepare=prepare, plan=plan, require_room=require_room, run=run, memory_advice=MEMORY_ADVICE)


def run(job: LMJob, ranks: Ranks, resumed: Checkpoint | None, stop: Event) -> None:
    config = job.config
    with ranks.together():
        if ranks.first and not resumed:
            job.corpus.tokenizer.save_pretrained(job.out / "tokenizer")
    torch.manual_seed(config.seed)
    lm = SparseLMForCausalLM(job.architecture).to(getattr(torch, config.dtype))
    saved = dict(lm.named_parameters())
    if resumed:
        snapshots.load_weights(saved, resumed)
    recomputed = config.model.layers if config.checkpoint_layers == "all" else config.checkpoint_layers
    trainer = LMTrainer(TextLoss(lm, recomputed), job, ranks, saved, resumed, stop)
    passes = job.steps / job.plan.steps_per_epoch
    what = f"{job.parameters:,} parameters on {len(job.corpus):,} tokens ({passes:.3g} epochs)"
    announce(trainer, f"{config.attention.kind}: training {what}")
    see_through(trainer)
