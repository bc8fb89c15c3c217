"""SmolVLM's merger, which transformers calls the connector: from a tile's patches to its tokens."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import folded, tiles_in_blocks
from .merger import Merger, MergerSpec


class LinearMerger(nn.Module):
    """The stock connector, under its tensor's name: a block's patches side by side, through one linear."""

    def __init__(self, spec: MergerSpec, dim: int, size: int, out_dim: int) -> None:
        super().__init__()
        self.size = size
        self.width = dim * size * size
        linear = nn.Linear(self.width, out_dim, bias=False)
        if spec.projector_init != "torch":
            nn.init.normal_(linear.weight, std=self.width**-0.5)
        self.modality_projection = nn.Sequential(OrderedDict(proj=linear))

    def forward(self, x: Tensor, grid_thw: Tensor | None = None, size: int | None = None) -> Tensor:
        """As `Merger`."""
        return x if grid_thw is None else self.modality_projection(x.reshape(-1, self.width))

    @torch.no_grad()
    def inherit(self, stock: "LinearMerger") -> None:
        weight = folded(stock.get_parameter("modality_projection.proj.weight"), self.size, stock.size)
        self.load_state_dict({"modality_projection.proj.weight": weight})


def is_linear(spec: MergerSpec) -> bool:
    """With a projector's width, `mlp` has two layers here too."""
    return spec.concatenates and spec.projector_width is None


def build_mlp(spec: MergerSpec, dim: int, size: int, out_dim: int) -> LinearMerger | Merger:
    return LinearMerger(spec, dim, size, out_dim) if is_linear(spec) else Merger(spec, dim, size, out_dim, False)


def build_connector(spec: MergerSpec, dim: int, size: int, out_dim: int) -> nn.Module:
    if spec.concatenates:
        return build_mlp(spec, dim, size, out_dim)
    stock = build_mlp(spec.stock_spec, dim, spec.stock["size"], out_dim) if spec.stock else None
    if spec.selector:
        return spec.selector(stock or LinearMerger(spec, dim, 4, out_dim), size)
    return Merger(spec, dim, size, out_dim, False, stock)


def connector_of(spec: MergerSpec, config: Any) -> nn.Module:
    """With the widths and the block size of a SmolVLM's config."""
    return build_connector(spec, config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size)


def tile_tokens(connector: nn.Module, features: Tensor, size: int) -> Tensor:
    """[tiles,s²,d] → [tiles,B,out]. Each tile is an item, as no engine says which tiles are one picture's."""
    tiles = len(features)
    side = math.isqrt(features.shape[1])
    order = 1 if getattr(connector, "takes_rows", False) else size
    x, side = tiles_in_blocks(features.unflatten(1, (side, side)), order)
    grid_thw = torch.tensor([[1, side, side]] * tiles, device=x.device)
    return connector(x, grid_thw, size).unflatten(0, (tiles, -1))
