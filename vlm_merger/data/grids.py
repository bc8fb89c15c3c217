"""How many patches a picture or video becomes at its own shape, and in which order. No decoding is needed."""

import math
from dataclasses import dataclass, replace

from einops import rearrange
from torch import Tensor

from vlm_merger.data.sample import Media
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution

Grid = tuple[int, int, int]  # patches along time, height and width


@dataclass(frozen=True)
class View:
    """What the model sees of a media item."""

    frames: int
    height: int
    width: int

    def grid(self, patch: int) -> Grid:
        return math.ceil(self.frames / FRAMES_PER_PATCH), self.height // patch, self.width // patch


def view_of(media: Media, resolution: Resolution, block: int) -> View:
    """`block` is a block's side in pixels."""
    if media.kind == "image":
        return View(1, *resolution.image_size(media.height, media.width, block))
    frames = replace(resolution, fps=media.rate or resolution.fps).frame_count(media.frames, media.fps)
    return View(frames, *resolution.frame_size(frames, media.height, media.width, block))


SHRINK = 0.85  # of the pixel cap or the frames, at each try
LEAST_PIXELS = 65_536  # below this a video loses frames instead


def smaller(resolution: Resolution, views: list[View]) -> Resolution | None:
    """The next try for a sample that is too long: fewer pixels, then fewer frames, then fewer pixels again."""
    pixels, frames = max(view.height * view.width for view in views), max(view.frames for view in views)
    pixels = min(round(pixels * resolution.shrink**2), max(resolution.max_pixels, resolution.max_frame_pixels))
    if pixels > LEAST_PIXELS or frames <= FRAMES_PER_PATCH:
        cap = int(pixels * SHRINK)
        images, videos = min(cap, resolution.max_pixels), min(cap, resolution.max_frame_pixels)
        return replace(resolution, max_pixels=images, max_frame_pixels=videos) if cap >= 256 else None
    return replace(resolution, max_frames=max(FRAMES_PER_PATCH, int(frames * SHRINK) // 2 * 2))


def to_raster(x: Tensor, grid: Grid, size: int) -> Tensor:
    """[...,N,d] in block order → [...,t,h,w,d]."""
    return rearrange(x, "... (t h w i j) d -> ... t (h i) (w j) d", t=grid[0], h=grid[1] // size, i=size, j=size)


def to_blocks(x: Tensor, size: int) -> Tensor:
    return rearrange(x, "... t (h i) (w j) d -> ... (t h w i j) d", i=size, j=size)


def in_blocks_of(x: Tensor, grid: Grid, size: int, new_size: int) -> Tensor:
    """[...,N,d], from one block order to another."""
    return x if size == new_size else to_blocks(to_raster(x, grid, size), new_size)
