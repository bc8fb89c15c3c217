"""LoRA on the language model's layers, through peft."""

from typing import Any

TARGETS = r".*language_model\.layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj)"


def add_lora(model: Any, rank: int, alpha: float) -> Any:
    """Changes `model` in place. The result's `merge_and_unload` folds the adapters into the weights."""
    from peft import LoraConfig, LoraModel

    return LoraModel(model, LoraConfig(r=rank, lora_alpha=alpha, target_modules=TARGETS), "default")
