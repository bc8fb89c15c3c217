"""A run on one of its ranks: `run_job` locks, checks and resumes it, and `Trainer` is its loop."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vlm_merger.checkpoints.runs import Checkpoint, checkpoint_folder, complete_checkpoints, prune
from vlm_merger.engine import run_folder, snapshots
from vlm_merger.engine.config import RunConfig
from vlm_merger.engine.job import BaseJob, Packed, RankBatch
from vlm_merger.engine.monitor import Monitor
from vlm_merger.engine.optimizer import Engine, SingleDevice
from vlm_merger.engine.ranks import GIB, Ranks, fast_dtype, find_gpu, start_worker
from vlm_merger.model.errors import UserError
from vlm_merger.support.ownership import RUN, claimed
from vlm_merger.support.processes import STOP_SIGNALS, gentle_interrupt, handling


class Trainer(ABC):
    """A subclass's constructor builds `model` on the CPU, and calls `load_saved`."""

    model: Any  # `model(pack, scale)` gives `scale` × the pack's summed loss

    def __init__(self, job: BaseJob, ranks: Ranks, resumed: Checkpoint | None, stop: Event) -> None:
        self.job = job
        self.ranks = ranks
        self.resumed = resumed
        self.stop = stop  # whether this rank was asked to
        self.stopping = False  # whether any rank was
        self.step = resumed.step if resumed else 0  # how many are done
        self.saved_step = self.step
        self.monitor = Monitor(job, writes=ranks.first)
        self.gpu = find_gpu(torch.cuda.get_device_name(ranks.device)) if ranks.device.type == "cuda" else None

    @abstractmethod
    def new_optimizer(self) -> torch.optim.AdamW: ...

    @abstractmethod
    def begin_step(self, batch: RankBatch) -> dict[str, Any]:
        """Readies the model for the step, and returns what metrics.jsonl should say of that."""

    @abstractmethod
    def flops(self, batch: RankBatch) -> float:
        """What this rank has just computed of the step."""

    @abstractmethod
    def validation_losses(self) -> dict[str, float | None]: ...

    @abstractmethod
    def summary(self) -> str:
        """What is trained, in a few words."""

    def load_saved(self, parameters: snapshots.Parameters) -> None:
        """Takes these as what a checkpoint holds, and fills them from the one that is resumed."""
        self.saved = parameters
        if self.resumed:
            snapshots.load_weights(parameters, self.resumed)

    def announce(self) -> None:
        config, ranks = self.job.config, self.ranks
        engine = f"DeepSpeed ZeRO-{config.zero}, " if config.needs_deepspeed(ranks.count) else ""
        steps = f"{self.job.steps:,} steps of {config.batch_size}"
        ranks.say(f"{self.summary()} for {steps} on {ranks.count} × {ranks.device.type}, {engine}{config.dtype}.")
        if self.step:
            ranks.say(f"Resuming from step {self.step:,}.")

    def run(self) -> None:
        """Until the last step, or until `stop` is set on any rank."""
        self.announce()
        with ExitStack() as held:
            self.start_engine()
            held.push(self.close_engine)
            self.restore()
            self.monitor.open_trackers(held)
            self.loop()

        if self.step < self.job.steps:
            self.ranks.say(f"Saved step {self.step:,} and stopped, as asked. The same command resumes.")
        elif self.ranks.first:
            self.job.release_inputs()
            self.ranks.say(f"Finished: {checkpoint_folder(self.job.out, self.step)}.{self.monitor.summary()}")

    def loop(self) -> None:
        job, config = self.job, self.job.config
        batches = iter(self.loader(range(self.step, job.steps), partial(job.batch, rank=self.ranks.rank)))
        while self.step < job.steps and not self.stopping:
            began = time.perf_counter()
            metrics = self.take_step(next(batches), began)
            self.step += 1
            last = self.step == job.steps
            if config.validate_every and (last or self.step % config.validate_every == 0):
                metrics["validation"] = self.validation_losses()
            self.monitor.record(metrics)
            if last or self.stopping or self.step % config.save_every == 0:
                self.save()

    def take_step(self, batch: RankBatch, began: float) -> dict[str, Any]:
        """Returns its line of metrics.jsonl. `began` is when the loop asked for `batch`."""
        ranks, config, number = self.ranks, self.job.config, self.step + 1
        waited = time.perf_counter() - began
        counts, skipped = self.count(batch)
        if skipped:
            self.give_up_on(self.monitor.skip_fault(skipped))
        readied = self.begin_step(batch)
        factor = config.lr_factor(self.step, self.job.steps)

        own_loss: Tensor | float = 0.0
        grad_norm = None
        own_flops = 0.0
        if counts["supervised_tokens"]:
            torch.manual_seed(hash((config.seed, number, ranks.rank)))  # a resumed run needs no saved generator
            # DeepSpeed averages the ranks' gradients, where the step's tokens need their sum.
            own_loss, grad_norm = self.update(batch.packs, ranks.count / counts["supervised_tokens"], factor)
            own_flops = self.flops(batch)
        loss, waited, flops, stops = ranks.mean(own_loss, waited, own_flops, self.stop.is_set())
        self.stopping = stops > 0
        not_finite = counts["supervised_tokens"] > 0 and grad_norm is None
        if not_finite:
            self.give_up_on(
                self.monitor.finite_fault(number, "gradient" if math.isfinite(loss) else "loss", batch.rows)
            )

        seconds = time.perf_counter() - began
        events = {
            "not_finite": batch.rows if not_finite else [],
            "skipped": skipped,
            "too_long": batch.too_long,
            "shortened": dict(batch.shortened),
        }
        return {
            "step": number,
            "loss": None if grad_norm is None else loss,
            "grad_norm": grad_norm,
            "lr": config.lr * factor,
            "samples": len(batch.rows) - len(skipped) - len(batch.too_long),
            **counts,
            **readied,
            "seconds": seconds,
            "tokens_per_second": counts["tokens"] / seconds,
            "tflops": flops / seconds / 1e12,
            "mfu": flops / seconds / self.gpu.flops if self.gpu else None,
            "data_wait": min(1.0, waited / seconds),
            "peak_memory_gib": ranks.peak_memory / GIB,
            **{name: found for name, found in events.items() if found},
        }

    def count(self, batch: RankBatch) -> tuple[dict[str, int], list[str]]:
        """The step's tokens, and the rows that it could not use, over all ranks."""
        by_pack = [pack.counts() for pack in batch.packs]
        own = {key: sum(counts[key] for counts in by_pack) for key in by_pack[0]}
        *totals, skips = self.ranks.total(*own.values(), len(batch.skipped))
        skipped = [row for rows in self.ranks.gather(batch.skipped) for row in rows] if skips else []
        return dict(zip(own, map(int, totals), strict=True)), skipped

    def update(self, packs: list[Packed], scale: float, lr_factor: float) -> tuple[Tensor, float | None]:
        """One step of the optimizer. Returns this rank's loss, and the gradient's norm if the step was taken."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * lr_factor
        self.model.train()
        total = torch.zeros((), device=self.ranks.device)
        for number, pack in enumerate(packs, start=1):
            loss = self.engine.forward(self.on_device(pack), scale, ends_step=number == len(packs))
            # An engine leaves out a step whose gradient is not finite. This makes it so wherever the loss is not.
            self.engine.backward(loss * torch.where(loss.isfinite(), 1.0, torch.nan))
            total += loss.detach()
        return total, self.engine.step()

    @torch.no_grad()
    def mean_loss(self, rows: Sequence[int], batch_of: Callable[[Sequence[int]], RankBatch]) -> float | None:
        """Over the supervised tokens of these held-out rows."""
        size = self.job.config.batch_size
        self.model.eval()
        own_loss = torch.zeros((), device=self.ranks.device)
        own_tokens = 0
        for batch in self.loader([rows[start : start + size] for start in range(0, len(rows), size)], batch_of):
            for pack in batch.packs:
                own_loss += self.engine.forward(self.on_device(pack), 1.0)
                own_tokens += pack.counts()["supervised_tokens"]
        loss, tokens = self.ranks.total(own_loss, own_tokens)
        return loss / tokens if tokens and math.isfinite(loss) else None

    def loader(self, keys: Any, batch_of: Callable[[Any], RankBatch]) -> Iterable[RankBatch]:
        """The batch of each of the sequence `keys`, made ahead by worker processes."""
        workers = self.ranks.loader_workers(self.job.config.workers)
        return DataLoader(
            keys,
            batch_size=None,
            collate_fn=batch_of,
            num_workers=workers,
            worker_init_fn=start_worker,
            multiprocessing_context="fork" if workers else None,
            pin_memory=self.ranks.device.type == "cuda",
        )

    def on_device(self, pack: Packed) -> Packed:
        return pack.map(lambda tensor: tensor.to(self.ranks.device, non_blocking=True))

    def start_engine(self) -> None:
        config = self.job.config
        for parameter in self.model.parameters():  # buffers, such as RoPE's, keep their digits
            parameter.data = parameter.data.to(getattr(torch, config.dtype))
        self.optimizer = self.new_optimizer()
        if config.needs_deepspeed(self.ranks.count):
            from vlm_merger.engine.zero import Sharded

            self.engine: Engine = Sharded(self.model, self.optimizer, config, self.ranks.device)
        else:
            self.engine = SingleDevice(self.model.to(self.ranks.device), self.optimizer, config.max_grad_norm)

    def close_engine(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Not after a crash: DeepSpeed first waits for the GPU, which may itself be waiting for the other ranks."""
        if error is None or isinstance(error, UserError) or self.ranks.count == 1:
            self.engine.close()

    def restore(self) -> None:
        if self.resumed and self.resumed.record.updates:
            self.update([self.job.idle_pack()], scale=0.0, lr_factor=0.0)  # so that Adam makes its states
            snapshots.load_optimizer(self.engine, self.saved, self.resumed, self.ranks)

    def save(self) -> None:
        folder = checkpoint_folder(self.job.out, self.step)
        snapshots.save(self.engine, self.saved, folder, self.job.record(self.step, folder), self.ranks)
        self.saved_step = self.step
        with self.ranks.together():
            if self.ranks.first:
                prune(self.job.out, self.job.config.keep)

    def give_up_on(self, fault: str | None) -> None:
        """Saves the steps that went well first."""
        if fault:
            if self.step > self.saved_step:
                self.save()
            raise UserError(f"{fault} Step {self.saved_step} is saved." if self.saved_step else fault)


