"""What a conversation becomes. A family's encoder makes these."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_merger.data.grids import Grid, View
from vlm_merger.data.sample import Kind, Sample

TEXT, IMAGE, VIDEO = 0, 1, 2  # transformers' mm_token_type_ids


@dataclass
class Layout:
    """A sample's share of a step, known without decoding. `tokens` may exceed the final count by a few digits."""

    sample: Sample
    views: list[View]
    grids: list[Grid]
    tokens: int
    visual: int
    supervised: int
    shortened: tuple[str, ...] = ()  # what it lost to the length limit: "resolution", "frames", "rounds"
    teacher: "Layout | None" = None  # the same rounds, as a teacher sees them


@dataclass
class Encoded:
    input_ids: Tensor  # [L]
    supervised: Tensor  # [L], bool
    types: Tensor  # [L]
    positions: Tensor  # [axes,L]: three for M-RoPE, or one
    patches: list[Tensor]  # for each media item, [N,P] uint8, in the order that its tower takes
    grids: list[Grid]
    kinds: list[Kind]
    timestamps: list[list[float]]  # for each video, the times that the prompt states

    @property
    def visual_tokens(self) -> int:
        return int((self.types != TEXT).sum())


@dataclass
class Span:
    """A run of tokens of one type. Visual ones are `rows` × `columns` blocks."""

    ids: Sequence[int]
    supervised: bool = False
    type: int = TEXT
    columns: int = 0


def normalise(patches: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """uint8 [N,P], each a channel at a time, → float32, with the processor's arithmetic."""
    shift, scale = (torch.tensor(values, device=patches.device).view(3, 1) * 255 for values in (mean, std))
    return patches.unflatten(1, (3, -1)).float().sub_(shift).div_(scale).flatten(1)
