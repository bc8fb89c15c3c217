"""A block of hidden states becomes one vector, from which its retrieval key is made.

Each takes blocks [B,C,S,d], their last tokens' retrieval queries r [Z,C,h,e] and their keys k [Z,C,S,e], where Z counts
the KV groups of all B sequences and h a group's heads. It gives summaries [B,C,d] and a bias [Z,C,h] for the scores.
"""

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor, nn

from vlm_merger.language.spec import AttentionSpec
from vlm_merger.model.ridge import full_precision, initial_rho, ridge_compress, solve_dtype

INITIAL_STD = 0.02
TAPS = 5


class Summary(nn.Module):
    def summarise(self, blocks: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, blocks: Tensor, r: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.summarise(blocks), r.new_zeros(r.shape[:-1])


class Mean(Summary):
    def summarise(self, blocks: Tensor) -> Tensor:
        return blocks.mean(-2)


class Concat(Summary):
    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.proj = nn.Linear(spec.block * spec.width, spec.width, bias=False)

    def summarise(self, blocks: Tensor) -> Tensor:
        return self.proj(blocks.flatten(-2))


class AttentionPool(nn.Module):
    """The last token reads the others. The bias is the entropy of its attention."""

    def forward(self, blocks: Tensor, r: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        log_pi = (r @ k[:, :, :-1].mT / r.shape[-1] ** 0.5).log_softmax(-1, dtype=solve_dtype(r))
        pi = log_pi.exp()
        weights = reduce(pi, "(b g) c h s -> b c 1 s", "mean", b=len(blocks)).to(blocks.dtype)
        return (weights @ blocks[:, :, :-1]).squeeze(-2), -(pi * log_pi).sum(-1).to(r.dtype)


class Regression(Summary):
    """TTR. The convolution is zero-padded inside each block, so a summary never sees a later token."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.floor, self.initial_rho = spec.ridge_floor, initial_rho(spec.ridge_floor, spec.ridge_init)
        self.value_weight, self.ridge_rho = nn.Parameter(torch.empty(spec.width)), nn.Parameter(torch.empty(spec.width))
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
            a, ridge = self.value_weight.to(X.dtype), self.floor + F.softplus(self.ridge_rho.to(X.dtype))
            if self.value_conv_weight is None:
                v = X @ a
            else:  # a folds into the taps
                taps = F.pad(X @ (a.unsqueeze(1) * self.value_conv_weight.squeeze(1)), (0, 0, TAPS // 2, TAPS // 2))
                v = taps.unfold(1, TAPS, 1).diagonal(dim1=-2, dim2=-1).sum(-1)
        return ridge_compress(X, v, ridge).unflatten(0, blocks.shape[:2]).to(blocks.dtype)


def build_summary(spec: AttentionSpec) -> nn.Module:
    match spec.kind:
        case "mean":
            return Mean()
        case "concat":
            return Concat(spec)
        case "attention":
            return AttentionPool()
    return Regression(spec)
