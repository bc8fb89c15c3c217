"""A step's metrics in TensorBoard and W&B, under the names that transformers' Trainer gives them."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vlm_merger.engine.job import BaseJob
from vlm_merger.engine.run_folder import tracking_id

Tracker = Callable[[int, dict[str, float]], None]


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


def open_trackers(job: BaseJob, held: ExitStack) -> list[Tracker]:
    kinds = {"tensorboard": tensorboard, "wandb": weights_and_biases}
    return [held.enter_context(kinds[name](job)) for name in job.config.report_to]
