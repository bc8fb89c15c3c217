"""Attention pooling, as in Molmo: a block's mean is the query, and its patches are the keys and values."""

import math

from torch import Tensor, nn

from .errors import UserError


class AttentionPool(nn.Module):
    elastic = True

    def __init__(self, dim: int, size: int, heads: int | None = None) -> None:
        super().__init__()
        self.size = size
        self.heads = math.gcd(dim, 16) if heads is None else heads
        if not isinstance(self.heads, int) or self.heads < 1 or dim % self.heads:
            raise UserError(f"heads must divide the ViT's width of {dim}, and {heads} does not.")
        self.query, self.value, self.out = (nn.Linear(dim, dim) for _ in range(3))
        self.key = nn.Linear(dim, dim, bias=False)  # the softmax would cancel a bias

    def by_head(self, x: Tensor) -> Tensor:
        """[B,T,d] → [B,heads,T,d/heads]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor, grid_thw: Tensor, size: int | None = None) -> Tensor:
        """x [N,d] → [B,d]."""
        blocks = x.unflatten(0, (-1, (size or self.size) ** 2))
        q = self.by_head(self.query(blocks.mean(1, keepdim=True)))
        k = self.by_head(self.key(blocks))
        v = self.by_head(self.value(blocks))
        # Not sdpa: some of its GPU kernels take at most 65,535 rows in a batch, and a video may have more blocks.
        weights = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        return self.out((weights @ v).flatten(1))
