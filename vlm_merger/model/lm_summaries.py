"""Sparse attention's settings, and the summaries of a block's keys and values.

Each takes blocks [B,C,S,d], their last tokens' retrieval queries r [Z,C,h,e] and their keys k [Z,C,S,e], where Z counts
the KV groups of all B sequences and h a group's heads. It gives summaries [B,C,d] and a bias [Z,C,h] for the scores.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import UserError
from .ridge import full_precision, initial_rho, ridge_compress, solve_dtype

KINDS = ("full", "window", "mean", "concat", "attention", "ttr", "ttr_conv")
INITIAL_STD = 0.02
TAPS = 5


@dataclass(frozen=True)
class AttentionSpec:
    """The defaults are the paper's 345M model. All kinds but `full` and `window` name the summary of a block."""

    kind: str = "ttr_conv"
    width: int = 1024
    heads: int = 16
    kv_heads: int = 2
    head_width: int = 64
    block: int = 64
    window: int = 512  # the least that a query sees; it reaches back to the start of a block
    top_k: int = 32
    sink: bool = True
    calibration_rank: int = 64
    rotate_summaries: bool = True
    ridge_floor: float = 0.01
    ridge_init: float = 0.1
    rope_theta: float = 10_000.0
    train_length: int = 8192

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UserError(f"Unknown attention {self.kind!r}. Choose from {', '.join(KINDS)}.")
        if self.kv_heads < 1 or self.heads % self.kv_heads or self.head_width % 2:
            raise UserError("kv_heads must divide heads, and head_width must be even.")
        if self.block < 2 or self.window < 1 or self.top_k < 0:
            raise UserError("Expected block ≥ 2, window ≥ 1 and top_k ≥ 0.")

    @property
    def retrieves(self) -> bool:
        return self.kind not in ("full", "window")

    def far_blocks(self, position: int) -> int:
        """How many blocks lie before this position's window."""
        return max(0, (position - self.window + 1) // self.block)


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


class BlockSummary(nn.Module):
    def summarise(self, blocks: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, blocks: Tensor, r: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.summarise(blocks), r.new_zeros(r.shape[:-1])


class MeanSummary(BlockSummary):
    def summarise(self, blocks: Tensor) -> Tensor:
        return blocks.mean(-2)


class ConcatSummary(BlockSummary):
    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.proj = nn.Linear(spec.block * spec.width, spec.width, bias=False)

    def summarise(self, blocks: Tensor) -> Tensor:
        return self.proj(blocks.flatten(-2))


class AttentionSummary(nn.Module):
    """The last token reads the others. The bias is the entropy of its attention."""

    def forward(self, blocks: Tensor, r: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        log_pi = (r @ k[:, :, :-1].mT / r.shape[-1] ** 0.5).log_softmax(-1, dtype=solve_dtype(r))
        pi = log_pi.exp()
        weights = pi.unflatten(0, (len(blocks), -1)).mean((1, 3)).unsqueeze(2).to(blocks.dtype)  # [B,C,1,S−1]
        return (weights @ blocks[:, :, :-1]).squeeze(-2), -(pi * log_pi).sum(-1).to(r.dtype)


class RegressionSummary(BlockSummary):
    """TTR. The convolution is zero-padded inside each block, so a summary never sees a later token."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.floor = spec.ridge_floor
        self.initial_rho = initial_rho(spec.ridge_floor, spec.ridge_init)
        self.value_weight = nn.Parameter(torch.empty(spec.width))
        self.ridge_rho = nn.Parameter(torch.empty(spec.width))
        self.value_conv_weight = nn.Parameter(torch.empty(spec.width, 1, TAPS)) if spec.kind == "ttr_conv" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.value_weight, std=INITIAL_STD)
        nn.init.constant_(self.ridge_rho, self.initial_rho)
        if self.value_conv_weight is not None:
            nn.init.dirac_(self.value_conv_weight, groups=len(self.value_conv_weight))

    def summarise(self, blocks: Tensor) -> Tensor:
        with full_precision(blocks.device):
            X = blocks.flatten(0, 1).to(solve_dtype(blocks))
            a = self.value_weight.to(X.dtype)
            ridge = self.floor + F.softplus(self.ridge_rho.to(X.dtype))
            if self.value_conv_weight is None:
                v = X @ a
            else:  # a folds into the taps
                taps = F.pad(X @ (a.unsqueeze(1) * self.value_conv_weight.squeeze(1)), (0, 0, TAPS // 2, TAPS // 2))
                v = taps.unfold(1, TAPS, 1).diagonal(dim1=-2, dim2=-1).sum(-1)
        return ridge_compress(X, v, ridge).unflatten(0, blocks.shape[:2]).to(blocks.dtype)


def build_summary(spec: AttentionSpec) -> nn.Module:
    match spec.kind:
        case "mean":
            return MeanSummary()
        case "concat":
            return ConcatSummary(spec)
        case "attention":
            return AttentionSummary()
    return RegressionSummary(spec)
