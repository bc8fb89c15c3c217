"""A run's progress: on the terminal, in metrics.jsonl and at its trackers; and the limits on what may go wrong."""

import os
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from statistics import mean
from typing import Any

from vlm_merger.engine.job import BaseJob
from vlm_merger.engine.run_folder import append_metrics, read_metrics, tracking_id
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

SECONDS_BETWEEN_LINES = 5
Tracker = Callable[[int, dict[str, float]], None]  # takes a step and its scalars


class Monitor:
    """Every rank keeps the counts, so that all stop together. Only the first one writes."""

    def __init__(self, job: BaseJob, writes: bool) -> None:
        self.job = job
        self.writes = writes
        self.trackers: list[Tracker] = []
        self.skipped: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.recent: deque[float] = deque(maxlen=100)
        self.printed = 0.0
        for metrics in read_metrics(job.out):
            self.count(metrics)

    def open_trackers(self, held: ExitStack) -> None:
        if self.writes:
            kinds = {"tensorboard": tensorboard, "wandb": weights_and_biases}
            self.trackers = [held.enter_context(kinds[name](self.job)) for name in self.job.config.report_to]

    def count(self, metrics: dict[str, Any]) -> None:
        self.skipped.update(metrics.get("skipped", []))
        self.counts.update({f"samples lost {what}": n for what, n in metrics.get("shortened", {}).items()})
        self.counts["samples were left out as too long"] += len(metrics.get("too_long", []))
        self.counts["steps were not finite"] += "not_finite" in metrics

    def skip_fault(self, skipped: list[str]) -> str | None:
        limit = self.job.max_skipped
        if len(self.skipped | set(skipped)) <= limit:
            return None
        return (
            f"More than max_skipped={limit} rows could not be used, the last being {skipped[-1]}. "
            "To go on, raise max_skipped. For a new run, `data prepare --decode` leaves out rows with bad media."
        )

    def finite_fault(self, step: int, what: str, rows: list[str]) -> str | None:
        if self.counts["steps were not finite"] < self.job.config.max_bad_steps:
            return None
        return (
            f"The {what} of step {step} is not finite; the weights are untouched. Its rows: {'; '.join(rows)}. "
            "To leave such steps out, raise max_bad_steps."
        )

    def record(self, metrics: dict[str, Any]) -> None:
        self.count(metrics)
        if not self.writes:
            return
        try:
            append_metrics(self.job.out, metrics)
        except OSError as error:
            raise UserError(f"Could not write to {self.job.out}: {error}. The checkpoints are intact.") from None
        step = metrics["step"]
        for fault in [*metrics.get("skipped", []), *metrics.get("too_long", [])]:
            log.print(f"step {step}: left out {fault}")
        if "not_finite" in metrics:
            log.print(f"step {step}: not finite, and left out. Its rows: {'; '.join(metrics['not_finite'])}")
        if "validation" in metrics:
            losses = ", ".join(f"{name} {number(loss)}" for name, loss in metrics["validation"].items())
            log.print(f"step {step}: validation loss {losses}")
        self.recent.append(metrics["seconds"])
        if step == self.job.steps or time.monotonic() - self.printed > SECONDS_BETWEEN_LINES:
            self.printed = time.monotonic()
            log.print(self.line(metrics))
        for track in self.trackers:
            track(step, scalars_of(metrics))

    def line(self, metrics: dict[str, Any]) -> str:
        left = timedelta(seconds=round(mean(self.recent) * (self.job.steps - metrics["step"])))
        speed = f"MFU {metrics['mfu']:.0%}" if metrics["mfu"] else f"{metrics['tflops']:.2f} TFLOP/s"
        return (
            f"step {metrics['step']:,}/{self.job.steps:,}  loss {number(metrics['loss'])}  "
            f"grad norm {number(metrics['grad_norm'])}  {metrics['tokens_per_second']:,.0f} tokens/s  {speed}  "
            f"data wait {metrics['data_wait']:.0%}  peak {metrics['peak_memory_gib']:.1f} GiB  {left} left"
        )

    def summary(self) -> str:
        counts = self.counts + Counter({"rows could not be used": len(self.skipped)})
        return "".join(f" {count:,} {what}." for what, count in counts.items())


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"


def scalars_of(metrics: dict[str, Any]) -> dict[str, float]:
    found = {f"train/{key}": value for key, value in metrics.items() if key != "step"}
    found |= {f"eval/loss/{name}": loss for name, loss in metrics.get("validation", {}).items()}
    return {key: value for key, value in found.items() if isinstance(value, int | float)}


@contextmanager
def tensorboard(job: BaseJob) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, scalars: dict[str, float]) -> None:
        for key, value in scalars.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    with SummaryWriter(job.out / "runs" / f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}") as writer:
        yield track


@contextmanager
def weights_and_biases(job: BaseJob) -> Iterator[Tracker]:
    import wandb

    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "huggingface"),  # where a resumed run's earlier steps are
        name=job.out.resolve().name,
        id=os.environ.get("WANDB_RUN_ID") or tracking_id(job.out),
        resume=os.environ.get("WANDB_RESUME", "allow"),  # type: ignore[arg-type]
        config=job.config.model_dump(mode="json"),
    ) as run:
        run.define_metric("train/global_step")
        run.define_metric("*", step_metric="train/global_step", step_sync=True)
        yield lambda step, scalars: run.log(scalars | {"train/global_step": step})
