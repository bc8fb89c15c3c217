"""AdamW, and its rate at each step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import nn

from vlm_merger.engine.config import Schedule


def trainable(vlm: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in vlm.named_parameters() if parameter.requires_grad}


def adamw(
    model: nn.Module,
    recipe: Schedule,
    own_rate: Callable[[str], float | None] = lambda name: None,
    undecayed: Sequence[str] = ("norm",),
) -> torch.optim.AdamW:
    """Norms and biases do not decay, as in transformers' Trainer; TTR's a and ρ do."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in trainable(model).items():
        decay = 0.0 if name.endswith("bias") or any(word in name for word in undecayed) else recipe.weight_decay
        groups[own_rate(name) or recipe.lr, decay].append(parameter)
    settings = [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()]
    return torch.optim.AdamW(settings, betas=recipe.betas, fused=True)


def lr_factor(step: int, steps: int, recipe: Schedule) -> float:
    """A linear warm-up, then a cosine from 1 towards min_lr / lr. Steps count from 0."""
    warmup, floor = math.ceil(round(recipe.warmup * steps, 6)), recipe.min_lr / recipe.lr
    if step < warmup:
        return (step + 1) / warmup
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
