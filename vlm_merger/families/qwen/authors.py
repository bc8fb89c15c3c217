"""The layout of the checkpoints that TTR's authors publish. They say `qwen3_vl`, and load only in the authors' fork."""

import re
from typing import Any

TTR_TENSOR = r"(value_weight|ridge_rho|value_conv_weight)$"
TO_OUR_NAMES = {
    rf"(merger|merger_list\.\d+)\.{name}$": rf"\1.compressor.{name}" for name in TTR_TENSOR[1:-2].split("|")
}
RIDGE_KEYS = {"merger_ttr_ridge_floor": "ridge_floor", "merger_ttr_ridge_init": "ridge_init"}


def merger_of(vision_config: dict[str, Any]) -> dict[str, Any]:
    """Takes the authors' keys out of a vision config. Without them it is stock Qwen3-VL's."""
    kind = vision_config.pop("vision_merger_variant", "mlp")
    options = {ours: vision_config.pop(theirs) for theirs, ours in RIDGE_KEYS.items() if theirs in vision_config}
    return {"kind": kind, "options": {} if kind == "mlp" else options}


def their_name(name: str) -> str:
    return re.sub(rf"\.compressor\.{TTR_TENSOR}", r".\1", name)


def their_config(stock: dict[str, Any], kind: str, options: dict[str, Any]) -> dict[str, Any]:
    """From a stock config. Their fork is of transformers 4, which spells the rotary settings differently."""
    ridge = {"ridge_floor": 0.01, "ridge_init": 0.1} | options
    vision = stock["vision_config"] | {"vision_merger_variant": kind, "model_type": "qwen3_vl"}
    vision |= {theirs: ridge[ours] for theirs, ours in RIDGE_KEYS.items()}
    vision.pop("rope_parameters", None)
    text = dict(stock["text_config"])
    rope = dict(text.pop("rope_parameters"))
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    return stock | {"vision_config": vision, "text_config": text}


def their_tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 has another name for the class, and takes `extra_special_tokens` only as a mapping."""
    kept = {key: value for key, value in config.items() if key != "extra_special_tokens"}
    return kept | {"tokenizer_class": "PreTrainedTokenizerFast"}
