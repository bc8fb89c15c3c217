"""What training changes in the LM's layers.

A dense LM takes `Shortcuts`: it leaves out work that cannot reach the loss or a weight that trains, and its losses and
gradients stay the same. A mixture of experts cannot, since its load-balancing loss, `Routing`, reads every token.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlm_merger.engine.loss import recompute
from vlm_merger.model.ridge import full_precision

LEAST_SAVING = 0.1  # the share of a pack's rows below which picking out the others costs more than it saves
ROW_WISE = ("self_attn.q_proj", "self_attn.o_proj", "mlp")  # no other row reads what these give


@dataclass
class Needed:
    """Some of a pack's rows. None stands for all."""

    length: int = 0
    outputs: Tensor | None = None  # where the last layer's result is read
    gradients: Tensor | None = None  # whose gradient can reach a weight that trains


def saves_enough(rows: int, length: int) -> bool:
    return rows <= (1 - LEAST_SAVING) * length


def spread_out(x: Tensor, rows: Tensor, length: int) -> Tensor:
    """[1,R,d] → [1,L,d], with zeros between."""
    return x.new_zeros(1, length, x.shape[-1]).index_copy_(1, rows, x)


class FrozenLinear(torch.autograd.Function):
    """x [1,L,d], which gets its gradient only at `rows`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: nn.Linear, rows: Tensor) -> Tensor:
        ctx.linear, ctx.rows = linear, rows  # the module, since ZeRO-3 gathers its weight anew
        return F.linear(x, linear.weight, linear.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return spread_out(grad.index_select(1, ctx.rows) @ ctx.linear.weight, ctx.rows, grad.shape[1]), None, None


class Shortcuts:
    """Makes the layers obey the keyword `needed`. As a keyword, it reaches a layer that is recomputed later."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self.needed = Needed()
        for linear in layers.modules():
            if type(linear) is nn.Linear:
                self.shorten_backward(linear)
        for name, module in layers[-1].named_modules():
            if name in ROW_WISE:
                self.shorten_forward(module)
        for layer in layers:
            self.take_keyword(layer)

    def take_keyword(self, layer: nn.Module) -> None:
        stock = layer.forward

        def forward(*args: Any, needed: Needed, **kwargs: Any) -> Tensor:
            self.needed = needed
            return stock(*args, **kwargs)

        layer.forward = forward

    def shorten_forward(self, module: nn.Module) -> None:
        stock = module.forward

        def forward(x: Tensor) -> Tensor:
            rows = self.needed.outputs
            if rows is None:
                return stock(x)
            return spread_out(stock(x.index_select(1, rows)), rows, x.shape[1])

        module.forward = forward

    def shorten_backward(self, linear: nn.Linear) -> None:
        stock = linear.forward

        def forward(x: Tensor) -> Tensor:
            rows, length = self.needed.gradients, self.needed.length
            if rows is None or x.shape[:-1] != (1, length) or not saves_enough(len(rows), length):
                return stock(x)
            return FrozenLinear.apply(x, linear, rows)

        linear.forward = forward  # type: ignore[assignment]


@dataclass
class Routing:
    """What the routers did in one forward pass.

    The loss is transformers' for each sample alone, over all its tokens and layers, and it counts once for each
    supervised token of the sample. So it does not depend on how samples share packs and ranks.
    """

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
        routed: list[Tensor] = []
        with router.register_forward_hook(lambda _, __, output: routed.extend(output)):
            hidden = stock(hidden, *args, **kwargs)
        logits, _, chosen = routed
        return hidden, routing.sums(logits, chosen)

    layer.forward = with_sums
    recompute(layer, wanted)
    recomputed = layer.forward

    def forward(hidden: Tensor, *args: Any, routing: Routing, **kwargs: Any) -> Tensor:
        hidden, sums = recomputed(hidden, *args, routing=routing, **kwargs)
        routing.layers.append(sums)
        return hidden

    layer.forward = forward
