"""Running a ViT on the patches that a plan computes.

The result is the stock ViT's if, before every block, each patch were replaced by its stand-in. So a computed patch
still attends to a whole frame, but only computed patches pass through the linears.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_vl.modeling_qwen3_vl import rotate_half


class Frame(NamedTuple):
    """A frame or a tile. n counts the computed patches of all frames."""

    patches: slice  # among N
    queries: slice  # among n: its own computed patches
    stand_ins: Tensor  # [H·W] among n
    distinct: Tensor  # the same, each once
    weights: Tensor | None  # [1,1,1,distinct] the log of how many patches each stands for, unless that is one


class Folding:
    def __init__(self, offsets: Tensor, grid_thw: Tensor) -> None:
        """offsets [N], grid_thw [items,3]."""
        is_computed = offsets == 0
        self.computed = is_computed.nonzero().squeeze(1)  # [n] among N
        source = torch.arange(len(offsets), device=offsets.device) + offsets
        self.stand_ins = (is_computed.cumsum(0) - 1)[source]  # [N] among n

        self.frames = []
        start = done = 0
        for area in (grid_thw[:, 1] * grid_thw[:, 2]).repeat_interleave(grid_thw[:, 0]).tolist():
            patches = slice(start, start + area)
            count = int(is_computed[patches].sum())
            distinct, repeats = self.stand_ins[patches].unique(return_counts=True)
            weights = repeats.log().view(1, 1, 1, -1) if len(distinct) < area else None
            if count:
                self.frames.append(
                    Frame(patches, slice(done, done + count), self.stand_ins[patches], distinct, weights)
                )
            start, done = start + area, done + count

    def pairs(self, rotary: bool) -> int:
        """Of a query and a key, in one block."""
        keys = [len(frame.stand_ins if rotary else frame.distinct) for frame in self.frames]
        return sum((frame.queries.stop - frame.queries.start) * n for frame, n in zip(self.frames, keys, strict=True))

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[n,heads,e] each → [n,d]. Equal keys are attended to once, with the weight of all."""
        found = []
        for frame in self.frames:
            weights = None if frame.weights is None else frame.weights.to(q.dtype)
            found.append(attend(q[frame.queries], k[frame.distinct], v[frame.distinct], weights))
        return torch.cat(found)

    def rotary_attention(self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The same where keys carry a position, by cos and sin [N,e].

        A stand-in's key is turned to each of the places that it stands for.
        """

        def rotated(heads: Tensor, patches: Tensor | slice) -> Tensor:
            exact = heads.float()
            return (exact * cos[patches, None] + rotate_half(exact) * sin[patches, None]).to(heads.dtype)

        q = rotated(q, self.computed)
        found = []
        for frame in self.frames:
            found.append(attend(q[frame.queries], rotated(k[frame.stand_ins], frame.patches), v[frame.stand_ins]))
        return torch.cat(found)


def attend(q: Tensor, k: Tensor, v: Tensor, weights: Tensor | None = None) -> Tensor:
    """[queries,heads,e], [keys,heads,e] twice → [queries,d]."""
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, weights)[0].transpose(0, 1).flatten(1)


def through(step: Callable[[nn.Module, Tensor], Tensor], block: nn.Module, x: Tensor) -> Tensor:
    """step(block, x). A block that trains is run again in the backward pass, and keeps nothing."""
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in block.parameters()):
        return checkpoint(step, block, x.requires_grad_(), use_reentrant=True)
    return step(block, x)
