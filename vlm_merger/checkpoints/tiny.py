"""A stock Qwen3-VL with random weights and a small tokenizer, for runs with no network."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3VLConfig, Qwen3VLForConditionalGeneration

from vlm_merger.checkpoints.loading import TOKEN_KEYS
from vlm_merger.checkpoints.preprocessing import Pixels, Preprocessing
from vlm_merger.data import chat, scenes
from vlm_merger.files import atomic_folder
from vlm_merger.model.sizing import Resolution

RANDOM_MODEL = "random-qwen3-vl"  # as a demo's or study's tower, it is written on the spot
VISION = {
    "depth": 4, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0, 1, 2],
}  # fmt: skip
TEXT = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip


def small_tokenizer(texts: Iterable[str]) -> Any:
    """Byte-level, so it reads any text; the words of `texts` become single tokens."""
    trained = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", *chat.CONTROL_TOKENS]
    corpus = [*texts, "system\nuser\nassistant\n< seconds>"]
    trained.train_from_iterator(corpus, vocab_size=1024, min_frequency=1, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token=chat.TURN_END, pad_token=special[0])


def write_random_qwen3_vl(
    out: Path,
    texts: Iterable[str] = (),
    vision: dict[str, Any] = VISION,
    text: dict[str, Any] = TEXT,
    tied: bool = True,
    dtype: torch.dtype = torch.float32,
) -> None:
    tokenizer = small_tokenizer(texts)
    spatial = text["head_dim"] // 2 * 20 // 64
    sections = [text["head_dim"] // 2 - 2 * spatial, spatial, spatial]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True}
    config = Qwen3VLConfig(
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope} | text,
        tie_word_embeddings=tied,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKEN_KEYS.items()},
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Qwen3VLForConditionalGeneration._from_config(config, dtype=dtype).save_pretrained(out)
    resolution = Resolution(min_pixels=1024, max_pixels=147_456, max_frame_pixels=36_864, max_frames=8)
    Preprocessing(tokenizer, Pixels(resolution), patch=16, size=2).save(out, remote_code=False)


def write_random_model(folder: Path) -> None:
    """Once, with a tokenizer that knows the words of the simple synthetic sets."""
    if not folder.exists():
        drawn = [kind(random.Random(0)) for kind in (scenes.words, scenes.charts, scenes.pairs, scenes.videos)]
        texts = [*scenes.WORDS, *scenes.COLOURS, *(question for scene in drawn for question, _ in scene.rounds)]
        with atomic_folder(folder) as scratch:
            write_random_qwen3_vl(scratch, texts)
