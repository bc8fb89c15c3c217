"""What each merger makes of the same pixels, and of the same tokens. No weights are read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlm_merger.comparison.equal_tokens import allowance
from vlm_merger.comparison.workload import Workload
from vlm_merger.costs import Shapes
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import Resolution

PAPER_KINDS = ("mlp", "ttr", "ttr_conv")
USUAL_SIZES = {2: (2, 3, 4), 3: (3, 4, 5), 4: (4, 5, 6, 8)}  # by the stock size


def arms(model: Shapes, shrink: float, kinds: Sequence[str], sizes: Sequence[int]) -> list[tuple[Shapes, float]]:
    """The stock merger, each kind at each size, and the model's own for its namesake; each with its `shrink`."""
    named = [("mlp", model.stock_size), *((kind, size) for size in sizes for kind in kinds)]
    found = {(kind, size, 1.0): model.with_merger(MergerSpec(kind), size) for kind, size in named}
    found[model.merger.kind, model.vision.spatial_merge_size, shrink] = model
    return [(shapes, shrink) for (*_, shrink), shapes in found.items()]


def budget(
    workload: Workload,
    model: Shapes,
    resolution: Resolution,
    sizes: Sequence[int] | None = None,
    kinds: Sequence[str] = PAPER_KINDS,
    max_tokens: int | None = None,
) -> list[dict[str, Any]]:
    """For one picture or video, `max_tokens` is what the stock merger takes unless told."""
    sizes = sizes or USUAL_SIZES[model.stock_size]
    rows: list[dict[str, Any]] = []
    for shapes, shrink in arms(model, resolution.shrink, kinds, sizes):
        row: dict[str, Any] = {
            "merger": shapes.merger.kind.rpartition(":")[2],
            "size": shapes.vision.spatial_merge_size,
            "shrink": shrink,
        }
        row |= {"samples": workload.samples.total(), "merger_parameters": shapes.merger_parameters}
        rows.append(row := row | workload.measure(shapes, replace(resolution, shrink=shrink)))
        if not row["visual_tokens"]:
            raise ValueError("There are no pictures or videos to count.")
        limit = max_tokens or (rows[0]["visual_tokens"] if workload.single else None)
        row |= {
            "kv_cache_bytes": row["visual_tokens"] * shapes.kv_bytes_per_token,
            "state_bytes": row["samples"] * shapes.layers.state_bytes,
            "tokens_saved": 1 - row["visual_tokens"] / rows[0]["visual_tokens"],
            "flops_saved": 1 - row["prefill_flops"] / rows[0]["prefill_flops"],
            "max_tokens": limit,
            "equal_tokens": limit and allowance(workload, limit, shapes, replace(resolution, shrink=1)),
        }
    return rows
