"""How many tiles a picture or video becomes, and what they cost. No decoding is needed."""

from dataclasses import dataclass
from functools import cached_property

import torch

from vlm_merger.data.encoding import Grid, View
from vlm_merger.data.sample import Media
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.smolvlm_connector import build_connector
from vlm_merger.model.smolvlm_processing import Tiling, frames_to_read


@dataclass(frozen=True)
class TiledView(View):
    side: int  # of a tile, in pixels
    edge: int  # the length that the longer side is given first
    sampling: tuple[float, int, int] = (1.0, 1, 1)  # of a video: frames a second, and the least and most frames

    @property
    def rows_and_columns(self) -> tuple[int, int]:
        return self.height // self.side, self.width // self.side

    def grid(self, patch: int) -> Grid:
        """Its t counts tiles."""
        tiles = self.height * self.width // self.side**2
        return self.frames * (tiles + (tiles > 1)), self.side // patch, self.side // patch


def tiled_view(media: Media, resolution: Resolution, tiling: Tiling, size: int) -> TiledView:
    side = tiling.shrunk(size, resolution.shrink)
    edge = tiling.edge(resolution.min_pixels, resolution.max_pixels)
    if media.kind == "video":
        sampling = media.rate or resolution.fps, resolution.min_frames, resolution.max_frames
        frames = frames_to_read(media.frames, media.fps, *sampling)
        return TiledView(frames, side, side, side, max(tiling.usual_edge, edge), sampling)
    rows, columns = tiling.rows_and_columns(media.height, media.width, edge)
    return TiledView(1, rows * side, columns * side, side, edge)


@dataclass(frozen=True)
class SmolShapes(Shapes):
    tiling: Tiling = Tiling()  # noqa: RUF009 (frozen)

    frames_per_patch, tiled = 1, True

    def view(self, media: Media, resolution: Resolution) -> TiledView:
        return tiled_view(media, resolution, self.tiling, self.vision.spatial_merge_size)

    def patches_per_token(self, resolution: Resolution) -> float:
        """More than a block has, where the blocks do not fill a tile."""
        size = self.vision.spatial_merge_size
        side = self.tiling.shrunk(size, resolution.shrink) // self.tiling.patch
        return (side / (side // size)) ** 2

    @cached_property
    def merger_parameters(self) -> int:
        vision = self.vision
        with torch.device("meta"):
            merger = build_connector(self.merger, vision.hidden_size, vision.spatial_merge_size, vision.out_hidden_size)
        return sum(parameter.numel() for parameter in merger.parameters())
