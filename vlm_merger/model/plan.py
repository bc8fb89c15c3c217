"""The token plan: which patches the ViT computes, which of them stand for the others, and which blocks the LM gets.

It depends on one picture's or clip's pixels alone, and so never on a batch, a pack or a rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import UserError
from .repeats import CLEAN, Boldness, Patches, Tolerance, denoised, stand_ins, unchanged

LEVELS = {
    1: Boldness(cell=2, flicker=Tolerance(8, 4), at_edges=0.1, drops_flat=False, drops_still=False),
    2: Boldness(cell=3, flicker=Tolerance(12, 5), at_edges=0.3, drops_flat=True, drops_still=False),
    3: Boldness(cell=4, flicker=Tolerance(16, 6), at_edges=0.5, drops_flat=True, drops_still=True),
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


def plan_of(
    patches: Tensor, grid: Sequence[int], patch: int, size: int, boldness: int, video: bool, order: int = 1
) -> Plan:
    """The plan of one picture or video, for blocks of size×size.

    patches [N,C·patch²] run from 0 to 255, and come in blocks of order×order. `grid` counts frames, rows and columns.
    """
    frames, rows, columns = grid
    index = torch.arange(len(patches))
    raster = index.view(frames, rows // order, columns // order, order, order).transpose(2, 3).flatten()
    pixels = patches[raster].view(frames, rows, columns, -1, patch, patch)
    offsets, kept = plan_frames(pixels, size, level_of(boldness), video)
    return Plan(torch.empty_like(offsets).index_copy(0, raster, raster[index + offsets] - raster), kept)


def joined(plans: Sequence[Plan]) -> Plan:
    return Plan(torch.cat([plan.offsets for plan in plans]), torch.cat([plan.kept for plan in plans]))


def plan_frames(frames: Tensor, size: int, boldness: Boldness, video: bool) -> Plan:
    """frames [T,H,W,C,p,p], from 0 to 255 → their plan for blocks of size×size, row by row.

    They are a `video`'s frames, or else a picture's tiles, which have nothing to do with each other.
    """
    grid = frames.shape[1:3]
    blocks = (grid[0] // size, grid[1] // size)
    own = torch.arange(grid.numel())
    source = own
    shown: Patches | None = None  # what the ViT saw for each place, so that a slow change cannot creep by
    offsets, kept = [], []
    for time, frame in enumerate(frames):
        patches, flat = denoised(frame.flatten(0, 1))
        changed = torch.ones_like(flat) if shown is None else ~unchanged(patches, shown, boldness)
        folded = stand_ins(patches, changed.view(grid), boldness.cell)
        source = torch.where(changed, folded + time * len(own), source)
        offsets.append(source - own - time * len(own))
        if shown is not None:
            shown[changed] = patches[folded[changed]]
        elif video:
            shown = patches[folded]

        keep = torch.ones(blocks, dtype=torch.bool)
        if boldness.drops_flat:
            keep &= telling_blocks(patches.means[..., 0].T.unflatten(1, grid), flat.view(grid), blocks)
        if boldness.drops_still:
            keep &= largest(changed.view(1, *grid).float(), blocks)[0] > 0
        keep[0, 0] = True  # so every frame has a token, and every gap a token before it
        kept.append(keep.flatten())
    return Plan(torch.cat(offsets), torch.cat(kept))


def largest(values: Tensor, blocks: tuple[int, int]) -> Tensor:
    """[C,H,W] → [C,h,w]: the maximum among the patches that each block touches."""
    return F.adaptive_max_pool2d(values, blocks)


def telling_blocks(colours: Tensor, flat: Tensor, blocks: tuple[int, int]) -> Tensor:
    """The patches' colours [C,H,W], and which are flat [H,W] → [h,w]: the blocks that tell the LM something.

    Those are all that are not flat, the first flat one of each colour, and those where one colour gives way to another.
    """
    brightest, darkest = largest(colours, blocks), -largest(-colours, blocks)
    blank = (largest((~flat)[None].float(), blocks)[0] == 0) & ((brightest - darkest).amax(0) <= 2 * CLEAN.mean)
    colour = ((brightest + darkest) / 2).permute(1, 2, 0)

    def differ(a: Tensor, b: Tensor) -> Tensor:
        return (a - b).abs().amax(-1) > CLEAN.mean

    keep = ~blank
    keep[:, 1:] |= blank[:, :-1] & differ(colour[:, 1:], colour[:, :-1])
    keep[1:] |= blank[:-1] & differ(colour[1:], colour[:-1])
    untold = blank.clone()
    while untold.any():
        first = tuple(untold.nonzero()[0])
        keep[first] = True
        untold &= differ(colour, colour[first])
    return keep
