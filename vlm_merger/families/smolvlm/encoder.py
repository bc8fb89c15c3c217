"""SmolVLM's media: tiles of one size, and plain positions."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from vlm_merger.data.encoding import SHRINK, Grid, Span, View
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Kind, Media
from vlm_merger.families.encoder import Decoded, Encoder
from vlm_merger.families.template import ChatFormat
from vlm_merger.model.blocks import channels_first
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.smolvlm import to_patches, to_tiles
from vlm_merger.model.smolvlm_processing import AROUND, GLOBAL, IMAGE, Tiling, chosen_frames, picture_text, video_text

TURN_END = "<end_of_utterance>"
FORMAT = ChatFormat(
    template=DEFAULT_CHAT_TEMPLATE,
    turn_end=TURN_END,
    control_tokens=[AROUND, IMAGE, TURN_END],
    token_keys={"image_token_id": IMAGE},
    placeholders={"image": IMAGE, "video": IMAGE},
    media_pattern=IMAGE,
    renders=("image",),
    other_tokens=[GLOBAL, *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))],
)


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
        if tiles > 1:
            tiles += 1  # the whole picture
        return self.frames * tiles, self.side // patch, self.side // patch


def tiled_view(media: Media, resolution: Resolution, tiling: Tiling, size: int) -> TiledView:
    side = tiling.shrunk(size, resolution.shrink)
    edge = tiling.edge(resolution.min_pixels, resolution.max_pixels)
    if media.kind == "video":
        sampling = media.rate or resolution.fps, resolution.min_frames, resolution.max_frames
        frames = len(chosen_frames(media.frames, media.fps, *sampling))
        return TiledView(frames, side, side, side, max(tiling.usual_edge, edge), sampling)
    rows, columns = tiling.rows_and_columns(media.height, media.width, edge)
    return TiledView(1, rows * side, columns * side, side, edge)


class SmolEncoder(Encoder):
    chat = FORMAT

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        resolution: Resolution,
        tiling: Tiling,
        size: int,
        video_size: int | None,
    ) -> None:
        super().__init__(tokenizer, resolution, tiling.patch, size, video_size)
        self.tiling = tiling

    def view(self, media: Media, resolution: Resolution) -> TiledView:
        return tiled_view(media, resolution, self.tiling, self.size_of[media.kind])

    def smaller(self, resolution: Resolution, views: list[View]) -> Resolution | None:
        """One tile less along a picture's longer side; then fewer frames."""
        side = self.tiling.shrunk(self.size, resolution.shrink)
        along = max(max(view.height, view.width) for view in views) // side
        if along > 1:
            return replace(resolution, max_pixels=((along - 1) * self.tiling.tile) ** 2)
        frames = max(view.frames for view in views)
        return replace(resolution, max_frames=int(frames * SHRINK)) if frames > 1 else None

    def decode(self, media: Media, view: View, reader: Reader) -> Decoded:
        assert isinstance(view, TiledView)

        def cut(frame: np.ndarray) -> Tensor:
            return self.tiling.cut(channels_first(frame), view.edge, *view.rows_and_columns, view.side)

        def choose(total: int, rate: float) -> tuple[int, ...]:
            return chosen_frames(total, rate, *view.sampling)

        frames, times = reader.decode(media, view.frames, cut, choose)
        return to_patches(torch.cat(frames), self.patch), replace(view, frames=len(frames)).grid(self.patch), times

    def media_text(self, media: Media, view: View, times: list[float]) -> str:
        if media.kind == "video":
            return video_text(times, media.ends_at, IMAGE)
        rows, columns = view.rows_and_columns if isinstance(view, TiledView) else (1, 1)
        return picture_text(rows, columns, IMAGE)

    def positions(self, spans: list[Span]) -> np.ndarray:
        return np.arange(sum(len(span.ids) for span in spans))[None]

    def patch_order(self, kind: Kind) -> int:
        return 1

    def overview(self, patches: Tensor, grid: Grid) -> tuple[int, Tensor]:
        """The last tile is the whole picture."""
        return grid[0] - 1, to_tiles(patches, grid[1], self.patch)[-1].permute(1, 2, 0)