def run_job(config: RunConfig, job_type: type[BaseJob], trainer_type: type[Trainer]) -> None:
    """Starts the run in `config.out`, or resumes it. Every rank calls this."""
    config = run_folder.settled(config)
    config.deepspeed_settings()  # refuses bad ones before any work
    ranks = Ranks.from_environment()
    out = Path(config.out)
    stop = Event()
    with handling(STOP_SIGNALS, lambda *_: stop.set()), ExitStack() as held:
        ranks.connect()
        with ranks.together():
            if ranks.first:
                held.enter_context(claimed(out, RUN))
                job_type.prepare(config, ranks.count)
        with ranks.together():
            job = job_type(config, ranks.count)
            job.check()
            if ranks.first:
                run_folder.claim(out, config, job.identity, job.identity_defaults)

        resumed = next(complete_checkpoints(out), None)
        if len(set(ranks.gather(((out / "run.json").exists(), resumed and resumed.step)))) > 1:
            raise UserError(
                f"The ranks see different things in {out}. It must be on a file system that all nodes share."
            )
        if resumed and resumed.finished:
            ranks.say(f"{out} has already finished its {job.steps:,} steps.")
            return
        with ranks.together():
            job.require_room(ranks)
            if ranks.first:
                run_folder.rewind_metrics(out, resumed.step if resumed else 0)
                job.keep_inputs()
        if config.dtype == "bfloat16" and fast_dtype() != "bfloat16":
            ranks.say("Warning: this device has no bf16 instructions. dtype=float32 may be many times faster.")

        try:
            with gentle_interrupt(stop, "Saving after this step. Ctrl-C again leaves at once." if ranks.first else ""):
                trainer_type(job, ranks, resumed, stop).run()
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise UserError(f"Rank {ranks.rank} ran out of memory. {job.memory_advice}") from error
            raise
