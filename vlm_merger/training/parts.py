"""What trains, and at what rate."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.training.common_config import Schedule
from vlm_merger.training.config import Part, Recipe


def part_of(name: str) -> Part:
    if not name.startswith("model.visual."):
        return "llm"
    return "mergers" if name.startswith(("model.visual.merger.", "model.visual.deepstack_merger_list.")) else "vision"


def choose_trainable(vlm: nn.Module, recipe: Recipe) -> None:
    """The one place that decides what trains."""
    if recipe.lora:
        torch.manual_seed(recipe.seed)
        add_lora(vlm, recipe.lora.rank, recipe.lora.alpha)
    for name, parameter in vlm.named_parameters():
        adapted = recipe.lora is not None and part_of(name) == "llm"
        parameter.requires_grad_("lora_" in name if adapted else part_of(name) in recipe.train)


def trainable(vlm: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in vlm.named_parameters() if parameter.requires_grad}


def build_optimizer(vlm: nn.Module, recipe: Recipe) -> torch.optim.AdamW:
    return adamw(vlm, recipe, lambda name: getattr(recipe.part_lr, part_of(name)))


def adamw(
    model: nn.Module,
    recipe: Schedule,
    own_rate: Callable[[str], float | None] = lambda name: None,
    undecayed: Sequence[str] = ("norm",),
) -> torch.optim.AdamW:
    """Norms and biases do not decay, as in transformers' Trainer; TTR's a and ρ do."""
    groups: dict[Any, list[nn.Parameter]] = defaultdict(list)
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
