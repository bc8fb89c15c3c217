"""A tower and a language model from different sources, poured into Qwen3-VL."""

from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from vlm_merger.families.family import require_layers
from vlm_merger.families.preprocessing import read_generation
from vlm_merger.families.qwen.chat import TOKEN_KEYS
from vlm_merger.families.qwen.preprocessing import QwenPreprocessing, load_tokenizer, read_pixels
from vlm_merger.families.qwen.towers import Language, Vision, read_language, read_vision
from vlm_merger.families.qwen3_vl.family import FAMILY
from vlm_merger.families.qwen3_vl.modeling import MergerVLConfig
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.vlm import VLM


def join(
    vision_folder: Path,
    language_folder: Path,
    spec: MergerSpec,
    size: int,
    deepstack: bool,
    layers: int | None,
    seed: int,
) -> tuple[VLM, QwenPreprocessing]:
    vision, language = read_vision(vision_folder), read_language(language_folder)
    trim(vision, language, deepstack, layers)
    tokenizer = load_tokenizer(language_folder)
    grow_vocabulary(language, max(tokenizer.get_vocab().values()) + 1)
    token_ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKEN_KEYS.items()}
    config = joint_config(vision, language, spec, size, **token_ids)
    patch = config.vision_config.patch_size
    pixels = read_pixels(vision_folder, patch * vision.config.get("spatial_merge_size", 2))
    kept = {"template": tokenizer.chat_template, "generation": read_generation(language_folder)}
    preprocessing = QwenPreprocessing(tokenizer, pixels, patch, size, spec.elastic_sizes, **kept)
    return pour(config, vision, language, seed), preprocessing


def trim(vision: Vision, language: Language, deepstack: bool, layers: int | None) -> None:
    if not deepstack:
        vision.config["deepstack_visual_indexes"] = []
    if layers:
        keep_layers(language, layers, len(vision.config["deepstack_visual_indexes"]))


def joint_config(vision: Vision, language: Language, spec: MergerSpec, size: int, **token_ids: int) -> MergerVLConfig:
    merged = {"spatial_merge_size": size, "out_hidden_size": language.config["hidden_size"]}
    return MergerVLConfig(
        vision_config=vision.config | merged,
        text_config=language.config | {"tie_word_embeddings": language.head is None},
        tie_word_embeddings=language.head is None,
        merger=spec.stored(),
        vision_rope=vision.rope,
        qk_norm=language.qk_norm,
        **token_ids,
    )


def keep_layers(language: Language, layers: int, deepstack: int) -> None:
    depth = language.config["num_hidden_layers"]
    require_layers(layers, deepstack, depth)
    dropped = tuple(f"layers.{layer}." for layer in range(layers, depth))
    language.config["num_hidden_layers"] = layers
    language.weights = {name: tensor for name, tensor in language.weights.items() if not name.startswith(dropped)}


def grow_vocabulary(language: Language, tokens: int) -> None:
    """New tokens start at the mean embedding, where they change no other logit and are never the likeliest."""

    def grown(table: Tensor) -> Tensor:
        return torch.cat([table, table.float().mean(0).to(table.dtype).expand(tokens - len(table), -1)])

    if tokens > language.config["vocab_size"]:
        language.config["vocab_size"] = tokens
        language.weights["embed_tokens.weight"] = grown(language.weights["embed_tokens.weight"])
        language.head = None if language.head is None else grown(language.head)


def pour(config: MergerVLConfig, vision: Vision, language: Language, seed: int) -> VLM:
    head = language.weights["embed_tokens.weight"] if language.head is None else language.head
    parts = {"model.visual.": vision.weights, "model.language_model.": language.weights, "lm_head.": {"weight": head}}
    dtype = reduce(torch.promote_types, (t.dtype for t in [*vision.weights.values(), *language.weights.values()]))
    weights = {prefix + name: tensor.to(dtype) for prefix, part in parts.items() for name, tensor in part.items()}
    return FAMILY.with_new_mergers(config, weights, seed, vision.last_norm)
