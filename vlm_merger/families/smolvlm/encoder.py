"""SmolVLM's media: tiles of one size, and plain positions."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from vlm_merger.data.encoding import SHRINK, Grid, Span, View
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Media
from vlm_merger.families.encoder import Decoded, Encoder
from vlm_merger.families.smolvlm.views import TiledView, tiled_view
from vlm_merger.families.template import ChatFormat
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.smolvlm import to_patches, to_tiles
from vlm_merger.model.smolvlm_processing import AROUND, IMAGE, Tiling, chosen_frames, picture_text, video_text

TURN_END = "<end_of_utterance>"
CONTROL_TOKENS = [AROUND, IMAGE, TURN_END]
FORMAT = ChatFormat(DEFAULT_CHAT_TEMPLATE, TURN_END, {"image": IMAGE, "video": IMAGE}, IMAGE, renders=("image",))


class SmolEncoder(Encoder):
    chat = FORMAT

    def __init__(self, *arguments: Any, tiling: Tiling) -> None:
        super().__init__(*arguments)
        self.tiling = tiling

    def view(self, media: Media, resolution: Resolution) -> TiledView:
        return tiled_view(media, resolution, self.tiling, self.size_of[media.kind])

    def smaller(self, resolution: Resolution, views: list[View]) -> Resolution | None:
        """One tile less along a picture's longer side; then fewer frames."""
        side = self.tiling.shrunk(self.size, resolution.shrink)
        if (along := max(max(view.height, view.width) for view in views) // side) > 1:
            return replace(resolution, max_pixels=((along - 1) * self.tiling.tile) ** 2)
        frames = max(view.frames for view in views)
        return replace(resolution, max_frames=int(frames * SHRINK)) if frames > 1 else None

    def decode(self, media: Media, view: View, reader: Reader) -> Decoded:
        assert isinstance(view, TiledView)

        def cut(frame: np.ndarray) -> Tensor:
            pixels = torch.from_numpy(np.ascontiguousarray(frame)).permute(2, 0, 1)
            return self.tiling.cut(pixels, view.edge, *view.rows_and_columns, view.side)

        def choose(total: int, rate: float) -> tuple[int, ...]:
            return chosen_frames(total, rate, *view.sampling)

        frames, times = reader.decode(media, view.frames, cut, choose)
        return to_patches(torch.cat(frames), self.patch), replace(view, frames=len(frames)).grid(self.patch), times

    def media_text(self, media: Media, view: View, times: list[float]) -> str:
        if media.kind == "video":
            return video_text(times, media.ends_at, IMAGE)
        return picture_text(*view.rows_and_columns if isinstance(view, TiledView) else (1, 1), IMAGE)

    def positions(self, spans: list[Span]) -> np.ndarray:
        return np.arange(sum(len(span.ids) for span in spans))[None]

    def overview(self, patches: Tensor, grid: Grid) -> tuple[int, Tensor]:
        """The last tile is the whole picture."""
        return grid[0] - 1, to_tiles(patches, grid[1], self.patch)[-1].permute(1, 2, 0)
