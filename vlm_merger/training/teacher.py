"""A retrofit's teacher: the same ViT and LM with other mergers. Only those mergers are held beside the student."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.families import family_of
from vlm_merger.model.errors import UserError
from vlm_merger.model.vlm import VLM

# What changes the towers' results, and does not show in their weights.
SETTINGS = {
    "vision_config": ("num_attention_heads", "num_heads", "hidden_act", "deepstack_visual_indexes"),
    "text_config": ("num_attention_heads", "hidden_act", "rms_norm_eps", "rope_parameters", "num_experts_per_tok"),
}


def teacher_mergers(teacher: ModelSource, student: VLM) -> nn.ModuleList:
    """`student` has no adapters yet."""
    model = teacher.load(student.dtype)
    ours, theirs = (towers_of(vlm) for vlm in (student, model))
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
        for part, keys in SETTINGS.items()
        for key in keys
    }
    family = family_of(vlm.config.model_type)
    return settings | {name: weight for name, weight in vlm.named_parameters() if family.part_of(name) != "mergers"}


def same(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if torch.is_tensor(a) and torch.is_tensor(b) else type(a) is type(b) and a == b


@contextmanager
def without_lora(vlm: nn.Module) -> Iterator[None]:
    """The adapters still run, times zero, so that ZeRO sees the same modules and the same trainable weights."""
    adapted: list[Any] = [module for module in vlm.modules() if hasattr(module, "lora_A")]
    for module in adapted:
        module.set_scale("default", 0)
    try:
        yield
    finally:
        for module in adapted:
            module.set_scale("default", 1)
