"""Arithmetic and memory of a model, from its shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from vlm_merger.data.encoding import Grid, View, view_of
from vlm_merger.data.sample import Media
from vlm_merger.model.folding import Folding
from vlm_merger.model.merger import MergerSpec, build_mergers
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution, count_tokens


@dataclass(frozen=True)
class VisionShapes:
    """The defaults are Qwen3-VL-4B's; the names are its config's."""

    depth: int = 24
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_heads: int = 16
    patch_size: int = 16
    spatial_merge_size: int = 2
    out_hidden_size: int = 2560
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: Sequence[int] = (5, 11, 17)


@dataclass(frozen=True)
class TextShapes:
    hidden_size: int = 2560
    intermediate_size: int = 9728
    num_hidden_layers: int = 36
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151_936
    max_position_embeddings: int = 262_144


@dataclass(frozen=True)
class Layers:
    """The LM's layers together. With experts, `TextShapes.intermediate_size` is that of those which a token meets."""

    weights: int  # the multiply-adds of one token, without attention's scores
    attention: int  # how many of the layers keep keys and values
    index_width: int = 0  # what else each of those caches for a token
    state_bytes: int = 0  # what the others keep for a sequence of any length
    extra_activations: int = 0  # bytes that a mean layer keeps for a token's backward pass, beyond a plain layer's


@dataclass(frozen=True)
class Flops:
    """A multiply-add counts as two. Norms, activations and the T×T solve are left out."""

    vision: float
    mergers: float
    layers: float  # the LM's matrices
    attention: float
    head: float

    @property
    def forward(self) -> float:
        return self.vision + self.mergers + self.layers + self.attention + self.head

    def training(self, llm_trains: bool, vision_trains: bool) -> float:
        """Forward and backward, without recomputation. A frozen LM passes gradients on but takes none itself."""
        language = (self.layers + self.head) * (3 if llm_trains else 2) + 3 * self.attention
        return self.vision * (3 if vision_trains else 1) + 3 * self.mergers + language


@dataclass(frozen=True)
class Shapes:
    vision: VisionShapes = VisionShapes()
    text: TextShapes = TextShapes()
    merger: MergerSpec = MergerSpec()  # noqa: RUF009 (frozen)
    unusual_layers: Layers | None = None  # where they are not all plain attention and one MLP
    stock_size: int = 2  # of the family's own blocks

    frames_per_patch: ClassVar[int] = FRAMES_PER_PATCH
    rotary_vit: ClassVar[bool] = True  # then the keys of repeated patches differ, and each is attended to
    tiled: ClassVar[bool] = False  # whether the ViT takes pictures of one size only

    def view(self, media: Media, resolution: Resolution) -> View:
        return view_of(media, resolution, self.vision.patch_size * self.vision.spatial_merge_size)

    def patches_per_token(self, resolution: Resolution) -> float:
        return self.vision.spatial_merge_size**2

    @cached_property
    def layers(self) -> Layers:
        text = self.text
        queries = text.num_attention_heads * text.head_dim
        keys = text.num_key_value_heads * text.head_dim
        per_token = text.hidden_size * (2 * queries + 2 * keys + 3 * text.intermediate_size)
        return self.unusual_layers or Layers(text.num_hidden_layers * per_token, text.num_hidden_layers)

    def with_merger(self, merger: MergerSpec, size: int) -> "Shapes":
        return replace(self, vision=replace(self.vision, spatial_merge_size=size), merger=merger)

    @cached_property
    def merger_parameters(self) -> int:
        with torch.device("meta"):
            return sum(p.numel() for merger in build_mergers(self.merger, self.vision) for p in merger.parameters())

    @property
    def kv_bytes_per_token(self) -> int:
        """In 16 bits."""
        keys = self.text.num_key_value_heads * self.text.head_dim
        return 2 * self.layers.attention * (2 * keys + self.layers.index_width)

    def visual_tokens(self, grids: Sequence[Grid]) -> int:
        return sum(count_tokens(grid, self.vision.spatial_merge_size) for grid in grids)

    def vit_flops(self, grids: Sequence[Grid], offsets: Tensor | None = None) -> int:
        """With every patch, or under a plan's `offsets` [N]."""
        vision = self.vision
        d = vision.hidden_size
        computed = patches = sum(t * h * w for t, h, w in grids)
        pairs = sum(t * (h * w) ** 2 for t, h, w in grids)  # the ViT attends within a frame or tile
        if offsets is not None:
            folding = Folding(offsets, offsets.new_tensor(grids))
            computed, pairs = len(folding.computed), folding.pairs(self.rotary_vit)
        pixels = 3 * self.frames_per_patch * vision.patch_size**2
        per_patch = vision.depth * (4 * d * d + 2 * d * vision.intermediate_size)
        return 2 * (patches * pixels * d + computed * per_patch) + 4 * vision.depth * d * pairs

    def flops(self, grids: Sequence[Grid], tokens: int, logits: int, offsets: Tensor | None = None) -> Flops:
        """One sample of `tokens` tokens, visual ones included, with logits at `logits` positions."""
        text = self.text
        queries = text.num_attention_heads * text.head_dim
        return Flops(
            vision=self.vit_flops(grids, offsets),
            mergers=2 * self.visual_tokens(grids) * self.merger_parameters,
            layers=2 * tokens * self.layers.weights,
            attention=2 * self.layers.attention * queries * tokens**2,  # causal: half of the square
            head=2 * logits * text.hidden_size * text.vocab_size,
        )
