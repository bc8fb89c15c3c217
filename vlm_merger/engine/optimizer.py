"""AdamW, and the engine that turns losses into its steps. `zero.py` has the engine for several ranks."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlm_merger.engine.config import Schedule

SLICE = 2**26  # values whose gradient is in float32 at a time


def adamw(
    model: nn.Module,
    recipe: Schedule,
    own_rate: Callable[[str], float | None] = lambda name: None,
    undecayed: Sequence[str] = ("norm",),
) -> torch.optim.AdamW:
    """Norms and biases do not decay, as in transformers' Trainer; TTR's a and ρ do."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = 0.0 if name.endswith("bias") or any(word in name for word in undecayed) else recipe.weight_decay
            groups[own_rate(name) or recipe.lr, decay].append(parameter)
    settings = [
        {"params": group, "lr": lr, "initial_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()
    ]
    return torch.optim.AdamW(settings, betas=recipe.betas, fused=True)


class Engine(ABC):
    """A model with its float32 master weights and its optimizer. All ranks make the same calls of it."""

    @abstractmethod
    def forward(self, pack: Any, scale: float, ends_step: bool = True) -> Tensor: ...

    @abstractmethod
    def backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def step(self) -> float | None:
        """Returns the gradient's norm; or None, with the weights untouched, if that is not finite."""

    @abstractmethod
    def adam_states(self) -> list[dict[str, Tensor]]: ...

    @abstractmethod
    def whole(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The master weight, or one of Adam's moments."""

    @abstractmethod
    def put(self, parameter: nn.Parameter, tensor: Tensor, moment: str | None = None) -> None:
        """Overwrites what `whole` returns."""

    @abstractmethod
    def close(self) -> None: ...


class SingleDevice(Engine):
    """It takes ZeRO's step. With nothing to shard, ZeRO itself would only add copies of the weights and gradients."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.AdamW, max_grad_norm: float) -> None:
        self.model = model
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.masters: dict[Tensor, Tensor] = {}  # a float32 weight is its own
        for group in optimizer.param_groups:
            masters = [parameter.detach().float() for parameter in group["params"]]
            self.masters.update(zip(group["params"], masters, strict=True))
            group["params"] = masters

    def forward(self, pack: Any, scale: float, ends_step: bool = True) -> Tensor:
        return self.model(pack, scale)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def step(self) -> float | None:
        norm = norm_of([parameter.grad for parameter in self.masters if parameter.grad is not None])
        if not math.isfinite(norm):
            self.model.zero_grad()
            return None
        excess = (norm + 1e-6) / self.max_grad_norm if self.max_grad_norm else 1.0
        for parameters in self.slices():
            self.step_slice(parameters, excess)
        return norm

    def slices(self) -> Iterator[list[Tensor]]:
        parameters, values = [], 0
        for parameter in self.masters:
            parameters.append(parameter)
            values += parameter.numel()
            if values >= SLICE:
                yield parameters
                parameters, values = [], 0
        yield parameters

    def step_slice(self, parameters: list[Tensor], excess: float) -> None:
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

    def adam_states(self) -> list[dict[str, Tensor]]:
        return [state for state in self.optimizer.state.values() if state]

    def whole(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        master = self.masters.get(parameter, parameter.detach())
        return self.optimizer.state[master][moment] if moment else master

    def put(self, parameter: nn.Parameter, tensor: Tensor, moment: str | None = None) -> None:
        self.whole(parameter, moment).copy_(tensor)

    def close(self) -> None:
        self.optimizer.state.clear()


def norm_of(gradients: list[Tensor]) -> float:
    """By rows, since a CPU loses digits in a long float32 sum."""
    rows = [torch.linalg.vector_norm(torch.atleast_2d(g), dim=-1, dtype=torch.float32).flatten() for g in gradients]
    return torch.cat(rows).double().norm().item()
