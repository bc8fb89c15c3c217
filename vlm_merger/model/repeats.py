"""Finding what repeats in pixels: flat paper, a ruled line, the still part of a clip.

All pixels run from 0 to 255. Two patches are alike only if each pixel is, so that a full stop counts, and so is the
mean of each small box, row and column, where pale print stands out of the noise.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import area_weights

BOX = 4  # pixels a side
AT_ONCE = 128  # patches, whose floats then stay in the CPU's cache


class Tolerance(NamedTuple):
    pixel: float
    mean: float


CLEAN = Tolerance(6, 3)
PER_NOISE = Tolerance(1.5, 0.6)  # added for each level by which a blank box's pixels spread
NOISIEST = Tolerance(32, 8)  # past this it is a texture


class Patches(NamedTuple):
    """All those of a picture or video. A flat one counts as its even colour, without its noise."""

    pixels: Tensor  # [n,C,p,p] uint8, as they came
    flat: Tensor  # [n]
    noise: Tensor  # [n]
    colour: Tensor  # [n,C], the mean
    brightest: Tensor  # [n,C]
    darkest: Tensor  # [n,C]
    means: Tensor  # [n,C,k], over boxes, rows and columns

    @classmethod
    def of(cls, pixels: Tensor, frames: int) -> "Patches":
        """pixels [n,C,p,p], frame after frame."""
        return cls(pixels, *map(torch.cat, zip(*map(measured, pixels.chunk(frames)), strict=True)))


@cache
def averages(patch: int) -> Tensor:
    """[k,p²]: from a patch's pixels to the means of its boxes, rows and columns."""
    cpu = torch.device("cpu")
    boxes, lines, whole = (area_weights(patch, cells, cpu) for cells in (max(1, patch // BOX), patch, 1))
    return torch.cat([torch.kron(boxes, boxes), torch.kron(lines, whole), torch.kron(whole, lines)])


def means_of(pixels: Tensor, patch: int) -> Tensor:
    """[n,C,p²] → [n,C,k]."""
    return pixels @ averages(patch).T


def noise_of(pixels: Tensor) -> Tensor:
    """A frame's [C,p,p,n] → [n]: how far the pixels of a blank box spread.

    It is read from a patch's quietest boxes, and is no more than in the frame's quietest third. So neither print nor
    a patch of fine texture passes for noise.
    """
    box = min(BOX, pixels.shape[1])
    side = pixels.shape[1] // box * box
    boxes = pixels[:, :side, :side].unflatten(2, (-1, box)).unflatten(1, (-1, box))
    spread = (boxes.amax(2).amax(3) - boxes.amin(2).amin(3)).amax(0).flatten(0, 1).float()
    own = spread.kthvalue(max(1, len(spread) // 4), dim=0).values
    return own.minimum(own.kthvalue(max(1, len(own) // 3)).values)


def allowed(noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tolerances of pixels and of means, [n] each."""
    pixel = (CLEAN.pixel + PER_NOISE.pixel * noise).clamp(max=NOISIEST.pixel)
    mean = (CLEAN.mean + PER_NOISE.mean * noise).clamp(max=NOISIEST.mean)
    return pixel, mean


def measured(frame: Tensor) -> tuple[Tensor, ...]:
    """[n,C,p,p] → the fields of `Patches` that follow the pixels."""
    patch = frame.shape[-1]
    turned = frame.flatten(1).T.contiguous().view(*frame.shape[1:], -1)  # so that each step runs along the patches
    noise = noise_of(turned)
    brightest, darkest = turned.flatten(1, 2).amax(1).T, turned.flatten(1, 2).amin(1).T
    piece_means, piece_colours = [], []
    for piece in frame.flatten(2).split(AT_ONCE):
        pixels = piece.float()
        piece_means.append(means_of(pixels, patch))
        piece_colours.append(pixels.mean(2))
    means, colour = torch.cat(piece_means), torch.cat(piece_colours)
    pixel, mean = allowed(noise)
    flat = (brightest - colour).maximum(colour - darkest).amax(1) <= pixel
    flat &= furthest(means, colour.unsqueeze(2)) <= mean
    means[flat] = colour[flat].unsqueeze(2)
    even = flat.unsqueeze(1)
    return flat, noise * ~flat, colour, colour.where(even, brightest), colour.where(even, darkest), means


def furthest(a: Tensor, b: Tensor) -> Tensor:
    """[n,…] twice → [n]."""
    return (a - b).abs_().flatten(1).amax(1)


def rows(values: Tensor, *indices: Tensor) -> list[Tensor]:
    """Several times faster than values[index]."""
    return [values.index_select(0, index) for index in indices]


def apart(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, of bytes."""
    return a.maximum(b) - a.minimum(b)


def distance(patches: Patches, a: Tensor, b: Tensor) -> Tensor:
    """[pairs]: the most that a pixel differs. Where one of a pair is flat, the other's extremes tell."""
    (bright_a, bright_b), (dark_a, dark_b) = rows(patches.brightest, a, b), rows(patches.darkest, a, b)
    found = (bright_a - dark_b).maximum(bright_b - dark_a).amax(1)
    uneven = (~(patches.flat[a] | patches.flat[b])).nonzero().squeeze(1)
    found[uneven] = apart(*rows(patches.pixels, a[uneven], b[uneven])).flatten(1).amax(1).float()
    return found


def alike(patches: Patches, a: Tensor, b: Tensor) -> Tensor:
    """[pairs]: whether the patches at the indices `a` are like those at `b`. The cheaper tests come first."""
    pixel, mean = allowed(torch.minimum(*rows(patches.noise, a, b)))
    found = furthest(*rows(patches.colour, a, b)) <= mean
    likely = (found & ~torch.logical_and(*rows(patches.flat, a, b))).nonzero().squeeze(1)
    if len(likely):
        a, b = a[likely], b[likely]
        same_means = furthest(*rows(patches.means, a, b)) <= mean[likely]
        found[likely] = same_means & (distance(patches, a, b) <= pixel[likely])
    return found


def brightest_around(pixels: Tensor) -> Tensor:
    """[n,C,p,p] → [n,C,p²]: the brightest of each pixel and its eight neighbours.

    A patch's rows are too short for vector instructions, so whole patches are shifted, and their borders masked.
    """
    side, values = pixels.shape[-1], pixels.flatten(1)
    for step in (1, side):
        has_next = 255 * (torch.arange(values.shape[1] - step) // step % side < side - 1).to(torch.uint8)
        earlier, later = values[:, :-step] & has_next, values[:, step:] & has_next
        values = values.clone()
        values[:, :-step].clamp_(min=later)
        values[:, step:].clamp_(min=earlier)
    return values.unflatten(1, (-1, side**2))


def contrast(pixels: Tensor) -> Tensor:
    """[n,C,p,p] → [n,C,p²]: the range among each pixel's neighbours."""
    return brightest_around(pixels) - ~brightest_around(~pixels)


def unchanged(patches: Patches, now: Tensor, before: Tensor, flicker: Tolerance, at_edges: float) -> Tensor:
    """[pairs]: which patches differ by no more than `flicker`, and the share `at_edges` of their contrast on top.

    Codecs and shaking cameras disturb edges most. Only an edge of both frames counts, and so no thing that appears.
    """
    pixel, mean = allowed(torch.minimum(*rows(patches.noise, now, before)))
    moved, means = distance(patches, now, before), torch.sub(*rows(patches.means, now, before)).abs_()
    found = (moved <= pixel.clamp(min=flicker.pixel)) & (means.flatten(1).amax(1) <= mean.clamp(min=flicker.mean))

    # Contrast is dear, so it is found only where it could change the outcome.
    spans = map(torch.sub, rows(patches.brightest, now, before), rows(patches.darkest, now, before))
    most_contrast = torch.minimum(*spans).amax(1)
    could_pass = (most_contrast > 0) & (moved <= pixel.maximum(flicker.pixel + at_edges * most_contrast))
    doubtful = (could_pass & ~found).nonzero().squeeze(1)
    new, old = rows(patches.pixels, now[doubtful], before[doubtful])
    edges = contrast(new).minimum(contrast(old)).float().mul_(at_edges)
    for_means = (flicker.mean + means_of(edges, new.shape[-1])).clamp_(min=mean[doubtful, None, None])
    for_pixels = edges.add_(flicker.pixel).clamp_(min=pixel[doubtful, None, None])
    room = for_pixels.sub_(apart(new, old).flatten(2)), for_means.sub_(means[doubtful])
    found[doubtful] = torch.minimum(*(left.flatten(1).amin(1) for left in room)) >= 0
    return found


def cells_of(indices: Tensor, cell: int) -> Tensor:
    """indices [T,H,W] → [cells,cell²], with -1 past the edge. A cell's patches run from its centre outwards."""
    padded = F.pad(indices, (0, -indices.shape[2] % cell, 0, -indices.shape[1] % cell), value=-1)
    cells = padded.unfold(1, cell, cell).unfold(2, cell, cell).reshape(-1, cell**2)
    from_centre = (torch.arange(cell) - (cell - 1) / 2) ** 2
    return cells[:, (from_centre[:, None] + from_centre).flatten().argsort(stable=True)]


def stand_ins(patches: Patches, wanted: Tensor, cell: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The indices of patches that need not be computed, and of those in their cells that stand for them.

    `wanted` [T,H,W] has the indices that take part, and -1 elsewhere. Each patch is compared with its stand-in and not
    with a neighbour, so that small differences cannot add up.
    """
    waiting = cells_of(wanted, cell)
    for place in range(cell**2 - 1):
        leaders, others = waiting[:, place], waiting[:, place + 1 :]
        cells, places = ((leaders[:, None] >= 0) & (others >= 0)).nonzero(as_tuple=True)
        if len(cells):
            found = alike(patches, leaders[cells], others[cells, places])
            cells, places = cells[found], places[found]
            yield others[cells, places], leaders[cells]
            others[cells, places] = -1


def continuing(patches: Patches, lines: Tensor) -> Tensor:
    """lines [L,n] of patches' indices → [L,n]: whether each is like the first of the run that leads up to it."""
    found = torch.zeros_like(lines, dtype=torch.bool)
    first = lines[:, 0]
    for place in range(1, lines.shape[1]):
        found[:, place] = alike(patches, first, lines[:, place])
        first = first.where(found[:, place], lines[:, place])
    return found
