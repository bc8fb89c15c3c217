"""Qwen's media: whole blocks at a picture's own shape, frames in pairs, and M-RoPE."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from vlm_merger.data.encoding import TEXT, Grid, Span, View, smaller, to_raster, view_of
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Kind, Media
from vlm_merger.families.encoder import Decoded, Encoder
from vlm_merger.families.qwen import chat
from vlm_merger.model.blocks import channels_first
from vlm_merger.model.qwen_processing import resize
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution


class QwenEncoder(Encoder):
    chat = chat.FORMAT
    frames_per_patch = FRAMES_PER_PATCH

    def view(self, media: Media, resolution: Resolution) -> View:
        return view_of(media, resolution, self.patch * self.size_of[media.kind])

    def smaller(self, resolution: Resolution, views: list[View]) -> Resolution | None:
        return smaller(resolution, views)

    def decode(self, media: Media, view: View, reader: Reader) -> Decoded:
        def shrink(frame: np.ndarray) -> Tensor:
            return resize(channels_first(frame), (view.height, view.width))

        frames, times = reader.decode(media, view.frames, shrink)
        if len(frames) % FRAMES_PER_PATCH:
            frames += frames[-1:]
            times = times + times[-1:]
        pair_times = [(first + second) / 2 for first, second in zip(times[::2], times[1::2], strict=True)]
        size = self.size_of[media.kind]
        patches = rearrange(
            torch.stack(frames),
            "(t f) c (h i p) (w j q) -> (t h w i j) (c f p q)",
            f=FRAMES_PER_PATCH, i=size, j=size, p=self.patch, q=self.patch,
        )  # fmt: skip
        return patches, replace(view, frames=len(frames)).grid(self.patch), pair_times

    def media_text(self, media: Media, view: View, times: list[float]) -> str:
        frame = chat.VISION_START + self.chat.placeholders[media.kind] + chat.VISION_END
        return frame if media.kind == "image" else "".join(f"<{time:.1f} seconds>{frame}" for time in times)

    def positions(self, spans: list[Span]) -> np.ndarray:
        """[3,L]: text counts on along all three axes; a frame keeps its time and counts its rows and columns."""
        positions, start = [], 0
        for span in spans:
            index = np.arange(len(span.ids))
            if span.type == TEXT:
                offsets = np.stack([index] * 3)
            else:
                offsets = np.stack([np.zeros_like(index), *np.divmod(index, span.columns)])
            positions.append(start + offsets)
            start += offsets.max(initial=-1) + 1
        return np.concatenate(positions, axis=1)

    def patch_order(self, kind: Kind) -> int:
        return self.size_of[kind]

    def overview(self, patches: Tensor, grid: Grid) -> tuple[int, Tensor]:
        first = to_raster(patches, grid, self.size)[0]
        return 0, rearrange(first, "h w (c f p q) -> f (h p) (w q) c", c=3, f=FRAMES_PER_PATCH, p=self.patch)[0]


def mrope(head_width: int) -> dict[str, Any]:
    """The rotary settings that divide a head's frequencies as Qwen3-VL does: [24, 20, 20] of 64."""
    frequencies = head_width // 2
    spatial = frequencies * 20 // 64
    return {"mrope_section": [frequencies - 2 * spatial, spatial, spatial], "mrope_interleaved": True}
