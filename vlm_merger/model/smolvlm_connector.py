"""From a tile's patches to its tokens."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from .errors import UserError
from .merger import DROP, Merger, MergerSpec, area_weights, folded


class LinearMerger(nn.Module):
    """The stock connector, under its tensor's name: a block's patches side by side, through one linear."""

    def __init__(self, spec: MergerSpec, dim: int, size: int, out_dim: int) -> None:
        super().__init__()
        self.size, self.width = size, dim * size * size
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


class DropMerger(nn.Module):
    """The stock connector, of whose tokens a tile keeps those that lie farthest from their mean, in their order."""

    def __init__(self, stock: LinearMerger | Merger, size: int) -> None:
        super().__init__()
        self.stock, self.size = stock, size

    def forward(self, x: Tensor, grid_thw: Tensor | None = None, size: int | None = None) -> Tensor:
        """x [N,d], row by row → [B,out], as many as blocks of this size would give."""
        if grid_thw is None:
            return x
        side = int(grid_thw[0, 1])
        tiles = x.unflatten(0, (-1, side, side))
        tokens = self.stock(tiles_in_blocks(tiles, self.stock.size)[0], grid_thw).unflatten(0, (len(tiles), -1))
        plain = tokens.detach().float()
        distances = (plain - plain.mean(1, keepdim=True)).norm(dim=-1)
        # A stable order, since blank parts can tie.
        kept = distances.argsort(dim=1, descending=True, stable=True)[:, : (side // (size or self.size)) ** 2]
        return tokens.take_along_dim(kept.sort().values.unsqueeze(-1), 1).flatten(0, 1)

    def inherit(self, stock: nn.Module) -> None:
        self.stock.load_state_dict(stock.state_dict())


def block_order(connector: nn.Module, size: int) -> int:
    """The side of the blocks in whose order a connector takes its patches."""
    return 1 if isinstance(connector, DropMerger) else size


def is_linear(spec: MergerSpec) -> bool:
    """With a projector's width, `mlp` has two layers here too."""
    return spec.kind == "mlp" and spec.projector_width is None


def build_mlp(spec: MergerSpec, dim: int, size: int, out_dim: int) -> LinearMerger | Merger:
    return LinearMerger(spec, dim, size, out_dim) if is_linear(spec) else Merger(spec, dim, size, out_dim, False)


def build_connector(spec: MergerSpec, dim: int, size: int, out_dim: int) -> nn.Module:
    if spec.kind == "mlp":
        return build_mlp(spec, dim, size, out_dim)
    stock = build_mlp(spec.stock_spec, dim, spec.stock["size"], out_dim) if spec.stock else None
    if spec.kind == DROP:
        return DropMerger(stock or LinearMerger(spec, dim, 4, out_dim), size)
    return Merger(spec, dim, size, out_dim, False, stock)


def tiles_in_blocks(x: Tensor, size: int) -> tuple[Tensor, int]:
    """x [tiles,s,s,d] → [N,d] in block order, and a tile's new side.

    Where the blocks do not fill a tile, its patches are first averaged, by area, onto the largest grid that they fill.
    """
    tiles, side, _, width = x.shape
    if not (blocks := side // size):
        raise UserError(f"A block of {size}×{size} is larger than a tile of {side}×{side} patches.")
    if side % size:
        weights = area_weights(side, blocks * size, x.device).to(x.dtype)
        x = weights @ (weights @ x.flatten(2)).unflatten(2, (side, width))
    return x.reshape(tiles, blocks, size, blocks, size, width).transpose(2, 3).reshape(-1, width), blocks * size


def tile_tokens(connector: nn.Module, features: Tensor, size: int) -> Tensor:
    """[tiles,s²,d] → [tiles,B,out]. Each tile is an item, as no engine says which tiles are one picture's."""
    tiles, side = len(features), math.isqrt(features.shape[1])
    x, side = tiles_in_blocks(features.unflatten(1, (side, side)), block_order(connector, size))
    grid_thw = torch.tensor([[1, side, side]] * tiles, device=x.device)
    return connector(x, grid_thw, size).unflatten(0, (tiles, -1))
