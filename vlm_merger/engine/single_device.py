"""The engine of a run with one rank.

ZeRO has nothing to share out there, and would only add copies of the weights and gradients. This takes the same step.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

SLICE = 2**26  # values whose gradient is in float32 at a time


def norm_of(gradients: list[Tensor]) -> float:
    """By rows, since a CPU loses digits in a long float32 sum."""
    rows = [torch.linalg.vector_norm(torch.atleast_2d(g), dim=-1, dtype=torch.float32).flatten() for g in gradients]
    return torch.cat(rows).double().norm().item()


class SingleDevice(nn.Module):
    """It answers the calls that the loop makes of DeepSpeed's engine, and those that snapshots make of `Sharded`."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.AdamW, max_grad_norm: float) -> None:
        super().__init__()
        self.module, self.optimizer, self.max_grad_norm, self.norm = module, optimizer, max_grad_norm, math.nan
        self.masters: dict[Tensor, Tensor] = {}  # in float32, where they are the weights themselves
        for group in optimizer.param_groups:
            masters = [parameter.detach().float() for parameter in group["params"]]
            self.masters.update(zip(group["params"], masters, strict=True))
            group["params"] = masters

    def forward(self, *inputs: Any) -> Tensor:
        return self.module(*inputs)

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """There is nobody to send the gradients to."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def step(self) -> None:
        self.norm = norm_of([parameter.grad for parameter in self.masters if parameter.grad is not None])
        if self.was_step_applied():
            excess = (self.norm + 1e-6) / self.max_grad_norm if self.max_grad_norm else 1.0
            for parameters in self.slices():
                self.step_some(parameters, excess)
        self.module.zero_grad()

    def slices(self) -> Iterator[list[Tensor]]:
        parameters, values = [], 0
        for parameter in self.masters:
            parameters.append(parameter)
            if (values := values + parameter.numel()) >= SLICE:
                yield parameters
                parameters, values = [], 0
        yield parameters

    def step_some(self, parameters: list[Tensor], excess: float) -> None:
        for parameter in parameters:
            master = self.masters[parameter]
            # ZeRO steps an unused weight too.
            master.grad = torch.zeros_like(master) if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
            if excess > 1:
                master.grad.mul_(1 / excess)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for parameter in parameters:
            if parameter.dtype != torch.float32:
                parameter.copy_(self.masters[parameter])

    def was_step_applied(self) -> bool:
        return math.isfinite(self.norm)

    def get_global_grad_norm(self) -> float:
        return self.norm

    def destroy(self) -> None:
        self.optimizer.state.clear()

    def adam_states(self) -> list[dict[str, Tensor]]:
        return [state for state in self.optimizer.state.values() if state]

    def whole(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        master = self.masters.get(parameter, parameter.detach())
        return self.optimizer.state[master][moment] if moment else master

    def put(self, parameter: nn.Parameter, tensor: Tensor, moment: str | None = None) -> None:
        self.whole(parameter, moment).copy_(tensor)
