"""The shapes of Qwen's models, whose layers may be sparse, linear or both."""

from copy import deepcopy
from dataclasses import fields
from typing import Any

import torch
from transformers import AutoModel, PreTrainedConfig

from vlm_merger.families.shapes import Layers, Shapes, TextShapes, VisionShapes
from vlm_merger.model.vlm import MergerConfig

DELTA_CHUNK = 64  # tokens, in transformers' torch form of the delta rule


def shapes_of(config: MergerConfig) -> Shapes:
    text = config.text_config
    vision: dict[str, Any] = {key.name: getattr(config.vision_config, key.name, ()) for key in fields(VisionShapes)}
    widths = {key.name: getattr(text, key.name, 0) for key in fields(TextShapes)}
    if experts := getattr(text, "num_experts_per_tok", 0):
        shared = getattr(text, "shared_expert_intermediate_size", 0)
        widths["intermediate_size"] = experts * text.moe_intermediate_size + shared
    plain = not experts and not getattr(text, "layer_types", None)
    return Shapes(VisionShapes(**vision), TextShapes(**widths), config.spec, None if plain else layers_of(text))


def layers_of(text: PreTrainedConfig) -> Layers:
    with torch.device("meta"):
        layers = AutoModel.from_config(deepcopy(text)).layers
    experts = getattr(text, "num_experts_per_tok", 0)
    weights = sum(
        parameter[0].numel() * experts if ".experts." in name else parameter.numel()
        for name, parameter in layers.named_parameters()
        if parameter.ndim > 1 and "ngram_embedding" not in name
    )
    linear = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
    states = sum(layer.value_dim * layer.head_k_dim for layer in linear)
    ngrams = [layer.ple for layer in layers if getattr(layer, "ple", None)]
    convolved = sum(layer.conv_dim * layer.conv_kernel_size for layer in linear)
    convolved += sum(layer.conv1d.in_channels * layer.short_conv_state_len for layer in ngrams)
    # Each chunk keeps its state, its square matrices, and some ten float32 copies of the keys and values.
    kept = sum(
        layer.num_v_heads * (7 * layer.head_k_dim + 7 * layer.head_v_dim + 6 * DELTA_CHUNK)
        + layer.value_dim * layer.head_k_dim // DELTA_CHUNK
        for layer in linear
    )
    kept += len(layers) * text.hidden_size * (2 * experts + 8 * getattr(text, "hc_count", 0))
    return Layers(
        weights=weights + 3 * states,  # a state is read twice and written once
        attention=len(layers) - len(linear),
        index_width=(getattr(text, "indexer_head_dim", 0) or 0) // (getattr(text, "indexer_compress_ratio", 1) or 1),
        state_bytes=4 * states + 2 * convolved,
        extra_activations=4 * kept // len(layers),
    )
