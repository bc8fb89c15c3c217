"""Released names that only transformers' Trainer called. The loop uses none of them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from vlm_merger.engine.deepspeed_settings import deepspeed_settings
from vlm_merger.engine.job import BaseJob
from vlm_merger.engine.optimizer import lr_factor
from vlm_merger.engine.ranks import Ranks


def arguments(job: BaseJob, ranks: Ranks) -> Any:
    """The run's settings as transformers' `TrainingArguments`."""
    from transformers import TrainingArguments

    config = job.config
    return TrainingArguments(
        output_dir=config.out,
        run_name=job.out.resolve().name,
        deepspeed=deepspeed_settings(config) | {"train_batch_size": "auto"},
        use_cpu=ranks.device.type == "cpu",
        bf16=config.dtype == "bfloat16",
        max_steps=job.steps,
        per_device_train_batch_size=1,
        learning_rate=config.lr,
        max_grad_norm=config.max_grad_norm,
        seed=config.seed,
        report_to=config.report_to or "none",
    )


class TrainerNames:
    @property
    def model_wrapped(self: Any) -> Any:
        return self.engine

    @property
    def state(self: Any) -> SimpleNamespace:
        return SimpleNamespace(global_step=self.step)

    def create_scheduler(
        self: Any, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> LambdaLR:
        return LambdaLR(self.optimizer, lambda n: lr_factor(self.first_step + n, self.job.steps, self.job.config))

    def floating_point_ops(self, inputs: Any) -> int:
        return 0


class Hooks:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.restore()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.report_latest()
