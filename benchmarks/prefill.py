"""Time to the first token and the size of the KV cache, by merger. At 4B on a GPU; scaled down on a CPU."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from benchmarks.common import DEVICE, best_times, scaled_4b, table
from vlm_merger.data.encoding import view_of
from vlm_merger.data.sample import Media
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.modeling import MergerVLConfig, MergerVLForConditionalGeneration
from vlm_merger.model.sizing import Resolution

SHAPES = scaled_4b(1, 1) if DEVICE.type == "cuda" else scaled_4b(4, 6)
MERGERS = [("mlp", 2), ("ttr_conv", 2), ("mlp", 3), ("ttr_conv", 3), ("ttr_conv", 4)]
WORKLOADS = {
    "1152×1152": Media("image", [], height=1152, width=1152),
    "64 frames of 384×384": Media("video", [], height=384, width=384, frames=64, fps=2),
}


def build(kind: str, size: int) -> Any:
    shapes = SHAPES.with_merger(MergerSpec(kind), size)
    config = MergerVLConfig(
        vision_config=asdict(shapes.vision), text_config=asdict(shapes.text), merger={"kind": kind}, image_token_id=1
    )
    with DEVICE:
        return MergerVLForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()


def inputs_for(media: Media, size: int) -> dict[str, torch.Tensor]:
    """Each pair of frames is a span of its own, with eight tokens of text before it; a question of 24 follows."""
    t, h, w = view_of(media, Resolution(), 16 * size).grid(16)
    ids = torch.tensor([([0] * 8 + [1] * (h * w // size**2)) * t + [0] * 24])
    inputs = {"input_ids": ids, "mm_token_type_ids": ids, "image_grid_thw": torch.tensor([[1, h, w]] * t)}
    return {key: value.to(DEVICE) for key, value in (inputs | {"pixel_values": torch.randn(t * h * w, 1536)}).items()}


@torch.inference_mode()
def prefill(model: Any, inputs: dict[str, torch.Tensor]) -> int:
    """Returns the cache's bytes."""
    output = model(**inputs, use_cache=True, logits_to_keep=1)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def main() -> None:
    models = {merger: build(*merger) for merger in MERGERS}
    for name, media in WORKLOADS.items():
        inputs = {merger: inputs_for(media, merger[1]) for merger in MERGERS}
        works = {merger: partial(prefill, models[merger], inputs[merger]) for merger in MERGERS}
        caches, times = {merger: work() for merger, work in works.items()}, best_times(works, repeats=2)
        table([
            {
                name: f"{kind} {size}×{size}",
                "visual tokens": f"{inputs[kind, size]['input_ids'].sum():,}",
                "prefill, ms": f"{times[kind, size] * 1e3:,.0f}",
                "against mlp 2×2": f"{times[kind, size] / times['mlp', 2]:.2f}",
                "KV cache, MiB": f"{caches[kind, size] / 2**20:.1f}",
            }
            for kind, size in MERGERS
        ])  # fmt: skip


if __name__ == "__main__":
    main()
