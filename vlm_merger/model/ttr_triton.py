"""`FusedTTR` as four Triton kernels. A block is one 16-row tile, so T and the number of taps are at most 16."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .errors import UserError
from .ridge import MIN_NORM

try:  # or an export on the hub would not load without it
    import triton
    import triton.language as tl
except ImportError as error:
    raise UserError("ttr_kernel=triton needs Triton, which CUDA builds of torch bring.") from error

TILE = tl.constexpr(16)
WIDTH = tl.constexpr(128)  # channels at a time
ROWS = tl.constexpr(64)  # patches for a program of `taps_kernel`
GROUP = tl.constexpr(16)  # blocks for a program of `gradient_kernel`
FLOOR = tl.constexpr(MIN_NORM)


@triton.jit
def load_tile(pointer: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, d: tl.constexpr) -> tl.tensor:
    mask = live[:, None] & (columns < d)[None, :]
    return tl.load(pointer + rows[:, None] * d + columns[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def invert(matrix: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Gauss-Jordan in registers. The matrix is the identity plus a Gram matrix, so it needs no pivoting."""
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    for k in tl.static_range(T):
        pivot_row = tl.sum(tl.where(row == k, matrix, 0.0), 0)[None, :]
        pivot_column = tl.sum(tl.where(column == k, matrix, 0.0), 1)[:, None]
        pivot_row = tl.where(column == k, 1.0, pivot_row) / tl.sum(tl.where(column == k, pivot_row, 0.0))
        matrix = tl.where(row == k, pivot_row, tl.where(column == k, 0.0, matrix) - pivot_column * pivot_row)
    return matrix


