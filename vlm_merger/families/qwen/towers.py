"""Reads a vision tower or a language model in the names and shapes of Qwen3-VL."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from vlm_merger.families import family_of
from vlm_merger.families.family import Weights
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json

FAMILY = family_of("qwen3_vl")
QWEN_VL = ("qwen3_vl", "vlm_merger")
SIGLIP = ("siglip", "siglip_vision_model")
LANGUAGE_MODELS = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}
TEXT_KEYS = [
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps", "attention_bias", "attention_dropout",
]  # fmt: skip
SIGLIP_NAMES = {
    "layer_norm1": "norm1", "layer_norm2": "norm2", "self_attn.out_proj": "attn.proj",
    "mlp.fc1": "mlp.linear_fc1", "mlp.fc2": "mlp.linear_fc2",
}  # fmt: skip


@dataclass
class Vision:
    config: dict[str, Any]
    weights: Weights  # without mergers
    rope: bool = True
    last_norm: Weights = field(default_factory=dict)  # SigLIP's, from which the main merger's first norm starts


@dataclass
class Language:
    config: dict[str, Any]
    weights: Weights
    head: Tensor | None  # None when it is tied to the embeddings
    qk_norm: bool = True


def model_type(folder: Path) -> str:
    return read_json(folder / "config.json").get("model_type", "unknown")


def require_tower(kind: str, source: object) -> None:
    if kind not in (*QWEN_VL, *SIGLIP):
        raise UserError(
            f"{source} holds a {kind} model. The tower must be Qwen3-VL's, or a SigLIP of fixed resolution, "
            "to take another LM. A model of another family keeps its own: leave out --llm."
        )


def require_language(kind: str, source: object) -> None:
    if kind not in (*QWEN_VL, *LANGUAGE_MODELS):
        raise UserError(f"{source} holds a {kind} model. The LM must be Qwen3's, Qwen3-VL's or a Llama-style one.")


def siglip_shapes(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    depth = config.num_hidden_layers
    return {
        "depth": depth,
        "num_heads": config.num_attention_heads,
        "num_position_embeddings": (config.image_size // config.patch_size) ** 2,
        # After each of the first three quarters, as 5, 11 and 17 are in Qwen3-VL's 24 blocks.
        "deepstack_visual_indexes": sorted({max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3)}),
        **{key: getattr(config, key) for key in ("hidden_size", "intermediate_size", "hidden_act", "patch_size")},
    }


def outline_vision(folder: Path) -> Vision:
    """From config.json alone, and so without weights."""
    require_tower(kind := model_type(folder), folder)
    if kind in QWEN_VL:
        return Vision((config := FAMILY.read_config(folder)).vision_config.to_dict(), {}, config.vision_rope)
    return Vision(siglip_shapes(transformers.SiglipVisionConfig.from_pretrained(folder)), {}, rope=False)


def outline_language(folder: Path) -> Language:
    require_language(kind := model_type(folder), folder)
    if kind in QWEN_VL:
        config = FAMILY.read_config(folder)
        text, qk_norm = config.text_config.to_dict(), config.qk_norm
    else:
        config = getattr(transformers, LANGUAGE_MODELS[kind]).config_class.from_pretrained(folder)
        text, qk_norm = text_config(config), kind == "qwen3"
    return Language(text, {}, None if config.tie_word_embeddings else torch.empty(0), qk_norm)


def text_config(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    """Text has the same position on all three axes, so M-RoPE leaves its logits as they were."""
    if "sliding_attention" in (getattr(config, "layer_types", None) or []):
        raise UserError("This LM uses sliding-window attention, which Qwen3-VL's does not have.")
    frequencies = config.head_dim // 2
    spatial = frequencies * 20 // 64  # Qwen3-VL's share: [24, 20, 20] of 64
    mrope = {"mrope_section": [frequencies - 2 * spatial, spatial, spatial], "mrope_interleaved": True}
    return {key: getattr(config, key) for key in TEXT_KEYS} | {"rope_parameters": config.rope_parameters | mrope}
