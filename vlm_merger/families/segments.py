"""The boundaries inside a pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Segments:
    lengths: Sequence[int]
    starts: Tensor  # [segments + 1], int32, on the device
    backend: str

    @classmethod
    def of(cls, lengths: Sequence[int], backend: str, device: torch.device) -> "Segments":
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, starts.to(device, non_blocking=True), backend)
