"""Averaging a square of patches onto a square of another side, by area."""

import torch
from torch import Tensor


def area_weights(old: int, new: int, device: torch.device) -> Tensor:
    """[new,old]: the share of each new cell that each old one covers."""
    edges, cells = torch.arange(new + 1, device=device).unsqueeze(1) * (old / new), torch.arange(old, device=device)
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
