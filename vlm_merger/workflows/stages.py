"""Trains one stage for a study, and searches for its learning rate."""

import gc
import json
import subprocess
from pathlib import Path
from statistics import mean
from tempfile import NamedTemporaryFile

import torch

from vlm_merger.checkpoints.runs import complete_checkpoints
from vlm_merger.engine.launcher import on_this_node
from vlm_merger.engine.run_folder import read_metrics
from vlm_merger.model.errors import UserError
from vlm_merger.reports.summary import Trial
from vlm_merger.support.processes import EVERY_STOP, die_with_parent, handling
from vlm_merger.training.config import StageConfig
from vlm_merger.training.train import train


class Stopped(Exception):
    """A signal ended the stage, after it had saved."""


def run_stage(config: StageConfig, ranks: int) -> None:
    """On a GPU it has processes of its own, which are sure to give all of their memory back."""
    if ranks == 1 and not torch.cuda.is_available():
        train(config)
        gc.collect()
    elif not finished(Path(config.out)):
        launch(config, ranks)
    if not finished(Path(config.out)):
        raise Stopped


def finished(run: Path) -> bool:
    return any(checkpoint.finished for checkpoint in complete_checkpoints(run))


def launch(config: StageConfig, ranks: int) -> None:
    with NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        json.dump(config.model_dump(mode="json"), file, ensure_ascii=False)  # JSON is YAML
        file.flush()
        command = [*on_this_node(ranks), "-m", "vlm_merger", "train", file.name]
        process = subprocess.Popen(command, preexec_fn=die_with_parent)
        with handling(EVERY_STOP, lambda number, _: process.send_signal(number)):
            status = process.wait()
    if status and abs(status) % 128 not in EVERY_STOP:
        raise UserError(f"{config.out} failed; its message stands above.")


def at_rate(config: StageConfig, lr: float) -> StageConfig:
    """The final rate keeps its ratio to `lr`. A part with a rate of its own keeps that."""
    return config.model_copy(update={"lr": lr, "min_lr": min(lr, config.min_lr * lr / config.lr)})


def final_loss(run: Path) -> float | None:
    """Over the last tenth of the steps. None for a run that diverged."""
    lines = read_metrics(run)
    losses = [line["loss"] for line in lines if line["loss"] is not None]
    diverged = not losses or any("not_finite" in line for line in lines)
    return None if diverged else mean(losses[-max(1, len(losses) // 10) :])


def choose_rate(losses: dict[float, float | None]) -> list[Trial]:
    if not (finite := {lr: loss for lr, loss in losses.items() if loss is not None}):
        raise UserError("Every rate of the search diverged. Search lower ones.")
    best = min(finite, key=finite.__getitem__)
    return [{"lr": lr, "loss": loss, "chosen": lr == best} for lr, loss in losses.items()]
