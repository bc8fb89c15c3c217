"""Runs a stage, or resumes it."""

from pathlib import Path
from threading import Event

import torch

from vlm_merger.checkpoints.features import cache_features
from vlm_merger.checkpoints.lora import plain_name
from vlm_merger.checkpoints.runs import Checkpoint
from vlm_merger.data.encoding import marked
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow
from vlm_merger.engine.lifecycle import announce, conduct, see_through
from vlm_merger.engine.ranks import Ranks
from vlm_merger.engine.run_folder import settled
from vlm_merger.model.ttr import TTR
from vlm_merger.support.terminal import log
from vlm_merger.training.attention import choose_backend
from vlm_merger.training.config import StageConfig, unlike_the_authors
from vlm_merger.training.inputs import BASE, keep_base, model_in
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.parts import choose_trainable
from vlm_merger.training.room import require_room
from vlm_merger.training.teacher import teacher_mergers

SHOWN_CHARACTERS = 2000


def train(config: StageConfig) -> None:
    """Every rank calls this."""
    config = settled(config)
    base = Path(config.out) / BASE

    def prepare() -> None:
        if isinstance(config.model, str):
            keep_base(config)
        else:
            trusted = config.trust_remote_code or config.model.trust_remote_code
            model_in(base.parent, config.model.model_copy(update={"trust_remote_code": trusted}), bool(config.teacher))

    def plan(ranks: Ranks) -> Job:
        job = Job(config, config.model if isinstance(config.model, str) else str(base), ranks.count)
        job.check()
        job.require_same_caps()
        return job

    conduct(config, prepare=prepare, plan=plan, require_room=require_room, run=run, memory_advice=MEMORY_ADVICE)


def run(job: Job, ranks: Ranks, resumed: Checkpoint | None, stop: Event) -> None:
    from vlm_merger.engine import snapshots
    from vlm_merger.training.trainer import StageTrainer

    config, dtype = job.config, getattr(torch, job.config.dtype)
    backend = choose_backend(config.attention, ranks.device, dtype)
    vlm, changed = job.source.load_with_changes(dtype)
    teacher = teacher_mergers(job.teacher, vlm) if job.teacher else None
    choose_trainable(vlm, config)
    for module in vlm.modules():
        if isinstance(module, TTR):
            module.kernel = config.ttr_kernel
    # What an earlier stage trained is saved too, so that this run never needs that one's folder.
    saved = {name: p for name, p in vlm.named_parameters() if p.requires_grad or plain_name(name) in changed}
    if resumed:
        snapshots.load_weights(saved, resumed)

    packed = PackedModel(vlm, job.preprocessing.pixels, backend, teacher, config.router_loss)
    if config.feature_cache:
        cache_features(vlm.tower, config.feature_cache, packed.vit_hints)
    trainer = StageTrainer(packed, job, ranks, saved, resumed, stop)
    share = f"{job.memory.trainable:,} of {job.memory.parameters:,} parameters"
    announce(trainer, f"{job.identity['merger']}: training {', '.join(config.train)} ({share})")
    if ranks.first:
        show_caps(job)
        show_first_sample(job, resumed.step if resumed else 0)
    see_through(trainer)


def show_caps(job: Job) -> None:
    preprocessing = job.preprocessing
    own = unlike_the_authors(preprocessing.pixels.resolution, preprocessing.patch * preprocessing.size)
    if own:
        log.print(f"The caps for {' and '.join(own)} are not the paper's. {preprocessing.describe()}")
    else:
        log.print("The caps for pictures and videos are the paper's.")


def show_first_sample(job: Job, step: int) -> None:
    scale = job.scale_of(step)
    for row in map(job.store.__getitem__, job.plan.rows_of(step)):
        try:
            reader = Reader(row.roots, "pyav", job.config.video.timeout)  # decord must not run before the workers fork
            encoded = scale.encoder.encode(scale.layout(row.sample), reader)
        except BadRow:
            continue
        text = marked(encoded, scale.encoder.tokenizer)
        log.print(f"{row.name}, with the supervised part in ⟦ ⟧:")
        log.print(
            text
            if len(text) <= SHOWN_CHARACTERS
            else text[: SHOWN_CHARACTERS // 2] + " … " + text[-SHOWN_CHARACTERS // 2 :]
        )
        return
