"""The ridge regression that turns a block of tokens into one."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .errors import UserError

MIN_NORM = 1e-6  # keeps an all-zero token harmless


def solve_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def initial_rho(floor: float, ridge: float) -> float:
    """The ρ at which floor + softplus ρ is `ridge`."""
    if not 0 < floor < ridge:
        raise UserError(f"Expected 0 < ridge_floor < ridge_init, got {floor} and {ridge}.")
    return math.log(math.expm1(ridge - floor))


class WithoutTF32:
    """The setting is the process's, so the first thread to enter turns TF32 off and the last to leave restores it."""

    def __init__(self, matmul: Any) -> None:
        self.matmul = matmul
        self.lock = threading.Lock()
        self.inside = 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                self.before = self.matmul.fp32_precision
                self.matmul.fp32_precision = "ieee"
            self.inside += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self.matmul.fp32_precision = self.before


ON_GPU = WithoutTF32(torch.backends.cuda.matmul)
ON_CPU = WithoutTF32(torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 products stay float32: no autocast, no TF32."""
    with ON_GPU if device.type == "cuda" else ON_CPU, torch.autocast(device.type, enabled=False):
        yield


def factorise(gram: Tensor, n: Tensor) -> Tensor:
    """gram = X D⁻¹ Xᵀ [B,T,T], n [B,T] → the Cholesky factor of A = gram + diag(n²)."""
    # A is positive definite by construction, and checking that would make the host wait for the device.
    return torch.linalg.cholesky_ex(gram + torch.diag_embed(n * n), check_errors=False).L


def solve(factor: Tensor, right: Tensor) -> Tensor:
    """factor [B,T,T], right [B,T] → A⁻¹ right [B,T]."""
    half = torch.linalg.solve_triangular(factor, right.unsqueeze(-1), upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).squeeze(-1)


def patch_weights(x: Tensor, v: Tensor, ridge: Tensor, unit_keys: bool = True) -> tuple[Tensor, Tensor]:
    """x [B,T,d], targets v [B,T], ridge D [d] → α = A⁻¹ (n ⊙ v) [B,T], and X D⁻¹ [B,T,d].

    n is ‖x‖ for unit keys and 1 for raw ones. Those need float64: beside their products, float32 would lose the 1.
    """
    with full_precision(x.device):
        tokens, v, ridge = (tensor.to(solve_dtype(x) if unit_keys else torch.float64) for tensor in (x, v, ridge))
        n = tokens.norm(dim=-1).clamp_min(MIN_NORM) if unit_keys else torch.ones_like(v)
        scaled = tokens / ridge
        return solve(factorise(scaled @ tokens.mT, n), n * v), scaled


def ridge_compress(x: Tensor, v: Tensor, ridge: Tensor, unit_keys: bool = True) -> Tensor:
    """x [B,T,d], targets v [B,T], ridge D [d] → argmin ‖Kh − v‖² + hᵀDh [B,d], where K is x with unit rows.

    K is never built, since h = D⁻¹ Xᵀ α.
    """
    alpha, scaled = patch_weights(x, v, ridge, unit_keys)
    with full_precision(x.device):
        return (alpha.unsqueeze(-2) @ scaled).squeeze(-2).to(x.dtype)
