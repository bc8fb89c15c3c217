"""What a rank is given of a step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from torch import Tensor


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
