"""Cross-entropy over a large vocabulary, with only a chunk of logits alive at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

CHUNK = 2048  # positions


def log_probabilities(hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden @ weight.T).log_softmax(-1, dtype=torch.float32)


def cross_entropy(log_p: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """log_p [S,V], targets [S,1] → the summed loss, and its gradient for the logits in the place of `log_p`."""
    right = log_p.gather(1, targets)
    return -right.sum(), log_p.exp_().scatter_(1, targets, right.expm1())


def divergence(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """As `cross_entropy`, for KL(q‖p). It overwrites `log_q` too."""
    q = log_q.exp()
    return log_q.sub_(log_p).mul_(q).sum(), log_p.exp_().sub_(q)


class ChunkedCrossEntropy(torch.autograd.Function):
    """hidden [S,h], weight [V,h], targets [S] → `scale` × the summed loss.

    Where the targets are a teacher's hidden states [S,h], the loss is the KL divergence from its distribution.
    The gradients are taken in the forward pass, while each chunk's logits are at hand; with `first`, only for so many.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, grad: bool, first: int | None = None
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.zeros_like(hidden) if grad else None
        grad_weight = torch.zeros_like(weight) if grad and weight.requires_grad else None
        for start in range(0, len(hidden), CHUNK):
            states, wanted = hidden[start : start + CHUNK], targets[start : start + CHUNK]
            log_p = log_probabilities(states, weight)
            if wanted.is_floating_point():
                loss, grad_logits = divergence(log_p, log_probabilities(wanted, weight))
            else:
                loss, grad_logits = cross_entropy(log_p, wanted.unsqueeze(1))
            total += loss
            learning = len(states) if first is None else min(first - start, len(states))
            if grad_hidden is not None and learning > 0:
                grad_logits = grad_logits[:learning].mul_(scale).to(hidden.dtype)
                grad_hidden[start : start + learning] = grad_logits @ weight
                if grad_weight is not None:
                    grad_weight.addmm_(grad_logits.T, states[:learning])
        ctx.gradients = grad_hidden, grad_weight
        return total * scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients), *[None] * 4


class HeadLoss(nn.Module):
    """A module that shares the head's weight, so that ZeRO-3 gathers it exactly once for each pack."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight

    def forward(self, hidden: Tensor, targets: Tensor, scale: float, first: int | None = None) -> Tensor:
        return ChunkedCrossEntropy.apply(hidden, self.weight, targets, scale, torch.is_grad_enabled(), first)
