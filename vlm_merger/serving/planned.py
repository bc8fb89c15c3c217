"""What the families share to follow a token plan in vLLM.

vLLM counts the tokens that are kept, and reserves memory by that count. But a blank page has few tokens and all its
pixels, so the limits here count every token. The server then takes the requests that it would take without a plan.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.multimodal.processing import PromptUpdateDetails

from vlm_merger.model.plan import gaps_after

BLANK_CORNER = 48  # pixels a side


@dataclass
class Kept(PromptUpdateDetails):
    """An item's part of a prompt. The processor's cache holds this, and not the plan."""

    left_out: int = 0


def skips_repeats(config: Any) -> bool:
    return getattr(config, "skips_repeats", False)  # the config's class may be an older export's own


def dearest_frames(frames: int, height: int, width: int) -> np.ndarray:
    """[frames,H,W,3]. Noise has no repeats, and a blank corner ties all the frames into one run of the ViT."""
    pixels = np.random.default_rng(0).integers(0, 256, (frames, height, width, 3), dtype=np.uint8)
    pixels[:, : min(BLANK_CORNER, height // 8), : min(BLANK_CORNER, width // 8)] = 255
    return pixels


@cache
def reserved_tokens(info: Any) -> int:
    return max(info.get_mm_max_tokens_per_item(info.ctx.model_config.max_model_len, {}).values())


def require_reserved(info: Any, kind: str, tokens: int) -> None:
    """Refuses an item that is larger, before skipping, than any that memory was set aside for."""
    most = reserved_tokens(info)
    if tokens > most:
        raise ValueError(
            f"This {kind} has {tokens:,} tokens before skipping, and the server has memory for {most:,}. "
            "Ask for fewer pixels or frames, or start the server with more."
        )


def require_room(info: Any, prompt: Sequence[int], updates: Mapping[str, Sequence[Any]]) -> None:
    """Refuses a prompt that is too long before skipping."""
    left_out = sum(getattr(item[0].content, "left_out", 0) for items in updates.values() for item in items)
    most = info.ctx.model_config.max_model_len
    if left_out and len(prompt) + left_out > most:
        raise ValueError(
            f"The prompt has {len(prompt) + left_out:,} tokens before skipping, and max_model_len is {most:,}."
        )


def in_groups(tokens: Sequence[int], most: int) -> Iterator[slice]:
    """Runs of items with at most `most` tokens together, or one item with more."""
    start = 0
    for end in range(1, len(tokens) + 1):
        if end == len(tokens) or sum(tokens[start : end + 1]) > most:
            yield slice(start, end)
            start = end


def spans_of(length: int, features: Sequence[Any], kept_of: Callable[[Any], Tensor]) -> Tensor:
    """[length]: how many tokens of the whole prompt each token stands for, which is itself and the gap after it."""
    spans = torch.ones(length, dtype=torch.long)
    for feature in features:
        if feature.modality in ("image", "video"):
            place = feature.mm_position
            visual = torch.arange(place.length) if place.is_embed is None else place.is_embed.nonzero().flatten()
            spans[place.offset + visual] += gaps_after(kept_of(feature).cpu())
    return spans


def make_room_for_gaps(model_config: Any) -> None:
    """vLLM reads its table of rotations unchecked. By `require_room`, the gaps at most double a position."""
    text = model_config.hf_config.text_config
    text.max_position_embeddings = max(text.max_position_embeddings, 2 * model_config.max_model_len)
