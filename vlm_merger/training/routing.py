"""The load-balancing loss of a mixture of experts.

It is transformers' loss for each sample alone, over all its tokens and layers, and it counts once for each supervised
token of the sample. So it does not depend on how samples share packs and ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from vlm_merger.engine.recompute import recompute
from vlm_merger.model.ridge import full_precision


@dataclass
class Routing:
    """What the routers did in one forward pass."""

    owners: Tensor  # [samples,L] float32: 1 where the LM's token belongs to the sample
    layers: list[Tensor] = field(default_factory=list)

    def sums(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """logits [L,E], chosen [L,k] → [2,samples,E]: each expert's summed probability, and its count of tokens."""
        probabilities = logits.softmax(-1, dtype=torch.float32)
        with full_precision(logits.device):
            return self.owners @ torch.stack([probabilities, torch.zeros_like(probabilities).scatter(1, chosen, 1)])

    def losses(self) -> Tensor:
        """[samples]."""
        probabilities, shares = torch.stack(self.layers).mean(0) / self.owners.sum(1, keepdim=True)
        return shares.shape[1] * (probabilities * shares.detach()).sum(1)


def recompute_routed(layer: nn.Module, router: nn.Module, wanted: Callable[[], bool]) -> None:
    """As `recompute`, for a layer that adds to its keyword `routing`.

    The sums must be a result of the recomputed function. Taken aside from its first pass, they would have no gradient.
    """
    stock = layer.forward

    def with_sums(hidden: Tensor, *args: Any, routing: Routing, **kwargs: Any) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        with router.register_forward_hook(lambda _, __, output: seen.extend(output)):
            hidden = stock(hidden, *args, **kwargs)
        return hidden, routing.sums(seen[0], seen[2])

    layer.forward = with_sums
    recompute(layer, wanted)
    recomputed = layer.forward

    def forward(hidden: Tensor, *args: Any, routing: Routing, **kwargs: Any) -> Tensor:
        hidden, sums = recomputed(hidden, *args, routing=routing, **kwargs)
        routing.layers.append(sums)
        return hidden

    layer.forward = forward
