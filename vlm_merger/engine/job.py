"""What the loop needs to know of a run, whatever its model: all that can be said without loading weights."""

import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from vlm_merger.checkpoints.record import Record, Stage
from vlm_merger.checkpoints.runs import complete_checkpoints
from vlm_merger.engine.config import RunConfig, Schedule
from vlm_merger.engine.ranks import GIB, Ranks
from vlm_merger.engine.run_folder import held_out_curve, loss_curve
from vlm_merger.model.errors import UserError


class Packed(Protocol):
    """The input of one forward pass."""

    def counts(self) -> dict[str, int]:
        """`tokens`, `supervised_tokens`, and whatever else metrics.jsonl sums over a step."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self: ...


@dataclass
class RankBatch:
    """One rank's part of a step. Only `packs` and `skipped` differ between ranks."""

    rows: list[str]  # their names
    packs: list[Any] = field(default_factory=list)  # each is `Packed`
    skipped: list[str] = field(default_factory=list)  # rows that could not be used, with the reason
    too_long: list[str] = field(default_factory=list)
    shortened: Counter[str] = field(default_factory=Counter)
    largest_pack: int = 0  # in tokens, over all ranks

    def pin_memory(self) -> Self:
        """PyTorch's loader calls this."""
        return replace(self, packs=[pack.map(Tensor.pin_memory) for pack in self.packs])


class BaseJob(ABC):
    """Steps count from 0 here. Only the first rank calls `prepare`, `keep_inputs` and `release_inputs`."""

    memory_advice: ClassVar[str]
    identity_defaults: ClassVar[dict[str, Any]] = {}  # of the keys that an identity may leave out
    max_skipped = 0  # rows that cannot be used
    steps: int

    def __init__(self, config: RunConfig, ranks: int) -> None:
        self.config = config
        self.ranks = ranks
        self.out = Path(config.out)

    @staticmethod
    @abstractmethod
    def prepare(config: Any, ranks: int) -> None:
        """Writes what the constructor reads."""

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""

    @property
    @abstractmethod
    def disk_needed(self) -> float:
        """For the checkpoints, in bytes."""

    @abstractmethod
    def batch(self, step: int, rank: int) -> RankBatch: ...

    @abstractmethod
    def idle_pack(self) -> Packed:
        """A pack with nothing supervised."""

    @abstractmethod
    def record(self, step: int, folder: Path) -> Record:
        """What a reader needs to make a whole model of the checkpoint in `folder`, after so many steps."""

    @abstractmethod
    def keep_inputs(self) -> None:
        """Puts into `out` what resuming or exporting needs and others might change."""

    def release_inputs(self) -> None:  # noqa: B027 (optional)
        """Once the run has finished."""

    def check(self) -> None:
        """Refuses what would fail later."""
        for extra in self.config.report_to:
            require_extra(extra)

    def require_room(self, ranks: Ranks) -> None:
        written = sum(size for found in complete_checkpoints(self.out) for size in found.record.files.values())
        needed = self.disk_needed - written
        free = shutil.disk_usage(self.out).free
        if needed > free:
            raise UserError(
                f"The checkpoints need {needed / GIB:.2f} GiB more in {self.out}, and {free / GIB:.2f} GiB is free. "
                "Free some space, lower keep, or choose another out."
            )

    def recipe_identity(self, recipe: type[Schedule]) -> dict[str, Any]:
        """That class's keys of the config, with the epochs as steps."""
        return self.config.model_dump(mode="json", include=set(recipe.model_fields) - {"epochs"}) | {
            "steps": self.steps
        }

    def history_entry(self, step: int) -> Stage:
        entry = Stage(
            step=step,
            steps=self.steps,
            batch_size=self.config.batch_size,
            lr=self.config.lr,
            settings=self.identity,
            losses=loss_curve(self.out),
        )
        held_out_losses = held_out_curve(self.out)
        if held_out_losses:
            entry["held_out_losses"] = held_out_losses
        return entry


def require_extra(extra: str) -> None:
    if not find_spec(extra):
        raise UserError(f"{extra} is not installed. In the checkout, run: pip install '.[{extra}]'")
