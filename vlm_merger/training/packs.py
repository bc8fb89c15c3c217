"""Samples laid end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlm_merger.data.encoding import TEXT, Encoded, Grid
from vlm_merger.data.sample import Media, Sample, Turn
from vlm_merger.families.encoder import Encoder


@dataclass
class Pack:
    input_ids: Tensor  # [L]
    positions: Tensor  # [axes,L]; each sample counts from 0
    visual: Tensor  # [L], bool
    patches: Tensor  # [N,P] uint8: pictures and videos alike, in the order of their tokens
    predicting: Tensor  # [S]: the positions before a supervised token
    targets: Tensor  # [S]
    lengths: list[int]
    grids: list[Grid]
    size: int  # of the blocks
    teacher: "Pack | None" = None  # the same samples, as the teacher sees them
    seeing: Tensor | None = None  # the positions from each sample's first visual token on
    seeing_targets: int | None = None  # no target after this many is predicted from one of those
    shared: Sequence[bool] = ()  # for each media item: whether its patches are only in the student's pack

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pack":
        tensors = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, teacher=self.teacher and self.teacher.map(change))  # type: ignore[arg-type]


def filler(encoder: Encoder) -> Encoded:
    """One blank block with nothing supervised."""
    blank = torch.zeros(encoder.size**2, 3 * encoder.frames_per_patch * encoder.patch**2, dtype=torch.uint8)
    sample = Sample([Turn("user", [None])], [Media("image", [])])
    return encoder.assemble(sample, [(blank, (1, encoder.size, encoder.size), [])], prompt=False)


def pack(samples: Sequence[Encoded], encoder: Encoder) -> Pack:
    """Every pack has media, since ZeRO needs every rank to run the tower and the mergers once for each."""
    if not any(sample.grids for sample in samples):
        samples = [*samples, filler(encoder)]
    input_ids = torch.cat([sample.input_ids for sample in samples])
    supervised = torch.cat([sample.supervised for sample in samples]).nonzero().flatten()
    seeing = torch.cat([(sample.types != TEXT).cumsum(0) > 0 for sample in samples])
    return Pack(
        input_ids=input_ids,
        positions=torch.cat([sample.positions for sample in samples], dim=1),
        visual=torch.cat([sample.types for sample in samples]) != TEXT,
        patches=torch.cat([patches for sample in samples for patches in sample.patches]),
        predicting=supervised - 1,  # never another sample's position: none begins with a supervised token
        targets=input_ids[supervised],
        lengths=[len(sample.input_ids) for sample in samples],
        grids=[grid for sample in samples for grid in sample.grids],
        size=encoder.size,
        seeing=seeing.nonzero().flatten(),
        seeing_targets=max(seeing[supervised - 1].nonzero().flatten().tolist(), default=-1) + 1,
        shared=[not len(patches) for sample in samples for patches in sample.patches],
    )
