"""FLOPs of training."""

from dataclasses import replace

from vlm_merger.data.encoding import view_of
from vlm_merger.data.sample import Sample
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.sizing import Resolution

CHARACTERS_PER_TOKEN = 4
STOCK_4B = Shapes()


def blind_cost(sample: Sample, resolution: Resolution, max_length: int) -> float:
    """What the sample would cost stock Qwen3-VL-4B, whatever the merger and tokenizer are."""
    grids = [view_of(media, replace(resolution, shrink=1), block=32).grid(patch=16) for media in sample.media]
    tokens = min(max_length, STOCK_4B.visual_tokens(grids) + sample.characters // CHARACTERS_PER_TOKEN)
    return STOCK_4B.flops(grids, tokens, 0).training(llm_trains=True, vision_trains=False)
