"""A run from start to end, on every rank: its lock, its checks, resuming and stopping."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, TypeVar

import torch

from vlm_merger.checkpoints.runs import Checkpoint, checkpoint_folder, complete_checkpoints, set_damaged_aside
from vlm_merger.engine import run_folder
from vlm_merger.engine.config import RunConfig, deepspeed_settings
from vlm_merger.engine.job import BaseJob
from vlm_merger.engine.ranks import Ranks, fast_dtype
from vlm_merger.model.errors import UserError
from vlm_merger.support.ownership import RUN, claimed
from vlm_merger.support.processes import STOP_SIGNALS, gentle_interrupt, handling
from vlm_merger.support.terminal import log

if TYPE_CHECKING:
    from vlm_merger.engine.trainer import StepTrainer

J = TypeVar("J", bound=BaseJob)


def conduct(
    config: RunConfig,
    *,
    prepare: Callable[[], object],
    plan: Callable[[Ranks], J],
    require_room: Callable[[J, int], None],
    run: Callable[[J, Ranks, Checkpoint | None, Event], None],
    memory_advice: str,
) -> None:
    """Only the first rank calls `prepare`. `require_room` is given a rank's memory."""
    ranks, out, stop = Ranks.from_environment(), Path(config.out), Event()
    deepspeed_settings(config)
    with handling(STOP_SIGNALS, lambda *_: stop.set()), ExitStack() as held:
        ranks.connect()
        with ranks.together():
            if ranks.first:
                held.enter_context(claimed(out, RUN))
                prepare()
        with ranks.together():
            job = plan(ranks)
            if ranks.first:
                run_folder.claim(out, job.identity, config)
                set_damaged_aside(out)
        resumed = agreed_checkpoint(out, ranks)
        if resumed and resumed.finished:
            say(ranks, f"{out} has already finished its {job.steps:,} steps.")
            return
        with ranks.together():
            require_room(job, ranks.capacity)
            if ranks.first:
                run_folder.rewind_metrics(out, resumed.step if resumed else 0)
                job.keep_inputs()
        if config.dtype == "bfloat16" and fast_dtype() != "bfloat16":
            say(ranks, "Warning: this device has no bf16 instructions. dtype=float32 may be many times faster.")
        try:
            with gentle_interrupt(stop, "Saving after this step. Ctrl-C again leaves at once." * ranks.first):
                run(job, ranks, resumed, stop)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise UserError(f"Rank {ranks.rank} ran out of memory. {memory_advice}") from error
            raise


def agreed_checkpoint(out: Path, ranks: Ranks) -> Checkpoint | None:
    newest = next(complete_checkpoints(out), None)
    if len(set(ranks.gather(((out / "run.json").exists(), newest and newest.step)))) > 1:
        raise UserError(f"The ranks see different things in {out}. It must be on a file system that all nodes share.")
    return newest


def announce(trainer: "StepTrainer", what: str) -> None:
    config, ranks = trainer.job.config, trainer.ranks
    engine = f"DeepSpeed ZeRO-{config.zero}, " * config.needs_deepspeed(ranks.count)
    steps = f"{trainer.job.steps:,} steps of {config.batch_size}"
    say(ranks, f"{what} for {steps} on {ranks.count} × {ranks.device.type}, {engine}{config.dtype}.")
    if trainer.resumed:
        say(ranks, f"Resuming from step {trainer.resumed.step:,}.")


def see_through(trainer: "StepTrainer") -> None:
    job, ranks = trainer.job, trainer.ranks
    trainer.train()
    step = trainer.step
    if step < job.steps:
        say(ranks, f"Saved step {step:,} and stopped, as asked. The same command resumes.")
    else:
        if ranks.first:
            job.release_inputs()
        say(ranks, f"Finished: {checkpoint_folder(job.out, step)}.{trainer.monitor.summary()}")


def say(ranks: Ranks, message: str) -> None:
    if ranks.first:
        log.print(message)
