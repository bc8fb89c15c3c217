"""Qwen3-VL's ViT with our mergers in its four places."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3_vl.modeling_qwen3_vl import (
    Qwen3VLVisionModel,
    Qwen3VLVisionRotaryEmbedding,
)

from .merger import Merger, MergerSpec, build_mergers


class PatchProjection(nn.Conv3d):
    """The kernel covers exactly one patch, so the convolution is a linear, which is several times faster."""

    def forward(self, patches: Tensor) -> Tensor:
        """[N,3,2,p,p] → [N,d]."""
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class NoRotation(nn.Module):
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosine and sine of zero, [N,1] each."""
        return x.new_ones(len(x), 1), x.new_zeros(len(x), 1)


class Tower(Qwen3VLVisionModel):
    def __init__(self, config: Any, spec: MergerSpec, rope: bool) -> None:
        super().__init__(config)
        stock = self.patch_embed.proj
        self.patch_embed.proj = PatchProjection(stock.in_channels, stock.out_channels, stock.kernel_size, stock.stride)
        self.merger, *deepstack = build_mergers(spec, config)
        self.deepstack_merger_list = nn.ModuleList(deepstack)
        for name, child in list(self.named_children()):  # its name differs between transformers releases
            if not rope and isinstance(child, Qwen3VLVisionRotaryEmbedding):
                setattr(self, name, NoRotation())
        for merger in self.mergers:
            for module in merger.modules():
                module._is_hf_initialized = True  # type: ignore[assignment]  # keeps the mergers' own initial values

    @property
    def mergers(self) -> list[Merger]:
        return [self.merger, *self.deepstack_merger_list]  # type: ignore[list-item]

    def unmerged(self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        """The ViT alone: as `forward`, but the features are the mergers' inputs, [N,d]."""
        return super().forward(hidden_states, grid_thw, return_dict=True, **kwargs)

    def forward(self, hidden_states: Tensor, grid_thw: Tensor, mergers: Any = None, **kwargs: Any) -> Any:
        """Patches [N, 3·2·p²], grid_thw [images,3] → `pooler_output` and each of `deepstack_features`, [B,out].

        `mergers` take the place of its own.
        """
        kwargs.pop("return_dict", None)
        output, mergers = self.unmerged(hidden_states, grid_thw, **kwargs), mergers or self.mergers
        grid_thw = grid_thw.to(output.pooler_output.device)
        share = getattr(mergers[0].compressor, "shared_inputs", None)
        shared = share(grid_thw, len(hidden_states)) if share else {}
        features = [output.pooler_output, *output.deepstack_features]
        merged = [merger(x, grid_thw, **shared) for merger, x in zip(mergers, features, strict=True)]
        output.pooler_output, output.deepstack_features = merged[0], merged[1:]
        return output

    @contextmanager
    def at(self, size: int) -> Iterator[None]:
        """Meanwhile, patches come in blocks of this size."""

        def resize(size: int) -> None:
            self.spatial_merge_size = self.config.spatial_merge_size = size
            for merger in self.mergers:
                if getattr(merger.compressor, "elastic", False):
                    merger.compressor.size = size  # type: ignore[assignment]

        usual = self.spatial_merge_size
        resize(size)
        try:
            yield
        finally:
            resize(usual)
