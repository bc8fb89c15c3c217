"""transformers' Trainer, with one item of data a step: this rank's packs."""

import math
import time
from collections.abc import Iterator
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from vlm_merger.checkpoints.runs import Checkpoint
from vlm_merger.data.store import Store
from vlm_merger.training import snapshots
from vlm_merger.training.engine_settings import deepspeed_settings
from vlm_merger.training.job import Job
from vlm_merger.training.loader import Share, Steps
from vlm_merger.training.memory import GIB, find_gpu
from vlm_merger.training.monitor import Monitor
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.packs import Pack
from vlm_merger.training.parts import build_optimizer, lr_factor
from vlm_merger.training.ranks import Ranks, start_worker
from vlm_merger.training.run_folder import prune
from vlm_merger.training.scale import Scale


def arguments(job: Job, ranks: Ranks) -> TrainingArguments:
    """Saving, evaluating and logging are `StageTrainer`'s own, so the Trainer's schedules for them are off."""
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


class StageTrainer(Trainer):
    def __init__(
        self,
        model: PackedModel,
        job: Job,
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

    def create_optimizer(self, model: Any = None) -> Any:
        self.optimizer: Any = self.optimizer or build_optimizer(self.model.vlm, self.job.config)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        job = self.job
        self.lr_scheduler = LambdaLR(self.optimizer, lambda n: lr_factor(self.first_step + n, job.steps, job.config))
        return self.lr_scheduler

    def loader(self, store: Store, rows_of: Any, scale_of: Any, numbers: range) -> DataLoader[Share]:
        job, ranks = self.job, self.ranks
        steps = Steps(store, rows_of, scale_of, numbers, ranks.rank, ranks.count)
        workers = ranks.default_workers if job.config.workers is None else job.config.workers
        return DataLoader(
            steps,
            batch_size=None,
            num_workers=workers,
            worker_init_fn=start_worker,
            multiprocessing_context="fork" if workers else None,
            pin_memory=ranks.device.type == "cuda",
        )

    def get_train_dataloader(self) -> DataLoader[Share]:
        return self.loader(
            self.job.store, self.job.plan.rows_of, self.job.scale_of, range(self.first_step, self.job.steps)
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Share], num_batches: int, device: Any
    ) -> tuple[list[Share], None]:
        self.step_began = time.perf_counter()
        share = next(epoch_iterator)
        self.waited = time.perf_counter() - self.step_began
        return [share], None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def training_step(self, engine: Any, share: Share, num_items_in_batch: Any = None) -> Tensor:
        step, config = self.state.global_step + 1, self.job.config
        scale = self.job.scale_of(step - 1)
        counts = [(len(p.targets), len(p.input_ids), scale.shapes.visual_tokens(p.grids)) for p in share.packs]
        supervised, tokens, visual, skips = map(
            int, self.ranks.total(*map(sum, zip(*counts, strict=True)), len(share.skipped))
        )
        skipped = [row for rows in self.ranks.gather(share.skipped) for row in rows] if skips else []
        if skipped and (fault := self.monitor.skip_fault(skipped)):
            self.give_up(fault)

        metrics: dict[str, Any] = {"step": step, "loss": None, "grad_norm": None}
        loss = torch.zeros((), device=self.ranks.device)
        if supervised:
            torch.manual_seed(hash((config.seed, step, self.ranks.rank)))  # a resumed run needs no saved generator
            self.model.recomputed_layers = scale.memory.layers_to_recompute(share.largest_pack, self.capacity)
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
            "size": scale.encoder.size,
            "tokens": tokens,
            "visual_tokens": visual,
            "supervised_tokens": supervised,
            "recomputed_layers": self.model.recomputed_layers,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "tflops": flops / 1e12,
            "mfu": flops / self.gpu.flops if self.gpu else None,
            "data_wait": min(1.0, sums[1] / seconds),
            "peak_memory_gib": self.ranks.peak_memory / GIB,
            **{name: found for name, found in events.items() if found},
        }
        self.finish_step(metrics, stopping=bool(sums[2]))
        return loss

    def update(self, engine: Any, packs: list[Pack], scale: float) -> Tensor:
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

    def on_device(self, item: Pack) -> Pack:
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

    def validation_losses(self) -> dict[str, float | None]:
        """By source, and for an elastic model by size too."""
        elastic = len(self.job.scales) > 1
        return {
            source + f" {scale.encoder.size}×{scale.encoder.size}" * elastic: self.validation_loss(rows, scale)
            for source, rows in self.job.held_out.by_source().items()
            for scale in self.job.scales
        }

    @torch.no_grad()
    def validation_loss(self, rows: list[int], scale: Scale) -> float | None:
        engine, size = self.model_wrapped, self.job.config.batch_size
        engine.eval()
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        shares = self.loader(self.job.held_out, batches.__getitem__, lambda _: scale, range(len(batches)))
        results = [(engine(self.on_device(item)), len(item.targets)) for share in shares for item in share.packs]
        loss, tokens = self.ranks.total(*map(sum, zip(*results, strict=True)))
        return loss / tokens if tokens and math.isfinite(loss) else None

    def save(self, step: int) -> None:
        folder = self.job.out / f"checkpoint-{step}"
        snapshots.save(self.model_wrapped, self.saved, folder, self.job.checkpoint_info(step, folder), self.ranks)
        self.saved_step = step
        with self.ranks.together():
            if self.ranks.first:
                prune(self.job.out, self.job.config.keep)

    def give_up(self, fault: str) -> None:
        if self.state.global_step > self.saved_step:
            self.save(self.state.global_step)
        raise ValueError(fault + (f" Step {self.saved_step} is saved." if self.saved_step else ""))

    def restore(self) -> None:
        self.state.global_step = self.first_step
        if self.resumed and self.resumed.info["updates"]:
            groups = self.optimizer.param_groups
            rates = [group["lr"] for group in groups]
            for group in groups:
                group["lr"] = 0.0
            self.update(self.model_wrapped, [self.job.scales[0].pack([])], scale=0.0)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            snapshots.load_optimizer(self.model_wrapped, self.saved, self.resumed, self.ranks)


class Hooks(TrainerCallback):
    def __init__(self, trainer: StageTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.restore()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.report_latest()
