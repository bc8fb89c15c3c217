"""Regrouping pixels and patches, above all from blocks of one size to those of another."""

import math

import numpy as np
import torch
from torch import Tensor

from .errors import UserError


def channels_first(frame: np.ndarray) -> Tensor:
    """[H,W,3] → [3,H,W]."""
    return torch.from_numpy(np.ascontiguousarray(frame)).permute(2, 0, 1)


def area_weights(old: int, new: int, device: torch.device) -> Tensor:
    """[new,old]: the fraction of each new cell that each old one covers."""
    edges = torch.arange(new + 1, device=device).unsqueeze(1) * (old / new)
    cells = torch.arange(old, device=device)
    return (edges[1:].minimum(cells + 1) - edges[:-1].maximum(cells)).clamp_min(0) * (new / old)


def block_weights(old: int, new: int, device: torch.device) -> Tensor:
    """[new²,old²]: the same for a block's patches, row by row."""
    along = area_weights(old, new, device)
    return torch.kron(along, along)


def resampled(x: Tensor, old: int, new: int) -> Tensor:
    """Blocks of old×old patches [B·old²,d] → blocks of new×new, [B·new²,d]."""
    if old == new:
        return x
    return (block_weights(old, new, x.device).to(x.dtype) @ x.unflatten(0, (-1, old**2))).flatten(0, 1)


def folded(weight: Tensor, old: int, new: int) -> Tensor:
    """A linear's weight [out,new²·d] for `resampled` blocks → [out,old²·d], which takes the blocks as they come."""
    return (block_weights(old, new, weight.device).T @ weight.float().unflatten(1, (new**2, -1))).flatten(1)


def tiles_in_blocks(x: Tensor, size: int) -> tuple[Tensor, int]:
    """x [tiles,s,s,d] → [N,d] in block order, and a tile's new side.

    Where the blocks do not fill a tile, its patches are first averaged, by area, onto the largest grid that they fill.
    """
    tiles, side, _, width = x.shape
    blocks = side // size
    if not blocks:
        raise UserError(f"A block of {size}×{size} is larger than a tile of {side}×{side} patches.")
    if side % size:
        weights = area_weights(side, blocks * size, x.device).to(x.dtype)
        x = weights @ (weights @ x.flatten(2)).unflatten(2, (side, width))
    return x.reshape(tiles, blocks, size, blocks, size, width).transpose(2, 3).reshape(-1, width), blocks * size


def in_patches(blocks_thw: Tensor, size: int) -> Tensor:
    """Grids that count blocks → grids that count patches, [items,3]."""
    return blocks_thw * blocks_thw.new_tensor([1, size, size])


def to_elastic(patches: Tensor, grid_thw: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Patches [N,P] and their grids → an elastic Qwen's inputs: blocks [B,T,P], and grids that count blocks.

    Their shape tells the block size. So the model has no size to set, and cannot disagree with its processor.
    """
    return patches.unflatten(0, (-1, size**2)), grid_thw // grid_thw.new_tensor([1, size, size])


def from_elastic(blocks: Tensor, blocks_thw: Tensor) -> tuple[Tensor, Tensor, int]:
    """The inverse of `to_elastic`."""
    size = math.isqrt(blocks.shape[1])
    return blocks.flatten(0, 1), in_patches(blocks_thw, size), size
