"""What trains, and at what rate."""

from typing import TYPE_CHECKING

import torch

from vlm_merger import moved
from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.engine.optimizer import adamw
from vlm_merger.families import family_of
from vlm_merger.families.vlm import VLM
from vlm_merger.training.config import Recipe


def choose_trainable(vlm: VLM, recipe: Recipe) -> None:
    """The one place that decides what trains."""
    family = family_of(vlm.config.model_type)
    if recipe.lora:
        torch.manual_seed(recipe.seed)
        add_lora(vlm, recipe.lora.rank, recipe.lora.alpha)
    for name, parameter in vlm.named_parameters():
        adapted = recipe.lora is not None and family.part_of(name) == "llm"
        wanted = "lora_" in name if adapted else family.part_of(name) in recipe.train
        parameter.requires_grad_(wanted and family.learns(name))


def build_optimizer(vlm: VLM, recipe: Recipe) -> torch.optim.AdamW:
    family = family_of(vlm.config.model_type)
    return adamw(vlm, recipe, lambda name: getattr(recipe.part_lr, family.part_of(name)))


if not TYPE_CHECKING:
    __getattr__ = moved.names_of(__name__)
