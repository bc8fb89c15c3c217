"""What trains, and at what rate."""

import torch

from vlm_merger.checkpoints.inheritance import USUAL_SCALE, Inheritance, is_inherited
from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.engine.optimizer import adamw
from vlm_merger.families import family_of
from vlm_merger.model.vlm import VLM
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


def build_optimizer(vlm: VLM, recipe: Recipe, inheritance: Inheritance | None = None) -> torch.optim.AdamW:
    """Adam's step does not follow a weight's size, so a rate for new weights would soon wipe out inherited ones."""
    family = family_of(vlm.config.model_type)

    def rate(name: str) -> float | None:
        own = getattr(recipe.part_lr, part := family.part_of(name))
        if not own and inheritance and part == "mergers" and is_inherited(name, vlm.config.spec):
            return recipe.lr * inheritance["scale"] / USUAL_SCALE
        return own

    return adamw(vlm, recipe, rate)
