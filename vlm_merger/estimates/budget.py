"""What each merger makes of the same pixels, and of the same tokens. No weights are read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NotRequired

from vlm_merger.estimates.equal_tokens import Allowance, allowance
from vlm_merger.estimates.skipping import PlanCost, share_of_flops
from vlm_merger.estimates.workload import Cost, Workload
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import Resolution

PAPER_KINDS = ("mlp", "ttr", "ttr_conv")
USUAL_SIZES = {2: (2, 3, 4), 3: (3, 4, 5), 4: (4, 5, 6, 8)}  # by the stock size


class BudgetRow(Cost):
    merger: str
    size: int
    shrink: float
    boldness: int  # 0 where nothing is skipped
    planned_samples: NotRequired[int]  # whose pixels were read. The others are taken to save as much
    samples: int
    merger_parameters: int
    kv_cache_bytes: int
    state_bytes: int  # of linear attention, which no number of tokens changes
    tokens_saved: float
    flops_saved: float
    max_tokens: int | None
    equal_tokens: Allowance | None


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
) -> list[BudgetRow]:
    """For one picture or video, `max_tokens` is what the stock merger takes unless told."""
    sizes = sizes or USUAL_SIZES[model.stock_size]
    rows: list[BudgetRow] = []
    samples = workload.samples.total()
    for shapes, shrink in arms(model, resolution.shrink, kinds, sizes):
        cost = workload.measure(shapes, replace(resolution, shrink=shrink))
        if not cost["visual_tokens"]:
            raise UserError("There are no pictures or videos to count.")
        stock = rows[0] if rows else cost
        limit = max_tokens or (stock["visual_tokens"] if workload.single else None)
        row: BudgetRow = {
            "merger": shapes.merger.kind.rpartition(":")[2],
            "size": shapes.vision.spatial_merge_size,
            "shrink": shrink,
            "boldness": 0,
            "samples": samples,
            "merger_parameters": shapes.merger_parameters,
            **cost,
            "kv_cache_bytes": cost["visual_tokens"] * shapes.kv_bytes_per_token,
            "state_bytes": samples * shapes.layers.state_bytes,
            "tokens_saved": 1 - cost["visual_tokens"] / stock["visual_tokens"],
            "flops_saved": 1 - cost["prefill_flops"] / stock["prefill_flops"],
            "max_tokens": limit,
            "equal_tokens": allowance(workload, limit, shapes, replace(resolution, shrink=1)) if limit else None,
        }
        rows.append(row)
    return rows


def skipping_row(rows: list[BudgetRow], model: Shapes, resolution: Resolution, cost: PlanCost, read: int) -> BudgetRow:
    """The model's own among `rows`, under a plan that has this `cost` on `read` of the samples."""
    name = model.merger.kind.rpartition(":")[2], model.vision.spatial_merge_size, resolution.shrink
    row = next(row for row in rows if (row["merger"], row["size"], row["shrink"]) == name).copy()
    row["boldness"], row["planned_samples"], row["equal_tokens"] = resolution.boldness, read, None
    row["visual_tokens"] = round(row["visual_tokens"] * cost["visual_tokens"] / cost["unplanned_visual_tokens"])
    row["prefill_flops"] *= share_of_flops(cost)
    row["kv_cache_bytes"] = row["visual_tokens"] * model.kv_bytes_per_token
    row["tokens_saved"] = 1 - row["visual_tokens"] / rows[0]["visual_tokens"]
    row["flops_saved"] = 1 - row["prefill_flops"] / rows[0]["prefill_flops"]
    return row