@triton.jit
def taps_kernel(x: tl.tensor, U: tl.tensor, taps: tl.tensor, N: int, d: tl.constexpr, K: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tap = tl.arange(0, TILE)
    total = tl.zeros((ROWS, TILE), tl.float32)
    for start in range(0, d, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        X = load_tile(x, rows, rows < N, columns, d)
        weights = load_tile(U, tap, tap < K, columns, d)
        total += tl.dot(X, tl.trans(weights), input_precision="ieee")
    tl.store(taps + rows[:, None] * K + tap[None, :], total, (rows < N)[:, None] & (tap < K)[None, :])


@triton.jit
def forward_kernel(
    x: tl.tensor, taps: tl.tensor, table: tl.tensor, ridge: tl.tensor,
    h: tl.tensor, inverse: tl.tensor, saved: tl.tensor,
    N: int, d: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, TILE)
    rows = block * T + i
    live = i < T
    gram = tl.zeros((TILE, TILE), tl.float32)
    squares = tl.zeros((TILE,), tl.float32)
    for start in range(0, d, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        X = load_tile(x, rows, live, columns, d)
        scale = 1 / tl.load(ridge + columns, columns < d, other=1.0)
        gram += tl.dot(X * scale[None, :], tl.trans(X), input_precision="ieee")
        squares += tl.sum(X * X, 1)

    n = tl.maximum(tl.sqrt(squares), FLOOR)
    source = tl.load(table + rows[:, None] * K + i[None, :], live[:, None] & (i < K)[None, :], other=N)
    v = tl.sum(tl.load(taps + source * K + i[None, :], source < N, other=0.0), 1)
    outer = n[:, None] * n[None, :]
    A_inverse = invert(gram / outer + tl.where(i[:, None] == i[None, :], 1.0, 0.0), T) / outer
    alpha = tl.sum(A_inverse * (n * v)[None, :], 1)
    tl.store(inverse + rows[:, None] * T + i[None, :], A_inverse, live[:, None] & live[None, :])
    tl.store(saved + rows * 3, alpha, live)
    tl.store(saved + rows * 3 + 1, n, live)
    tl.store(saved + rows * 3 + 2, v, live)

    for start in range(0, d, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        summary = tl.sum(alpha[:, None] * load_tile(x, rows, live, columns, d), 0)
        tl.store(h + block * d + columns, summary / tl.load(ridge + columns, columns < d, other=1.0), columns < d)


@triton.jit
def beta_kernel(
    x: tl.tensor, grad_h: tl.tensor, ridge: tl.tensor, inverse: tl.tensor, saved: tl.tensor, scalars: tl.tensor,
    d: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, TILE)
    rows = block * T + i
    live = i < T
    projected = tl.zeros((TILE,), tl.float32)
    for start in range(0, d, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        g = tl.load(grad_h + block * d + columns, columns < d, other=0.0).to(tl.float32)
        g = g / tl.load(ridge + columns, columns < d, other=1.0)
        projected += tl.sum(load_tile(x, rows, live, columns, d) * g[None, :], 1)

    beta = tl.sum(load_tile(inverse, rows, live, i, T) * projected[None, :], 1)
    alpha = tl.load(saved + rows * 3, live, other=0.0)
    n = tl.load(saved + rows * 3 + 1, live, other=1.0)
    v = tl.load(saved + rows * 3 + 2, live, other=0.0)
    tl.store(scalars + rows * 3, beta, live)
    tl.store(scalars + rows * 3 + 1, n * beta, live)  # ∂v
    tl.store(scalars + rows * 3 + 2, tl.where(n > FLOOR, beta * (v / n - 2 * alpha), 0.0), live)  # ∂n / n


@triton.jit
def gradient_kernel(
    x: tl.tensor, grad_h: tl.tensor, U: tl.tensor, ridge: tl.tensor, table: tl.tensor,
    saved: tl.tensor, scalars: tl.tensor, grad_x: tl.tensor, partial: tl.tensor,
    N: int, d: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, TILE)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = columns < d
    weights = load_tile(U, i, i < K, columns, d)
    scale = 1 / tl.load(ridge + columns, inside, other=1.0)
    grad_U = tl.zeros((TILE, WIDTH), tl.float32)
    grad_ridge = tl.zeros((WIDTH,), tl.float32)
    for offset in range(GROUP):
        block = group * GROUP + offset
        rows = block * T + i
        live = (i < T) & (rows < N)
        X = load_tile(x, rows, live, columns, d)
        g = tl.load(grad_h + block * d + columns, inside & (block * T < N), other=0.0).to(tl.float32)
        alpha = tl.load(saved + rows * 3, live, other=0.0)[:, None]
        beta = tl.load(scalars + rows * 3, live, other=0.0)[:, None]
        radial = tl.load(scalars + rows * 3 + 2, live, other=0.0)[:, None]
        reader = tl.load(table + rows[:, None] * K + (K - 1 - i)[None, :], live[:, None] & (i < K)[None, :], other=N)
        grad_taps = tl.load(scalars + reader * 3 + 1, reader < N, other=0.0)

        h = tl.sum(alpha * X, 0) * scale
        e = (g - tl.sum(beta * X, 0)) * scale
        result = alpha * e[None, :] - beta * h[None, :] + radial * X
        result += tl.dot(grad_taps, weights, input_precision="ieee")
        tl.store(grad_x + rows[:, None] * d + columns[None, :], result, live[:, None] & inside[None, :])
        grad_U += tl.dot(tl.trans(grad_taps), X, input_precision="ieee")
        grad_ridge -= h * e

    # Partial sums, not atomics: the result must not depend on the order in which programs finish.
    first = partial + group * (K + 1) * d
    tl.store(first + i[:, None] * d + columns[None, :], grad_U, (i < K)[:, None] & inside[None, :])
    tl.store(first + K * d + columns, grad_ridge, inside)


class TritonTTR(torch.autograd.Function):
    """x [B,T,d], U [k,d], ridge [d], table [N,k] → h [B,d]. All are contiguous; U and ridge are float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, U: Tensor, ridge: Tensor, table: Tensor) -> Tensor:
        B, T, d = x.shape
        N, K = table.shape
        if TILE.value < T:
            raise UserError(f"The Triton kernels take blocks of up to 4×4 patches, not {T}. Use ttr_kernel=fused.")
        taps = U.new_empty(N, K)
        inverse = U.new_empty(N, T)
        saved = U.new_empty(N, 3)
        h = x.new_empty(B, d)
        taps_kernel[(triton.cdiv(N, ROWS.value),)](x, U, taps, N, d, K)
        forward_kernel[(B,)](x, taps, table, ridge, h, inverse, saved, N, d, T, K)
        ctx.save_for_backward(x, U, ridge, table, inverse, saved)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_h: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, U, ridge, table, inverse, saved = ctx.saved_tensors
        B, T, d = x.shape
        N, K = table.shape
        grad_h = grad_h.contiguous()
        groups = triton.cdiv(B, GROUP.value)
        scalars = U.new_empty(N, 3)
        grad_x = torch.empty_like(x)
        partial = U.new_empty(groups, K + 1, d)
        beta_kernel[(B,)](x, grad_h, ridge, inverse, saved, scalars, d, T)
        grid = (groups, triton.cdiv(d, WIDTH.value))
        gradient_kernel[grid](x, grad_h, U, ridge, table, saved, scalars, grad_x, partial, N, d, T, K)
        total = partial.sum(0)
        return grad_x, total[:K], total[K], None
