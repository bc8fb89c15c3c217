"""What a conversation becomes: grids of patches, and tokens. A family's encoder makes these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from einops import rearrange
from rich.text import Text
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from vlm_merger.data.sample import Kind, Media, Sample
from vlm_merger.model.plan import Plan
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution

Grid = tuple[int, int, int]  # patches along time, height and width
TEXT, IMAGE, VIDEO = 0, 1, 2  # transformers' mm_token_type_ids
SHRINK = 0.85  # of the pixel cap or the frames, at each try
LEAST_PIXELS = 65_536  # below this a video loses frames instead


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


def smaller(resolution: Resolution, views: list[View]) -> Resolution | None:
    """The next try for a sample that is too long: fewer pixels, then fewer frames, then fewer pixels again."""
    frames = max(view.frames for view in views)
    pixels = max(view.height * view.width for view in views)
    pixels = min(round(pixels * resolution.shrink**2), max(resolution.max_pixels, resolution.max_frame_pixels))
    if pixels > LEAST_PIXELS or frames <= FRAMES_PER_PATCH:
        cap = int(pixels * SHRINK)
        if cap < 256:
            return None
        frame_cap = min(cap, resolution.max_frame_pixels)
        return replace(resolution, max_pixels=min(cap, resolution.max_pixels), max_frame_pixels=frame_cap)
    return replace(resolution, max_frames=max(FRAMES_PER_PATCH, int(frames * SHRINK) // 2 * 2))


def to_raster(x: Tensor, grid: Grid, size: int) -> Tensor:
    """[...,N,d] in block order → [...,t,h,w,d]."""
    return rearrange(x, "... (t h w i j) d -> ... t (h i) (w j) d", t=grid[0], h=grid[1] // size, i=size, j=size)


def to_blocks(x: Tensor, size: int) -> Tensor:
    return rearrange(x, "... t (h i) (w j) d -> ... (t h w i j) d", i=size, j=size)


def in_blocks_of(x: Tensor, grid: Grid, size: int, new_size: int) -> Tensor:
    """[...,N,d], from one block order to another."""
    return x if size == new_size else to_blocks(to_raster(x, grid, size), new_size)


@dataclass
class Layout:
    """What a sample adds to a step, known without decoding.

    `tokens` may exceed the final count by a few digits, and by all that a plan leaves out.
    """

    sample: Sample
    views: list[View]
    grids: list[Grid]
    tokens: int
    visual: int
    supervised: int
    shortened: tuple[str, ...] = ()  # what it lost to the length limit: "resolution", "frames", "rounds"
    teacher: "Layout | None" = None  # the same rounds, as a teacher sees them


@dataclass
class Encoded:
    input_ids: Tensor  # [L]
    supervised: Tensor  # [L], bool
    types: Tensor  # [L]
    positions: Tensor  # [axes,L]: three for M-RoPE, or one
    patches: list[Tensor]  # for each media item, [N,P] uint8, in the order that its tower takes
    grids: list[Grid]
    kinds: list[Kind]
    timestamps: list[list[float]]  # for each video, the times that the prompt states
    plans: list[Plan] = field(default_factory=list)  # for each media item, where repeats are skipped

    @property
    def visual_tokens(self) -> int:
        return int((self.types != TEXT).sum())

    @property
    def computed(self) -> list[int]:
        """For each media item, how many patches the ViT computes."""
        return [int((plan.offsets == 0).sum()) for plan in self.plans] or [math.prod(grid) for grid in self.grids]


@dataclass
class Span:
    """A run of tokens of one type. Visual ones are `rows` × `columns` blocks."""

    ids: Sequence[int]
    supervised: bool = False
    type: int = TEXT
    columns: int = 0


def normalise(patches: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """uint8 [N,P], each a channel at a time, → float32, with the processor's arithmetic."""
    shift, scale = (torch.tensor(values, device=patches.device).view(3, 1) * 255 for values in (mean, std))
    return patches.unflatten(1, (3, -1)).float().sub_(shift).div_(scale).flatten(1)


def runs(encoded: Encoded, tokenizer: PreTrainedTokenizerFast) -> list[tuple[str, bool]]:
    """Pieces of text and whether each is supervised. A run of visual tokens is shown once, with its length."""
    tokens = zip(encoded.input_ids.tolist(), encoded.types.tolist(), encoded.supervised.tolist(), strict=True)
    pieces = []
    for (kind, supervised), run in groupby(tokens, lambda token: token[1:]):
        ids = [token[0] for token in run]
        text = tokenizer.decode(ids if kind == TEXT else ids[:1], clean_up_tokenization_spaces=False)
        pieces.append((text if kind == TEXT else f"{text}×{len(ids)}", supervised))
    return pieces


def marked(encoded: Encoded, tokenizer: PreTrainedTokenizerFast) -> Text:
    """Supervised text stands in ⟦ ⟧, so that the mark survives in a log file."""
    return Text.assemble(*((f"⟦{text}⟧", "bold green") if loss else text for text, loss in runs(encoded, tokenizer)))


def summary(encoded: Encoded, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    pieces = runs(encoded, tokenizer)
    return {
        "tokens": len(encoded.input_ids),
        "visual_tokens": encoded.visual_tokens,
        "supervised_tokens": int(encoded.supervised.sum()),
        "supervised": "".join(text for text, supervised in pieces if supervised),
        "grids": encoded.grids,
        "timestamps": [time for video in encoded.timestamps for time in video],
        "text": "".join(text for text, _ in pieces),
    }
