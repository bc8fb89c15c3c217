"""A model's parts: which of them train, at what rate, and which a teacher shares."""

from typing import Any

import torch
from torch import nn

from vlm_merger.checkpoints.inheritance import USUAL_SCALE, Inheritance, is_inherited
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.engine.optimizer import adamw
from vlm_merger.families import family_of
from vlm_merger.model.errors import UserError
from vlm_merger.model.vlm import VLM
from vlm_merger.training.config import Recipe

# What changes the towers' results, and does not show in their weights.
TOWER_SETTINGS = {
    "vision_config": ("num_attention_heads", "num_heads", "hidden_act", "deepstack_visual_indexes"),
    "text_config": ("num_attention_heads", "hidden_act", "rms_norm_eps", "rope_parameters", "num_experts_per_tok"),
}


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


def build_optimizer(vlm: VLM, recipe: Recipe, inheritance: Inheritance | None) -> torch.optim.AdamW:
    """Adam's step does not follow a weight's size, so a rate for new weights would soon wipe out inherited ones."""
    family = family_of(vlm.config.model_type)

    def rate(name: str) -> float | None:
        part = family.part_of(name)
        own = getattr(recipe.part_lr, part)
        if not own and inheritance and part == "mergers" and is_inherited(name, vlm.config.spec):
            return recipe.lr * inheritance["scale"] / USUAL_SCALE
        return own

    return adamw(vlm, recipe, rate)


def teacher_mergers(teacher: ModelSource, student: VLM) -> nn.ModuleList:
    """A teacher is the student's ViT and LM with other mergers, so only those are held. `student` has no LoRA yet."""
    model = teacher.load(student.dtype)
    ours, theirs = towers_of(student), towers_of(model)
    for name in ours | theirs:
        if not same(ours.get(name), theirs.get(name)):
            raise UserError(
                f"The teacher must have the model's own ViT and LM, but their {name} differs. "
                f"Assemble the model with --vision {teacher.name} and no --llm."
            )
    return nn.ModuleList(model.mergers).requires_grad_(False)


def towers_of(vlm: VLM) -> dict[str, Any]:
    settings = {
        f"{part}.{key}": getattr(getattr(vlm.config, part), key, None)
        for part, keys in TOWER_SETTINGS.items()
        for key in keys
    }
    family = family_of(vlm.config.model_type)
    return settings | {name: weight for name, weight in vlm.named_parameters() if family.part_of(name) != "mergers"}


def same(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if torch.is_tensor(a) and torch.is_tensor(b) else type(a) is type(b) and a == b
