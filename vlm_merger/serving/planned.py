"""What the families share to follow a token plan in vLLM.

vLLM counts the tokens that are kept, and reserves memory by that count. But a blank page has few tokens and all its
pixels, so the limits here count every token. The server then takes the requests that it would take without a plan.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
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


class DummyPrompt(list[int]):
    """vLLM measures its memory on the dearest input, also where that would not fit a prompt."""


class WithinLimits:
    """It stands before a vLLM processor among a class's bases."""

    info: Any

    def get_dummy_inputs(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super().get_dummy_inputs(*args, **kwargs)  # type: ignore[misc]
        return replace(inputs, prompt=DummyPrompt(inputs.prompt))

    def _maybe_apply_prompt_updates(self, mm_items: Any, mm_res: Any) -> tuple[list[int], Any]:
        ids, placeholders = super()._maybe_apply_prompt_updates(mm_items, mm_res)  # type: ignore[misc]
        contents = [item[0].content for items in mm_res.prompt_updates.values() for item in items]
        left_out = sum(content.left_out for content in contents if isinstance(content, Kept))
        most = self.info.ctx.model_config.max_model_len
        if len(ids) + left_out >= most and not isinstance(mm_res.prompt_ids, DummyPrompt):
            counted = f"{len(ids) + left_out:,} tokens{' before skipping' if left_out else ''}"
            raise ValueError(f"The prompt has {counted}, and max_model_len is {most:,}.")
        return ids, placeholders

    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        try:
            return super().apply(inputs, timing_ctx)  # type: ignore[misc]
        except Exception:
            # The cache would hold that the engine has this request's media, and the next request for them would fail.
            if inputs.cache is not None:
                for key in chain.from_iterable(self._get_mm_hashes(inputs).values()):  # type: ignore[attr-defined]
                    inputs.cache.invalidate(key)
            raise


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
    """vLLM reads its table of rotations unchecked. By `WithinLimits`, the gaps at most double a position."""
    text = model_config.hf_config.text_config
    text.max_position_embeddings = max(text.max_position_embeddings, 2 * model_config.max_model_len)
