"""Arithmetic and memory of a model, from its shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from vlm_merger.model.merger import MergerSpec, build_mergers

Grid = tuple[int, int, int]  # patches along time, height and width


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

    @classmethod
    def of(cls, config: Any) -> "Shapes":
        vision = {name: getattr(config.vision_config, name) for name in VisionShapes.__dataclass_fields__}
        text = {name: getattr(config.text_config, name) for name in TextShapes.__dataclass_fields__}
        return cls(VisionShapes(**vision), TextShapes(**text), MergerSpec(**config.merger))

    def with_merger(self, merger: MergerSpec, size: int) -> "Shapes":
        return replace(self, vision=replace(self.vision, spatial_merge_size=size), merger=merger)

    @cached_property
    def merger_parameters(self) -> int:
        with torch.device("meta"):
            return sum(p.numel() for merger in build_mergers(self.merger, self.vision) for p in merger.parameters())

    @property
    def kv_bytes_per_token(self) -> int:
        """In 16 bits."""
        return 2 * 2 * self.text.num_hidden_layers * self.text.num_key_value_heads * self.text.head_dim

    def visual_tokens(self, grids: Sequence[Grid]) -> int:
        return sum(t * h * w for t, h, w in grids) // self.vision.spatial_merge_size**2

    def flops(self, grids: Sequence[Grid], tokens: int, logits: int) -> Flops:
        """One sample of `tokens` tokens, visual ones included, with logits at `logits` positions."""
        vision, text = self.vision, self.text
        d, patches = vision.hidden_size, sum(t * h * w for t, h, w in grids)
        per_patch = 6 * vision.patch_size**2 * d + vision.depth * (4 * d * d + 2 * d * vision.intermediate_size)
        pairs = sum(t * (h * w) ** 2 for t, h, w in grids)  # the ViT attends within a frame
        queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
        per_token = text.hidden_size * (2 * queries + 2 * keys + 3 * text.intermediate_size)
        return Flops(
            vision=2 * patches * per_patch + 4 * vision.depth * d * pairs,
            mergers=2 * self.visual_tokens(grids) * self.merger_parameters,
            layers=2 * tokens * text.num_hidden_layers * per_token,
            attention=2 * text.num_hidden_layers * queries * tokens**2,  # causal: half of the square
            head=2 * logits * text.hidden_size * text.vocab_size,
        )
