"""LoRA, through peft: the adapters that a stage trains, and those that a user brings.

A user's adapter, alone or beside its base, opens as the tuned model.
"""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from vlm_merger.families import family_of
from vlm_merger.model.errors import UserError
from vlm_merger.model.exact_loading import require_exact_weights
from vlm_merger.model.vlm import VLM
from vlm_merger.support.files import read_json

if TYPE_CHECKING:
    from peft import LoraModel

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
JOINED_CONFIG = "lora_config.json"  # under peft's own name, transformers would load the adapter and leave it unmerged


def add_lora(model: VLM, rank: int, alpha: float) -> "LoraModel":
    """Changes `model` in place."""
    from peft import LoraConfig, LoraModel

    family = family_of(model.config.model_type)
    targets = {"target_modules": family.lora_targets, "target_parameters": family.expert_weights(model) or None}
    return LoraModel(model, LoraConfig(r=rank, lora_alpha=alpha, **targets), "default")


def fold_in(model: VLM, adapters: Any) -> None:
    """Adds the adapters to the model's weights, and leaves no trace of peft."""
    adapters.merge_and_unload(safe_merge=True)
    model.__dict__.pop("peft_config", None)


def adapted_weights(model: VLM) -> set[str]:
    """Their names without adapters. peft wraps a stack of experts once for each of its weights."""
    adapted = ((name, module) for name, module in model.named_modules() if hasattr(module, "lora_A"))
    return {plain_name(f"{name}.{getattr(module, 'parameter_name', 'weight')}") for name, module in adapted}


def plain_name(name: str) -> str:
    """The weight that a linear layer's LoRA tensor changes, or that peft has wrapped."""
    for wrapped in (".lora_A.default", ".lora_B.default", ".base_layer"):
        name = name.replace(wrapped, "")
    return name


def base_named_by(adapter: Path) -> str | None:
    """None where the folder has the base's weights too."""
    config = read_json(adapter / CONFIG)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{adapter} holds a {config.get('peft_type')} adapter. Only LoRA is read: merge it with peft.")
    if (adapter / "config.json").exists() and any(adapter.glob("model*.safetensors")):
        return None
    base = config.get("base_model_name_or_path")
    if not base:
        raise UserError(f"{adapter / CONFIG} names no base model. Set its base_model_name_or_path.")
    return f"{base}@{config['revision']}" if config.get("revision") else base


@cache
def scratch_for(adapter: Path, base: Path) -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="vlm-merger-")


def joined_folder(adapter: Path, base: Path) -> Path:
    """Links to the files of both. The adapter's come first, since tuning may have changed a template or a tokenizer."""
    folder = Path(scratch_for(adapter.resolve(), base.resolve()).name)
    for file in [*adapter.iterdir(), *base.iterdir()]:
        link = folder / (JOINED_CONFIG if file.name == CONFIG else file.name)
        if not link.is_symlink():
            link.symlink_to(file.resolve())
    return folder


def has_adapter(folder: Path) -> bool:
    return (folder / JOINED_CONFIG).exists()


def merge_adapter(model: VLM, folder: Path, name: str) -> None:
    """Changes `model` in place. peft itself would pass over weights that find no layer."""
    from peft import LoraConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

    if not (folder / WEIGHTS).exists():
        raise UserError(f"{name} has no {WEIGHTS}. Pickled weights (.bin, .pt) are never loaded.")
    try:
        config = LoraConfig.from_peft_type(**read_json(folder / JOINED_CONFIG))
        tuned = PeftModel(model, config)
        weights = load_file(folder / WEIGHTS)
        missing = get_peft_model_state_dict(tuned, save_embedding_layers=False).keys() - weights.keys()
        unused = set_peft_model_state_dict(tuned, weights).unexpected_keys
    except (ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise UserError(f"The LoRA adapter in {name} does not fit its base model: {error}") from None
    require_exact_weights(name, missing, unused)
    fold_in(model, tuned)
    model.requires_grad_(True)
