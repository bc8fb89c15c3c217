"""Finding what repeats in pixels: flat paper, a ruled line, the still part of a clip.

All pixels run from 0 to 255. Two patches are alike only if each pixel is, so that a full stop counts, and so is the
mean of each small box, row and column, where pale print stands out of the noise.
"""

from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import area_weights

BOX = 4  # pixels a side


class Tolerance(NamedTuple):
    pixel: float
    mean: float


CLEAN = Tolerance(6, 3)
PER_NOISE = Tolerance(1.5, 0.6)  # added for each level by which a blank box's pixels spread
NOISIEST = Tolerance(32, 8)  # past this it is a texture


@dataclass
class Patches:
    pixels: Tensor  # [n,C,p,p]
    means: Tensor  # [n,C,k], over boxes, rows and columns
    noise: Tensor  # [n]

    def __getitem__(self, index: Tensor) -> "Patches":
        return Patches(self.pixels[index], self.means[index], self.noise[index])

    def __setitem__(self, index: Tensor, other: "Patches") -> None:
        self.pixels[index], self.means[index], self.noise[index] = other.pixels, other.means, other.noise


@cache
def averages(patch: int) -> Tensor:
    """[p²,k]: from a patch's pixels to the means of its boxes, rows and columns."""
    cpu = torch.device("cpu")
    boxes, lines, whole = (area_weights(patch, cells, cpu) for cells in (max(1, patch // BOX), patch, 1))
    return torch.cat([torch.kron(boxes, boxes), torch.kron(lines, whole), torch.kron(whole, lines)]).T


def noise_of(pixels: Tensor) -> Tensor:
    """[n,C,p,p] → [n]: how far the pixels of a blank box spread.

    It is read from a patch's quietest boxes, and is no more than in the frame's quietest third. So neither print nor
    a patch of fine texture passes for noise.
    """
    box = min(BOX, pixels.shape[-1])
    boxes = pixels.unfold(2, box, box).unfold(3, box, box).flatten(4)
    spread = (boxes.amax(-1) - boxes.amin(-1)).amax(1).flatten(1).float()
    own = spread.kthvalue(max(1, spread.shape[1] // 4), dim=1).values
    return own.minimum(own.kthvalue(max(1, len(own) // 3)).values)


def allowed(noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tolerances of pixels and of means, [n] each."""
    pixel = (CLEAN.pixel + PER_NOISE.pixel * noise).clamp(max=NOISIEST.pixel)
    mean = (CLEAN.mean + PER_NOISE.mean * noise).clamp(max=NOISIEST.mean)
    return pixel, mean


def furthest(a: Tensor, b: Tensor) -> Tensor:
    """[n,…] twice → [n]."""
    return (a - b).abs_().flatten(1).amax(1)


def denoised(frame: Tensor) -> tuple[Patches, Tensor]:
    """A frame's patches [n,C,p,p] → the same with the flat ones made even, and which those are, [n]."""
    pixels = frame.to(torch.float32, copy=True)
    means = pixels.flatten(2) @ averages(frame.shape[-1])
    noise = noise_of(frame)
    colour = pixels.flatten(2).mean(2, keepdim=True)
    pixel, mean = allowed(noise)
    flat = (furthest(pixels.flatten(2), colour) <= pixel) & (furthest(means, colour) <= mean)
    pixels[flat] = colour[flat].unsqueeze(3)
    means[flat] = colour[flat]
    noise[flat] = 0
    return Patches(pixels, means, noise), flat


def alike(patches: Patches, a: Tensor, b: Tensor) -> Tensor:
    """[pairs]: whether the patches at the indices `a` are like those at `b`."""
    pixel, mean = allowed(patches.noise[a].minimum(patches.noise[b]))
    found = furthest(patches.means[a], patches.means[b]) <= mean
    likely = found.nonzero().squeeze(1)  # pixels are dearer to compare
    found[likely] = furthest(patches.pixels[a[likely]], patches.pixels[b[likely]]) <= pixel[likely]
    return found


def contrast(pixels: Tensor) -> Tensor:
    """[n,C,p,p] → the same: the range among each pixel's neighbours."""
    brightest = darkest = F.pad(pixels, (1, 1, 1, 1), mode="replicate")
    for axis in (2, 3):  # several times faster than pooling
        shifts = [(axis, start, pixels.shape[axis]) for start in range(3)]
        brightest = reduce(torch.maximum, (brightest.narrow(*shift) for shift in shifts))
        darkest = reduce(torch.minimum, (darkest.narrow(*shift) for shift in shifts))
    return brightest - darkest


def unchanged(now: Patches, before: Patches, flicker: Tolerance, at_edges: float) -> Tensor:
    """[n]: which patches differ by no more than `flicker`, and the share `at_edges` of their contrast on top.

    Codecs and shaking cameras disturb edges most. Only an edge of both frames counts, and so no thing that appears.
    """
    pixel, mean = (tolerance[:, None, None] for tolerance in allowed(now.noise.minimum(before.noise)))
    edges = at_edges * contrast(now.pixels).minimum(contrast(before.pixels)).flatten(2)
    pixel = pixel.maximum(flicker.pixel + edges)
    mean = mean.maximum(flicker.mean + edges @ averages(now.pixels.shape[-1]))
    same_pixels = (now.pixels - before.pixels).abs().flatten(2) <= pixel
    same_means = (now.means - before.means).abs() <= mean
    return same_pixels.flatten(1).all(1) & same_means.flatten(1).all(1)


def cells_of(indices: Tensor, cell: int) -> Tensor:
    """indices [H,W] → [cells,cell²], with -1 past the edge. A cell's patches run from its centre outwards."""
    padded = F.pad(indices, (0, -indices.shape[1] % cell, 0, -indices.shape[0] % cell), value=-1)
    cells = padded.unfold(0, cell, cell).unfold(1, cell, cell).reshape(-1, cell**2)
    from_centre = (torch.arange(cell) - (cell - 1) / 2) ** 2
    return cells[:, (from_centre[:, None] + from_centre).flatten().argsort(stable=True)]


def stand_ins(patches: Patches, wanted: Tensor, cell: int) -> Tensor:
    """[n]: for each patch, the one of its cell that is computed in its place, or itself.

    Only the patches that are `wanted`, [H,W], take part. Each is compared with its stand-in and not with a neighbour,
    so that small differences cannot add up.
    """
    source = torch.arange(wanted.numel())
    waiting = cells_of(source.view_as(wanted).where(wanted, -1), cell)
    for place in range(cell**2 - 1):
        leaders, others = waiting[:, place], waiting[:, place + 1 :]
        cells, places = ((leaders[:, None] >= 0) & (others >= 0)).nonzero(as_tuple=True)
        found = alike(patches, leaders[cells], others[cells, places])
        cells, places = cells[found], places[found]
        source[others[cells, places]] = leaders[cells]
        others[cells, places] = -1
    return source


def continuing(patches: Patches, lines: Tensor) -> Tensor:
    """lines [L,n] of patches' indices → [L,n]: whether each is like the first of the run that leads up to it."""
    found = torch.zeros_like(lines, dtype=torch.bool)
    first = lines[:, 0]
    for place in range(1, lines.shape[1]):
        found[:, place] = alike(patches, first, lines[:, place])
        first = first.where(found[:, place], lines[:, place])
    return found
