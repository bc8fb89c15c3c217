"""The layout of the checkpoints that TTR's authors publish. They say `qwen3_vl`, and load only in the authors' fork."""

import re
from typing import Any

from vlm_merger.model.merger import MergerSpec

KIND_KEY = "vision_merger_variant"  # in their vision config
KINDS = ("mlp", "ttr", "ttr_conv")
RIDGE_KEYS = {"merger_ttr_ridge_floor": "ridge_floor", "merger_ttr_ridge_init": "ridge_init"}
RIDGE_DEFAULTS = {"ridge_floor": 0.01, "ridge_init": 0.1}
TTR_TENSORS = ("value_weight", "ridge_rho", "value_conv_weight")
TO_OUR_NAMES = {rf"(merger|merger_list\.\d+)\.{name}$": rf"\1.compressor.{name}" for name in TTR_TENSORS}


def can_hold(spec: MergerSpec) -> bool:
    return spec.kind in KINDS and spec.options.keys() <= RIDGE_DEFAULTS.keys()


def merger_of(vision_config: dict[str, Any]) -> dict[str, Any]:
    """Takes the authors' keys out of a vision config. Without them it is stock Qwen3-VL's."""
    spec = MergerSpec(vision_config.pop(KIND_KEY, MergerSpec.kind))
    options = {ours: vision_config.pop(theirs) for theirs, ours in RIDGE_KEYS.items() if theirs in vision_config}
    return {"kind": spec.kind, "options": {} if spec.concatenates else options}


def their_name(name: str) -> str:
    return re.sub(rf"\.compressor\.({'|'.join(TTR_TENSORS)})$", r".\1", name)


def their_config(stock: dict[str, Any], spec: MergerSpec) -> dict[str, Any]:
    """From a stock config. Their fork is of transformers 4, which spells the rotary settings differently."""
    ridge = RIDGE_DEFAULTS | spec.options
    vision = stock["vision_config"] | {KIND_KEY: spec.kind, "model_type": "qwen3_vl"}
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
