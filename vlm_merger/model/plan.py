"""The token plan: which patches the ViT computes, which of them stand for the others, and which blocks the LM gets.

It depends on one picture's or clip's pixels alone, and so never on a batch, a pack or a rank.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import UserError
from .repeats import Patches, Tolerance, continuing, stand_ins, unchanged


@dataclass(frozen=True)
class Boldness:
    flat_cell: int  # a flat patch stands for others within a square of this many patches a side
    cell: int  # and any other patch within this
    flicker: Tolerance  # what counts as no change between frames
    at_edges: float
    leaves_out: Literal["nothing", "flat", "repeats"]  # of the LM's tokens


LEVELS = {
    1: Boldness(2, 2, Tolerance(8, 4), at_edges=0.1, leaves_out="nothing"),
    2: Boldness(3, 2, Tolerance(16, 6), at_edges=0.5, leaves_out="flat"),
    3: Boldness(3, 3, Tolerance(20, 8), at_edges=0.6, leaves_out="repeats"),
}
USUAL_BOLDNESS = 2


class Plan(NamedTuple):
    """Both are in the order of the model's patches. The plans of several items are joined end to end."""

    offsets: Tensor  # [N] from each patch to its stand-in, and 0 where it is computed
    kept: Tensor  # [B] whether a block's token goes to the LM


def level_of(boldness: int) -> Boldness:
    if boldness not in LEVELS:
        raise UserError(f"The boldness runs from 1, which is careful, to {max(LEVELS)}, and cannot be {boldness!r}.")
    return LEVELS[boldness]


def boldness_of(own: int, skip_repeats: bool, wanted: int | None) -> int:
    """What a user asks for, of a model whose boldness is `own`. 0 skips nothing."""
    if wanted is None:
        return own or (USUAL_BOLDNESS if skip_repeats else 0)
    level_of(wanted)
    return wanted


def require_changeable(own: int, wanted: int) -> None:
    """`own` is a model's boldness, and 0 if it skips nothing."""
    level_of(wanted)
    if not own:
        raise UserError("This model has no boldness to change, as it was made without --skip-repeats.")


def plan_of(
    patches: Tensor, grid: Sequence[int], patch: int, size: int, boldness: int, video: bool, order: int = 1
) -> Plan:
    """The plan of one picture or video, for blocks of size×size.

    patches [N,C·patch²] are uint8, and come in blocks of order×order. `grid` counts frames, rows and columns.
    """
    frames, rows, columns = grid
    index = torch.arange(len(patches))
    raster = index.view(frames, rows // order, columns // order, order, order).transpose(2, 3).flatten()
    pixels = (patches.cpu() if order == 1 else patches.cpu().index_select(0, raster)).reshape(
        frames, rows, columns, -1, patch, patch
    )
    offsets, kept = plan_frames(pixels, size, level_of(boldness), video)
    return Plan(torch.empty_like(offsets).index_copy(0, raster, raster[index + offsets] - raster), kept)


def joined(plans: Sequence[Plan]) -> Plan:
    return Plan(torch.cat([plan.offsets for plan in plans]), torch.cat([plan.kept for plan in plans]))


def gaps_after(kept: Tensor) -> Tensor:
    """[B] → for each block that is kept, how many are left out before the next. Tokens keep their positions."""
    places = kept.nonzero().flatten()
    return places.diff(append=places.new_tensor([len(kept)])) - 1


def with_kept_tokens(text: str, token: str, kept: Tensor) -> str:
    """`text` has a run of `token` for each frame or tile. Each becomes as long as its row of `kept` [T,B] says."""
    counts = iter(kept.sum(1).tolist())
    return re.sub(f"(?:{re.escape(token)})+", lambda _: token * next(counts), text)


def plan_frames(frames: Tensor, size: int, boldness: Boldness, video: bool) -> Plan:
    """frames [T,H,W,C,p,p] → their plan, row by row. Unless they are a `video`'s, each is planned on its own."""
    patches = Patches.of(frames.flatten(0, 2), len(frames))
    own = torch.arange(len(patches.pixels)).view(frames.shape[:3])
    source, flat, still = own.clone(), patches.flat.view_as(own), torch.zeros_like(own, dtype=torch.bool)

    def fold(times: slice) -> None:
        for wanted, cell in ((flat[times], boldness.flat_cell), (~flat[times], boldness.cell)):
            for skipped, computed in stand_ins(patches, own[times].where(wanted & ~still[times], -1), cell):
                source.view(-1)[skipped] = computed

    fold(slice(0, 1 if video else None))
    for time in range(1, len(frames)) if video else ():
        shown = source[time - 1]  # what the ViT saw for each place, so that a slow change cannot creep by
        found = unchanged(patches, own[time].flatten(), shown.flatten(), boldness.flicker, boldness.at_edges)
        still[time] = found.view_as(shown)
        source[time] = shown.where(still[time], own[time])
        fold(slice(time, time + 1))
    return Plan((source - own).flatten(), kept_blocks(patches, still, size, boldness).flatten())


def kept_blocks(patches: Patches, still: Tensor, size: int, boldness: Boldness) -> Tensor:
    """Which patches are as in the last frame, [T,H,W] → the blocks that the LM gets, [T,h,w]."""
    frames, rows, columns = still.shape
    kept = torch.ones(frames, rows // size, columns // size, dtype=torch.bool)
    flat, raster = patches.flat.view_as(still), torch.arange(still.numel()).view_as(still)

    def throughout(true: Tensor) -> Tensor:
        """[T,H,W] → [T,h,w]. Blocks that do not fill a tile share the patches at their borders."""
        return F.adaptive_max_pool2d((~true).float(), kept.shape[1:]) == 0

    def along(lines: Tensor) -> Tensor:
        return continuing(patches, lines.flatten(0, 1)).view(lines.shape)

    if boldness.leaves_out == "flat":  # the first block of each flat run stays
        kept[..., 1:] = ~(throughout(flat)[..., :-1] & throughout(flat & along(raster))[..., 1:])
    elif boldness.leaves_out == "repeats":
        for repeated in (still, along(raster), along(raster.mT).mT):
            kept &= ~throughout(repeated)
    kept[:, 0, 0] = True  # so every frame has a token, and every gap a token before it
    return kept
