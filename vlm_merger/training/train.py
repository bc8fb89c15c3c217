"""Runs a stage, or resumes it."""

import os
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import Any

import torch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from vlm_merger.checkpoints.features import cache_features
from vlm_merger.checkpoints.loading import plain_name
from vlm_merger.checkpoints.runs import Checkpoint, complete_checkpoints
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow
from vlm_merger.data.scan import digest
from vlm_merger.data.show import marked
from vlm_merger.files import locked
from vlm_merger.model.ttr import TTR
from vlm_merger.processes import STOP_SIGNALS, handling
from vlm_merger.terminal import log
from vlm_merger.training import run_folder
from vlm_merger.training.attention import choose_backend
from vlm_merger.training.config import StageConfig
from vlm_merger.training.engine_settings import deepspeed_settings
from vlm_merger.training.forecast import forecast, require_room
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.parts import choose_trainable
from vlm_merger.training.ranks import Ranks, fast_dtype
from vlm_merger.training.teacher import teacher_mergers

SHOWN_CHARACTERS = 2000


def dry_run(config: StageConfig, gpu: str, gpus: int) -> dict[str, Any]:
    if not isinstance(config.model, str):
        raise ValueError("A dry run loads no weights, so it needs an assembled model: run `vlm-merger assemble` first.")
    job = Job(config, config.model, gpus)
    job.check()
    return forecast(job, gpu)


def train(config: StageConfig) -> None:
    """Every rank calls this."""
    ranks, out, stop = Ranks.from_environment(), Path(config.out), Event()
    deepspeed_settings(config)
    with handling(STOP_SIGNALS, lambda *_: stop.set()), ExitStack() as held:
        ranks.connect()
        with ranks.together():
            if ranks.first:
                held.enter_context(locked(out))
                if not isinstance(config.model, str):
                    run_folder.model_in(out, config.model)
        with ranks.together():
            job = Job(config, config.model if isinstance(config.model, str) else str(out / "base"), ranks.count)
            job.check()
            if ranks.first:
                run_folder.claim(out, job.identity, config)
        resumed = agreed_checkpoint(out, ranks)
        if resumed and resumed.finished:
            say(ranks, f"{out} has already finished its {job.steps:,} steps.")
            return
        with ranks.together():
            require_room(job, ranks.capacity)
            if ranks.first:
                run_folder.rewind_metrics(out, resumed.step if resumed else 0)
        try:
            run(job, ranks, resumed, stop)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise ValueError(f"Rank {ranks.rank} ran out of memory. {MEMORY_ADVICE}") from error
            raise


def agreed_checkpoint(out: Path, ranks: Ranks) -> Checkpoint | None:
    newest = next(complete_checkpoints(out), None)
    if len(set(ranks.gather(((out / "run.json").exists(), newest and newest.step)))) > 1:
        raise ValueError(f"The ranks see different things in {out}. It must be on a file system that all nodes share.")
    return newest


def run(job: Job, ranks: Ranks, resumed: Checkpoint | None, stop: Event) -> None:
    from vlm_merger.training import snapshots
    from vlm_merger.training.trainer import StageTrainer

    config, dtype = job.config, getattr(torch, job.config.dtype)
    if config.dtype == "bfloat16" and fast_dtype() != "bfloat16":
        say(ranks, "Warning: this device has no bf16 instructions. dtype=float32 may be many times faster.")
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

    if "wandb" in config.report_to:
        os.environ.setdefault("WANDB_RUN_ID", digest(job.out.resolve(), job.identity))
        os.environ.setdefault("WANDB_RESUME", "allow")
    packed = PackedModel(vlm, job.preprocessing.pixels, backend, teacher)
    if config.feature_cache:
        cache_features(vlm.model.visual, config.feature_cache, packed.vit_hints)
    trainer = StageTrainer(packed, job, ranks, saved, resumed, stop)
    unset_hf_deepspeed_config()  # or ZeRO-3 would shard the next model that this process loads
    say(
        ranks,
        f"{job.identity['merger']}: training {', '.join(config.train)} "
        f"({job.memory.trainable:,} of {job.memory.parameters:,} parameters) for {job.steps:,} steps of "
        f"{config.batch_size} on {ranks.count} × {ranks.device.type}, DeepSpeed ZeRO-{config.zero}, {config.dtype}.",
    )
    if resumed:
        say(ranks, f"Resuming from step {resumed.step:,}.")
    if ranks.first:
        show_first_sample(job, resumed.step if resumed else 0)
    try:
        trainer.train()
    finally:
        trainer.accelerator.free_memory()  # or DeepSpeed's hooks would keep the model for the life of the process
    step = trainer.state.global_step
    if step < job.steps:
        say(ranks, f"Saved step {step:,} and stopped, as asked. The same command resumes.")
    else:
        say(ranks, f"Finished: {job.out / f'checkpoint-{step}'}.{trainer.monitor.summary()}")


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


def say(ranks: Ranks, message: str) -> None:
    if ranks.first:
        log.print(message)
