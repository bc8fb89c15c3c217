"""Stock Qwen models with random weights and a small tokenizer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from vlm_merger.families.preprocessing import Pixels
from vlm_merger.families.qwen import chat
from vlm_merger.families.qwen.encoder import mrope
from vlm_merger.families.qwen.preprocessing import QwenPreprocessing
from vlm_merger.families.tiny import TEXT, train_tokenizer, write_weights
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.variants import Trait

VISION = {
    "depth": 4, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0, 1, 2],
}  # fmt: skip
# What each trait adds to the text config.
BY_TRAIT: dict[Trait, dict[str, Any]] = {
    "experts": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "shared_expert": {"shared_expert_intermediate_size": 16},
    "linear_attention": {
        "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "partial_rotary_factor": 1.0,
    },
    "indexer": {
        "hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16,
        "indexer_budget": 32, "indexer_compress_ratio": 4,
    },
    "ngrams": {
        "ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "split_ngram_parts": 2,
        "eos_token_id": 0,
    },
}  # fmt: skip


def text_config(traits: Iterable[Trait]) -> dict[str, Any]:
    config: dict[str, Any] = dict(TEXT)
    for trait in traits:
        config |= BY_TRAIT.get(trait, {})
    return config


def small_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    return train_tokenizer([*texts, "system\nuser\nassistant\n< seconds>"], chat.FORMAT)


def write_random(
    kind: type[PreTrainedModel],
    out: Path,
    texts: Iterable[str] = (),
    vision: dict[str, Any] = VISION,
    text: dict[str, Any] = TEXT,
    tied: bool = True,
    dtype: torch.dtype = torch.float32,
) -> None:
    tokenizer = small_tokenizer(texts)
    rope = {"rope_type": "default", "rope_theta": 5e6} | mrope(text["head_dim"])
    config = kind.config_class(
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope} | text,
        tie_word_embeddings=tied,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in chat.FORMAT.token_keys.items()},
    )
    write_weights(kind, config, out, dtype)
    resolution = Resolution(min_pixels=1024, max_pixels=147_456, max_frame_pixels=36_864, max_frames=8)
    QwenPreprocessing(tokenizer, Pixels(resolution), patch=16, size=2).save(out, remote_code=False)
