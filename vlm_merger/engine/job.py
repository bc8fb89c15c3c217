"""What the trainer needs to know of a run, whatever its model."""

import shutil
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlm_merger.checkpoints.record import Record, Stage
from vlm_merger.checkpoints.runs import complete_checkpoints
from vlm_merger.engine.config import RunConfig
from vlm_merger.engine.ranks import GIB
from vlm_merger.engine.run_folder import held_out_curve, loss_curve
from vlm_merger.model.errors import UserError

CHECKPOINT_BYTES = 12  # a parameter in float32, with Adam's two moments


def checkpoint_disk(config: RunConfig, steps: int, trained_parameters: int) -> float:
    """A new checkpoint is whole before an old one goes. The last one has no optimizer state."""
    with_optimizer = (steps - 1) // config.save_every
    return CHECKPOINT_BYTES * trained_parameters * min(config.keep + 1, with_optimizer + 1 / 3)


class BaseJob(ABC):
    config: RunConfig
    out: Path
    steps: int

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""

    @abstractmethod
    def record(self, step: int, folder: Path) -> Record:
        """What a reader needs to make a whole model of the checkpoint in `folder`."""

    def keep_inputs(self) -> None:  # noqa: B027 (optional)
        """Puts into `out` what resuming needs and others might change. Only the first rank calls this."""

    def release_inputs(self) -> None:  # noqa: B027
        """Once the run has finished."""

    def checkpoint_info(self, step: int, folder: Path) -> dict[str, Any]:
        return self.record(step, folder).model_dump(exclude_unset=True)

    def history_entry(self, step: int) -> Stage:
        config, losses = self.config, loss_curve(self.out)
        entry = Stage(
            step=step,
            steps=self.steps,
            batch_size=config.batch_size,
            lr=config.lr,
            settings=self.identity,
            losses=losses,
        )
        if curve := held_out_curve(self.out):
            entry["held_out_losses"] = curve
        return entry

    def disk_needed(self, trained_parameters: int) -> float:
        return checkpoint_disk(self.config, self.steps, trained_parameters)

    def require_disk(self, needed: float) -> None:
        """`needed` counts the checkpoints that are there already."""
        needed -= sum(size for found in complete_checkpoints(self.out) for size in found.record.files.values())
        if needed > (free := shutil.disk_usage(self.out).free):
            raise UserError(
                f"The checkpoints need {needed / GIB:.2f} GiB more in {self.out}, and {free / GIB:.2f} GiB is free. "
                "Free some space, lower keep, or choose another out."
            )


def require_extra(extra: str) -> None:
    if not find_spec(extra):
        raise UserError(f"{extra} is not installed. In the checkout, run: pip install '.[{extra}]'")
