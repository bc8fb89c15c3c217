"""TTR as one autograd function with a closed-form backward. docs/method.md derives it.

It keeps the input and one T×T factor a block. On a CPU it walks the blocks in pieces that stay in the cache.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .neighbours import spread_to_taps, sum_taps
from .ridge import MIN_NORM, factorise, full_precision, solve

CPU_PIECE = 2**19  # elements of x


def pieces(x: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """x [B,T,d] → slices of B, each with a copy of its blocks that the caller may overwrite."""
    step = max(1, CPU_PIECE // x[0].numel()) if x.device.type == "cpu" else len(x)
    buffer = torch.empty_like(x[:step], dtype=dtype)
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        yield part, buffer[: len(x) - start].copy_(x[part])


class FusedTTR(torch.autograd.Function):
    """x [B,T,d], U [k,d], ridge [d], table [N,k] → h [B,d]. U and ridge come in the dtype of the solve."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, U: Tensor, ridge: Tensor, table: Tensor) -> Tensor:
        B, T, d = x.shape
        with full_precision(x.device):
            gram = U.new_empty(B, T, T)
            n = U.new_empty(B, T)
            taps = U.new_empty(B, T, len(U))
            root = ridge.rsqrt()
            for part, X in pieces(x, U.dtype):
                torch.linalg.vector_norm(X, dim=-1, out=n[part])
                torch.matmul(X, U.T, out=taps[part])
                X *= root
                torch.bmm(X, X.mT, out=gram[part])

            n.clamp_min_(MIN_NORM)
            v = sum_taps(taps.view(B * T, -1), table).view(B, T)
            factor = factorise(gram, n)
            alpha = solve(factor, n * v)

            h = x.new_empty(B, d)
            for part, X in pieces(x, U.dtype):
                h[part] = torch.bmm(alpha[part, None], X).squeeze(1).div_(ridge)
        ctx.save_for_backward(x, U, ridge, table, factor, n, v, alpha)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_h: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, U, ridge, table, factor, n, v, alpha = ctx.saved_tensors
        B, T, d = x.shape
        with full_precision(x.device):
            projected = torch.empty_like(n)
            for part, X in pieces(x, U.dtype):
                torch.bmm((grad_h[part] / ridge).unsqueeze(1), X.mT, out=projected[part, None])

            beta = solve(factor, projected)
            grad_taps = spread_to_taps((n * beta).flatten(), table).view(B, T, -1)
            radial = (beta * (v / n - 2 * alpha)).where(n > MIN_NORM, 0).unsqueeze(-1)  # ∂n / n
            weights = torch.stack([alpha, -beta], dim=1)
            swapped = weights.flip(1).mT.contiguous()

            grad_x = torch.empty_like(x)
            grad_U = torch.zeros_like(U)
            grad_ridge = torch.zeros_like(ridge)
            for part, X in pieces(x, U.dtype):
                pair = torch.bmm(weights[part], X)
                pair[:, 1] += grad_h[part]
                pair /= ridge  # now h and D⁻¹e
                grad_ridge -= (pair[:, 0] * pair[:, 1]).sum(0)
                flat = X.view(-1, d)
                flat_taps = grad_taps[part].flatten(0, 1)
                grad_U.addmm_(flat_taps.T, flat)
                X.mul_(radial[part]).baddbmm_(swapped[part], pair)
                flat.addmm_(flat_taps, U)
                grad_x[part] = X
        return grad_x, grad_U, grad_ridge, None
