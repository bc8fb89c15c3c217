"""Stock models with random weights and a small tokenizer, for runs with no network."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from vlm_merger.data.synthetic import scenes
from vlm_merger.families import FAMILIES, family_of
from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.tiny import VISION
from vlm_merger.families.tiny import TEXT
from vlm_merger.support.files import atomic_folder

# As a demo's or study's tower, each is written on the spot.
RANDOM_MODELS = {f"random-{name.replace('_', '-')}": name for name in FAMILIES}
RANDOM_MODEL = "random-qwen3-vl"


def write_random_qwen3_vl(
    out: Path,
    texts: Iterable[str] = (),
    vision: dict[str, Any] = VISION,
    text: dict[str, Any] = TEXT,
    tied: bool = True,
    dtype: torch.dtype = torch.float32,
) -> None:
    tiny.write_random(family_of("qwen3_vl").stock_class, out, texts, vision, text, tied, dtype)


def write_random_model(folder: Path, model_type: str = "qwen3_vl") -> None:
    """Once, with a tokenizer that knows the words of the simple synthetic sets."""
    if not folder.exists():
        drawn = [kind(random.Random(0)) for kind in (scenes.words, scenes.charts, scenes.pairs, scenes.videos)]
        texts = [*scenes.WORDS, *scenes.COLOURS, *(question for scene in drawn for question, _ in scene.rounds)]
        with atomic_folder(folder) as scratch:
            family_of(model_type).write_random(scratch, texts)
