"""The presets for a stage's resolution: the authors' caps in tokens, and the model's own in pixels."""

from dataclasses import asdict, replace
from typing import Any, Literal

from vlm_merger.model.sizing import Resolution

Caps = Literal["auto", "authors", "model"]

# qwen-vl-utils' defaults, in tokens. The caps of one kind of media apply together or not at all.
AUTHORS_TOKENS = {
    "pictures": {"min_pixels": 4, "max_pixels": 16_384},
    "videos": {"min_frame_pixels": 128, "max_frame_pixels": 768, "max_video_pixels": 230_400},
}


def preset(caps: Caps, block: int, own: Resolution, stated: dict[str, Any]) -> dict[str, int]:
    """The fields of `own` that `caps` changes. `block` is a token's side in pixels, and `stated` the stage's own caps.

    Only `authors` replaces caps that someone chose, which are those that are neither Qwen3-VL's nor the authors'.
    """
    found: dict[str, int] = {}
    for tokens in AUTHORS_TOKENS.values():
        authors = {key: count * own.coarse(block) ** 2 for key, count in tokens.items()}
        stock = {key: value for key, value in asdict(Resolution()).items() if key in tokens}
        is_authors, is_stock = replace(own, **authors) == own, replace(own, **stock) == own
        if caps == "authors" or (caps == "auto" and is_stock and not stated.keys() & tokens.keys()):
            found |= authors
        elif caps == "model" and is_authors:  # an earlier stage set them
            found |= stock
    return found


def unlike_the_authors(resolution: Resolution, block: int) -> list[str]:
    """The kinds of media that have other caps."""
    area, caps = resolution.coarse(block) ** 2, asdict(resolution)
    return [kind for kind, tokens in AUTHORS_TOKENS.items() if any(caps[key] != n * area for key, n in tokens.items())]
