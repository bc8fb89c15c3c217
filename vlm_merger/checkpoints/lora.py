"""LoRA on the language model's layers, through peft."""

from typing import TYPE_CHECKING

from vlm_merger.families import family_of
from vlm_merger.model.vlm import VLM

if TYPE_CHECKING:
    from peft import LoraModel


def add_lora(model: VLM, rank: int, alpha: float) -> "LoraModel":
    """Changes `model` in place. The result's `merge_and_unload` folds the adapters into the weights."""
    from peft import LoraConfig, LoraModel

    family = family_of(model.config.model_type)
    targets = {"target_modules": family.lora_targets, "target_parameters": family.expert_weights(model) or None}
    return LoraModel(model, LoraConfig(r=rank, lora_alpha=alpha, **targets), "default")


def adapted_weights(model: VLM) -> set[str]:
    """Their names without adapters. peft wraps a stack of experts once for each of its weights."""
    adapted = ((name, module) for name, module in model.named_modules() if hasattr(module, "lora_A"))
    return {plain_name(f"{name}.{getattr(module, 'parameter_name', 'weight')}") for name, module in adapted}


def plain_name(name: str) -> str:
    """The weight that a linear layer's LoRA tensor changes, or that peft has wrapped."""
    for wrapped in (".lora_A.default", ".lora_B.default", ".base_layer"):
        name = name.replace(wrapped, "")
    return name
