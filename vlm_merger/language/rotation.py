"""HoPE: rotary positions without the frequencies that turn less than twice in the training length."""

import math

import torch
from torch import Tensor

from vlm_merger.language.spec import AttentionSpec
from vlm_merger.model.ridge import solve_dtype


def frequencies(spec: AttentionSpec, like: Tensor) -> Tensor:
    """[e/2]. Not a buffer, which casting the model to bf16 would round."""
    pairs = torch.arange(spec.head_width // 2, dtype=solve_dtype(like), device=like.device)
    omega = spec.rope_theta ** (-2 * pairs / spec.head_width)
    return omega.where(omega >= 4 * math.pi / spec.train_length, 0)


def rotate(x: Tensor, positions: Tensor, omega: Tensor) -> Tensor:
    """x [Z,L,...,e], positions [L] → as x. Channel j pairs with j + e/2."""
    angles = (positions.unsqueeze(-1) * omega).view(len(positions), *[1] * (x.ndim - 3), len(omega))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
