"""transformers' Trainer, with one item of data a step: this rank's packs."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from threading import Event
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from vlm_merger.checkpoints.runs import Checkpoint, checkpoint_folder, prune
from vlm_merger.engine import snapshots
from vlm_merger.engine.deepspeed_settings import deepspeed_settings
from vlm_merger.engine.devices import GIB, find_gpu
from vlm_merger.engine.job import BaseJob
from vlm_merger.engine.monitor import Monitor
from vlm_merger.engine.optimizer import lr_factor
from vlm_merger.engine.ranks import Ranks, start_worker
from vlm_merger.engine.share import Packed, Share
from vlm_merger.errors import UserError


def arguments(job: BaseJob, ranks: Ranks) -> TrainingArguments:
    """Saving, evaluating and logging are `StepTrainer`'s own, so the Trainer's schedules for them are off."""
    config = job.config
    return TrainingArguments(
        output_dir=config.out,
        run_name=job.out.resolve().name,
        deepspeed=deepspeed_settings(config),
        use_cpu=ranks.device.type == "cpu",
        bf16=config.dtype == "bfloat16",
        max_steps=job.steps,
        per_device_train_batch_size=1,
        learning_rate=config.lr,
        max_grad_norm=config.max_grad_norm,
        seed=config.seed,
        report_to=config.report_to or "none",
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        log_level="error",
        log_level_replica="error",
    )


class StepTrainer(Trainer, ABC):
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
        super().__init__(model=model, args=arguments(job, ranks), callbacks=[Hooks(self)])
        self.remove_callback(PrinterCallback)
        self.job, self.ranks, self.saved, self.resumed, self.stop = job, ranks, saved, resumed, stop
        self.first_step = self.saved_step = resumed.step if resumed else 0
        self.monitor = Monitor(job, writes=ranks.first)
        self.gpu = find_gpu(torch.cuda.get_device_name(ranks.device)) if ranks.device.type == "cuda" else None
        self.capacity = min(ranks.gather(ranks.capacity))

    @abstractmethod
    def new_optimizer(self) -> torch.optim.AdamW: ...

    @abstractmethod
    def counts(self, step: int, pack: Any) -> dict[str, int]:
        """`tokens`, `supervised_tokens`, and whatever else metrics.jsonl sums over the step. Steps count from 0."""

    @abstractmethod
    def arrange(self, step: int, share: Share) -> dict[str, Any]:
        """Readies the model for the step, and returns what metrics.jsonl should say of that."""

    @abstractmethod
    def idle_pack(self) -> Packed:
        """A pack with nothing supervised."""

    @abstractmethod
    def validation_losses(self) -> dict[str, float | None]: ...

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        self.optimizer: torch.optim.Optimizer = self.optimizer or self.new_optimizer()
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LambdaLR:
        job = self.job
        self.lr_scheduler = LambdaLR(self.optimizer, lambda n: lr_factor(self.first_step + n, job.steps, job.config))
        return self.lr_scheduler

    def loading(self, steps: Dataset[Share]) -> DataLoader[Share]:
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
        self, epoch_iterator: Iterator[Share], num_batches: int, device: torch.device
    ) -> tuple[list[Share], None]:
        self.step_began = time.perf_counter()
        share = next(epoch_iterator)
        self.waited = time.perf_counter() - self.step_began
        return [share], None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def training_step(self, engine: DeepSpeedEngine, share: Share, num_items_in_batch: Any = None) -> Tensor:
        step, config = self.state.global_step + 1, self.job.config
        ours = [self.counts(step - 1, pack) for pack in share.packs]
        *totals, skips = self.ranks.total(*(sum(pack[key] for pack in ours) for key in ours[0]), len(share.skipped))
        counts = dict(zip(ours[0], map(int, totals), strict=True))
        supervised, arranged = counts["supervised_tokens"], self.arrange(step - 1, share)
        skipped = [row for rows in self.ranks.gather(share.skipped) for row in rows] if skips else []
        if skipped and (fault := self.monitor.skip_fault(skipped)):
            self.give_up(fault)

        metrics: dict[str, Any] = {"step": step, "loss": None, "grad_norm": None}
        loss = torch.zeros((), device=self.ranks.device)
        if supervised:
            torch.manual_seed(hash((config.seed, step, self.ranks.rank)))  # a resumed run needs no saved generator
            for group in self.optimizer.param_groups:  # the scheduler lags after a step that was left out
                group["lr"] = group["initial_lr"] * lr_factor(step - 1, self.job.steps, config)
            # DeepSpeed averages the ranks' gradients, where the step's tokens need their sum.
            loss = self.update(engine, share.packs, self.ranks.count / supervised)
        sums = self.ranks.total(loss / self.ranks.count, self.waited / self.ranks.count, self.stop.is_set())
        if supervised and engine.was_step_applied():
            metrics |= {"loss": sums[0], "grad_norm": float(engine.get_global_grad_norm())}
        elif supervised:
            if fault := self.monitor.finite_fault(step, "gradient" if math.isfinite(sums[0]) else "loss", share.rows):
                self.give_up(fault)
            metrics["not_finite"] = share.rows

        seconds = time.perf_counter() - self.step_began
        flops = share.flops / seconds / self.ranks.count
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

    def update(self, engine: DeepSpeedEngine, packs: list[Packed], scale: float) -> Tensor:
        engine.train()
        total = torch.zeros((), device=self.ranks.device)
        for number, item in enumerate(packs, start=1):
            engine.set_gradient_accumulation_boundary(number == len(packs))
            loss = engine(self.on_device(item), scale)
            # DeepSpeed leaves out a step whose gradient is not finite. This makes it so wherever the loss is not.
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
        self.control.should_training_stop = stopping

    def report_latest(self) -> None:
        """To TensorBoard and W&B."""
        logs = {key: value for key, value in self.latest.items() if isinstance(value, int | float) and key != "step"}
        logs |= {
            f"eval_loss/{name}": loss for name, loss in self.latest.get("validation", {}).items() if loss is not None
        }
        self.callback_handler.on_log(self.args, self.state, self.control, logs)

    @torch.no_grad()
    def mean_loss(self, shares: DataLoader[Share]) -> float | None:
        engine = self.model_wrapped
        engine.eval()
        results = [(engine(self.on_device(item)), len(item.targets)) for share in shares for item in share.packs]
        loss, tokens = self.ranks.total(*map(sum, zip(*results, strict=True)))
        return loss / tokens if tokens and math.isfinite(loss) else None

    def save(self, step: int) -> None:
        folder = checkpoint_folder(self.job.out, step)
        snapshots.save(self.model_wrapped, self.saved, folder, self.job.record(step, folder), self.ranks)
        self.saved_step = step
        with self.ranks.together():
            if self.ranks.first:
                prune(self.job.out, self.job.config.keep)

    def give_up(self, fault: str) -> None:
        if self.state.global_step > self.saved_step:
            self.save(self.state.global_step)
        raise UserError(fault + (f" Step {self.saved_step} is saved." if self.saved_step else ""))

    def restore(self) -> None:
        self.state.global_step = self.first_step
        if self.resumed and self.resumed.record.updates:
            groups = self.optimizer.param_groups
            rates = [group["lr"] for group in groups]
            for group in groups:
                group["lr"] = 0.0
            self.update(self.model_wrapped, [self.idle_pack()], scale=0.0)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            snapshots.load_optimizer(self.model_wrapped, self.saved, self.resumed, self.ranks)


class Hooks(TrainerCallback):
    def __init__(self, trainer: StepTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.restore()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.report_latest()
