"""What a plan saves on real media. Unlike the other estimates it needs their pixels."""

import math
from collections.abc import Iterable
from typing import TypedDict

from vlm_merger.data.encoding import Encoded
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.plan import joined


class PlanCost(TypedDict):
    """Totals. FLOPs are those of the ViT, the mergers, and the LM on the visual tokens."""

    patches: int
    computed_patches: int
    visual_tokens: int
    unplanned_visual_tokens: int
    prefill_flops: float
    unplanned_prefill_flops: float


def cost_of(samples: Iterable[Encoded], shapes: Shapes) -> PlanCost:
    cost = PlanCost(
        patches=0, computed_patches=0, visual_tokens=0, unplanned_visual_tokens=0, prefill_flops=0,
        unplanned_prefill_flops=0,
    )  # fmt: skip
    for sample in samples:
        grids, tokens = sample.grids, sample.visual_tokens
        offsets = joined(sample.plans).offsets if sample.plans else None
        every_token = tokens + sum(int((~plan.kept).sum()) for plan in sample.plans)
        cost["patches"] += sum(map(math.prod, grids))
        cost["computed_patches"] += sum(sample.computed)
        cost["visual_tokens"] += tokens
        cost["unplanned_visual_tokens"] += every_token
        cost["prefill_flops"] += shapes.flops(grids, tokens, bool(grids), offsets).forward
        cost["unplanned_prefill_flops"] += shapes.flops(grids, every_token, bool(grids)).forward
    return cost


def share_of_flops(cost: PlanCost) -> float:
    return cost["prefill_flops"] / cost["unplanned_prefill_flops"] if cost["patches"] else 1.0


def describe(cost: PlanCost) -> str:
    return (
        f"The ViT computes {cost['computed_patches']:,} of {cost['patches']:,} patches, and the LM gets "
        f"{cost['visual_tokens']:,} of {cost['unplanned_visual_tokens']:,} visual tokens. "
        f"That takes {share_of_flops(cost):.0%} of the FLOPs."
    )
