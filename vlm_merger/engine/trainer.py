"""The training loop. Its one item of data a step is this rank's packs."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from vlm_merger.checkpoints.runs import Checkpoint, checkpoint_folder, prune
from vlm_merger.engine import snapshots
from vlm_merger.engine.job import BaseJob
from vlm_merger.engine.monitor import Monitor, Tracker, open_trackers, scalars_of
from vlm_merger.engine.optimizer import lr_factor
from vlm_merger.engine.ranks import GIB, Ranks, find_gpu, start_worker
from vlm_merger.engine.single_device import SingleDevice
from vlm_merger.engine.snapshots import Engine
from vlm_merger.model.errors import UserError


class Packed(Protocol):
    """The input of one forward pass."""

    @property
    def targets(self) -> Tensor:
        """One for each supervised token."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self: ...


@dataclass
class RankBatch:
    """One rank's share of a step. Only `skipped` and `packs` differ between ranks."""

    packs: list[Packed] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # rows that could not be used, with the reason
    rows: list[str] = field(default_factory=list)
    too_long: list[str] = field(default_factory=list)
    shortened: Counter[str] = field(default_factory=Counter)
    largest_pack: int = 0  # in tokens, over all ranks

    def pin_memory(self) -> "RankBatch":
        return replace(self, packs=[item.map(Tensor.pin_memory) for item in self.packs])


