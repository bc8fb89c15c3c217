"""The loss, with little memory for its backward pass: logits come a chunk at a time, and layers may be recomputed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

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
    The gradients are taken in the forward pass, while each chunk's logits are at hand. With `first`, only the first so
    many positions get one.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, grad: bool, first: int | None
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.zeros_like(hidden) if grad else None
        grad_weight = torch.zeros_like(weight) if grad and weight.requires_grad else None
        for start in range(0, len(hidden), CHUNK):
            states = hidden[start : start + CHUNK]
            wanted = targets[start : start + CHUNK]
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
        grad_hidden, grad_weight = (None if grad is None else grad.mul_(upstream) for grad in ctx.gradients)
        ctx.gradients = None
        return grad_hidden, grad_weight, None, None, None, None


class HeadLoss(nn.Module):
    """A module that shares the head's weight, so that ZeRO-3 gathers it exactly once for each pack."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight

    def forward(self, hidden: Tensor, targets: Tensor, scale: float, first: int | None = None) -> Tensor:
        return ChunkedCrossEntropy.apply(hidden, self.weight, targets, scale, torch.is_grad_enabled(), first)


def recompute(layer: nn.Module, wanted: Callable[[], bool]) -> None:
    """Activation checkpointing that can be turned on and off between steps."""
    forward = layer.forward

    def maybe_checkpointed(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if wanted() and torch.is_grad_enabled():
            # Reentrant, since ZeRO-3 empties the weights that the other kind compares when it recomputes.
            # This kind gives the layer's weights no gradient unless its input wants one.
            hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            return checkpoint(lambda x: forward(x, *args, **kwargs), hidden, use_reentrant=True)
        return forward(hidden, *args, **kwargs)

    layer.forward = maybe_checkpointed
