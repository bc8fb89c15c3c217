"""Activation checkpointing that can be turned on and off between steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recompute(layer: nn.Module, wanted: Callable[[], bool]) -> None:
    forward = layer.forward

    def maybe_checkpointed(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if wanted() and torch.is_grad_enabled():
            # Reentrant, since ZeRO-3 empties the weights that the other kind compares when it recomputes.
            # This kind gives the layer's weights no gradient unless its input wants one.
            hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            return checkpoint(lambda x: forward(x, *args, **kwargs), hidden, use_reentrant=True)
        return forward(hidden, *args, **kwargs)

    layer.forward = maybe_checkpointed