class StepTrainer(ABC):
    """`model(pack, scale)` gives `scale` × the pack's summed loss."""

    def __init__(
        self,
        model: nn.Module,
        job: BaseJob,
        ranks: Ranks,
        saved: snapshots.Parameters,
        resumed: Checkpoint | None,
        stop: Event,
    ) -> None:
        self.model: Any = model
        self.job, self.ranks, self.saved, self.resumed, self.stop = job, ranks, saved, resumed, stop
        self.step = self.first_step = self.saved_step = resumed.step if resumed else 0
        self.monitor = Monitor(job, writes=ranks.first)
        self.trackers: list[Tracker] = []
        self.stopping = False
        self.gpu = find_gpu(torch.cuda.get_device_name(ranks.device)) if ranks.device.type == "cuda" else None
        self.capacity = min(ranks.gather(ranks.capacity))

    @abstractmethod
    def new_optimizer(self) -> torch.optim.AdamW: ...

    @abstractmethod
    def counts(self, step: int, pack: Any) -> dict[str, int]:
        """`tokens`, `supervised_tokens`, and whatever else metrics.jsonl sums over the step. Steps count from 0."""

    @abstractmethod
    def arrange(self, step: int, share: RankBatch) -> dict[str, Any]:
        """Readies the model for the step, and returns what metrics.jsonl should say of that."""

    @abstractmethod
    def flops(self, step: int, share: RankBatch) -> float:
        """What this rank has just computed of the step."""

    @abstractmethod
    def idle_pack(self) -> Packed:
        """A pack with nothing supervised."""

    @abstractmethod
    def validation_losses(self) -> dict[str, float | None]: ...

    @abstractmethod
    def get_train_dataloader(self) -> DataLoader[RankBatch]:
        """From `first_step` on."""

    def train(self) -> None:
        """Until the last step, or until `stop` is set on any rank."""
        with ExitStack() as held:
            self.engine = self.new_engine()
            held.push(self.release_engine)
            self.restore()
            self.trackers = open_trackers(self.job, held) if self.ranks.first else []
            shares = iter(self.get_train_dataloader())
            while self.step < self.job.steps and not self.stopping:
                (share,), _ = self.get_batch_samples(shares, 1, self.ranks.device)
                self.training_step(self.engine, share)
                self.report_latest()

    def release_engine(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Or DeepSpeed's hooks would keep the model for the life of the process.

        DeepSpeed first waits for the GPU, which after a crash may itself be waiting for the other ranks.
        """
        if error is None or isinstance(error, UserError) or self.ranks.count == 1:
            self.engine.destroy()

    def new_engine(self) -> Engine:
        config = self.job.config
        for parameter in self.model.parameters():  # buffers, such as RoPE's, keep their digits
            parameter.data = parameter.data.to(getattr(torch, config.dtype))
        if not config.needs_deepspeed(self.ranks.count):
            return SingleDevice(self.model.to(self.ranks.device), self.create_optimizer(), config.max_grad_norm)
        from vlm_merger.engine import zero

        return zero.start(self.model, self.create_optimizer(), config, self.ranks.device)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.AdamW:
        self.optimizer = self.new_optimizer()
        for group in self.optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        return self.optimizer

    def set_rates(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor

    def loading(self, steps: Dataset[RankBatch]) -> DataLoader[RankBatch]:
        job, ranks = self.job, self.ranks
        workers = ranks.default_workers if job.config.workers is None else job.config.workers
        return DataLoader(
            steps,
            batch_size=None,
            num_workers=workers,
            worker_init_fn=start_worker,
            multiprocessing_context="fork" if workers else None,
            pin_memory=ranks.device.type == "cuda",
        )

    def in_steps(self, rows: Sequence[int]) -> tuple[Callable[[int], list[int]], range]:
        """Held-out rows as steps: the rows of each, and their numbers."""
        size = self.job.config.batch_size
        batches = [list(rows[start : start + size]) for start in range(0, len(rows), size)]
        return batches.__getitem__, range(len(batches))

    def get_batch_samples(
        self, epoch_iterator: Iterator[RankBatch], num_batches: int, device: torch.device
    ) -> tuple[list[RankBatch], None]:
        self.step_began = time.perf_counter()
        share = next(epoch_iterator)
        self.waited = time.perf_counter() - self.step_began
        return [share], None

    def training_step(self, engine: Engine, share: RankBatch, num_items_in_batch: Any = None) -> Tensor:
        step, config = self.step + 1, self.job.config
        ours = [self.counts(step - 1, pack) for pack in share.packs]
        *totals, skips = self.ranks.total(*(sum(pack[key] for pack in ours) for key in ours[0]), len(share.skipped))
        counts = dict(zip(ours[0], map(int, totals), strict=True))
        supervised, arranged = counts["supervised_tokens"], self.arrange(step - 1, share)
        skipped = [row for rows in self.ranks.gather(share.skipped) for row in rows] if skips else []
        if skipped and (fault := self.monitor.skip_fault(skipped)):
            self.give_up(fault)

        metrics: dict[str, Any] = {"step": step, "loss": None, "grad_norm": None}
        loss, flops = torch.zeros((), device=self.ranks.device), 0.0
        if supervised:
            torch.manual_seed(hash((config.seed, step, self.ranks.rank)))  # a resumed run needs no saved generator
            self.set_rates(lr_factor(step - 1, self.job.steps, config))
            # DeepSpeed averages the ranks' gradients, where the step's tokens need their sum.
            loss = self.update(engine, share.packs, self.ranks.count / supervised)
            flops = self.flops(step - 1, share)
        sums = self.ranks.total(loss / self.ranks.count, self.waited / self.ranks.count, self.stop.is_set(), flops)
        if supervised and engine.was_step_applied():
            metrics |= {"loss": sums[0], "grad_norm": float(engine.get_global_grad_norm())}
        elif supervised:
            if fault := self.monitor.finite_fault(step, "gradient" if math.isfinite(sums[0]) else "loss", share.rows):
                self.give_up(fault)
            metrics["not_finite"] = share.rows

        seconds = time.perf_counter() - self.step_began
        flops = sums[3] / seconds / self.ranks.count
        events = {"skipped": skipped, "too_long": share.too_long, "shortened": dict(share.shortened)}
        metrics |= {
            "lr": config.lr * lr_factor(step - 1, self.job.steps, config),
            "samples": len(share.rows) - len(skipped) - len(share.too_long),
            **counts,
            **arranged,
            "seconds": seconds,
            "tokens_per_second": counts["tokens"] / seconds,
            "tflops": flops / 1e12,
            "mfu": flops / self.gpu.flops if self.gpu else None,
            "data_wait": min(1.0, sums[1] / seconds),
            "peak_memory_gib": self.ranks.peak_memory / GIB,
            **{name: found for name, found in events.items() if found},
        }
        self.finish_step(metrics, stopping=bool(sums[2]))
        return loss

    def update(self, engine: Engine, packs: list[Packed], scale: float) -> Tensor:
        engine.train()
        total = torch.zeros((), device=self.ranks.device)
        for number, item in enumerate(packs, start=1):
            engine.set_gradient_accumulation_boundary(number == len(packs))
            loss = engine(self.on_device(item), scale)
            # An engine leaves out a step whose gradient is not finite. This makes it so wherever the loss is not.
            engine.backward(loss * torch.where(loss.isfinite(), 1.0, torch.nan))
            total += loss.detach()
        engine.step()
        return total

    def on_device(self, item: Packed) -> Packed:
        return item.map(lambda tensor: tensor.to(self.ranks.device, non_blocking=True))

    def finish_step(self, metrics: dict[str, Any], stopping: bool) -> None:
        step, config = metrics["step"], self.job.config
        if config.validate_every and (step % config.validate_every == 0 or step == self.job.steps):
            metrics["validation"] = self.validation_losses()
        self.monitor.record(metrics)
        self.latest = metrics
        if stopping or step % config.save_every == 0 or step == self.job.steps:
            self.save(step)
        self.step, self.stopping = step, stopping

    def report_latest(self) -> None:
        for track in self.trackers:
            track(self.step, scalars_of(self.latest))

    @torch.no_grad()
    def mean_loss(self, shares: DataLoader[RankBatch]) -> float | None:
        engine = self.engine
        engine.eval()
        results = [(engine(self.on_device(item)), len(item.targets)) for share in shares for item in share.packs]
        loss, tokens = self.ranks.total(*map(sum, zip(*results, strict=True)))
        return loss / tokens if tokens and math.isfinite(loss) else None

    def save(self, step: int) -> None:
        folder = checkpoint_folder(self.job.out, step)
        snapshots.save(self.engine, self.saved, folder, self.job.record(step, folder), self.ranks)
        self.saved_step = step
        with self.ranks.together():
            if self.ranks.first:
                prune(self.job.out, self.job.config.keep)

    def give_up(self, fault: str) -> None:
        if self.step > self.saved_step:
            self.save(self.step)
        raise UserError(fault + (f" Step {self.saved_step} is saved." if self.saved_step else ""))

    def restore(self) -> None:
        if self.resumed and self.resumed.record.updates:
            self.set_rates(0.0)
            self.update(self.engine, [self.idle_pack()], scale=0.0)
            snapshots.load_optimizer(self.engine, self.saved, self.resumed, self.ranks)
