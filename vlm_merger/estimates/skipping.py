"""What a plan saves on real media. Unlike the other estimates it needs their pixels."""

import math
from dataclasses import dataclass

from vlm_merger.data.encoding import Encoded
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.plan import joined

PLAN_COUNTS = (
    "Skipping repeats, the ViT computes {computed_patches:,} of {patches:,} patches, "
    "and the LM gets {visual_tokens:,} of {unplanned_visual_tokens:,} visual tokens. "
    "That is {flops_share:.0%} of the FLOPs to the first token."
)


@dataclass(frozen=True)
class PlanCost:
    """FLOPs are those of one forward pass, up to the first token."""

    patches: int
    computed_patches: int
    visual_tokens: int
    unplanned_visual_tokens: int
    flops: float
    unplanned_flops: float
    flops_share: float


def cost_of(encoded: Encoded, shapes: Shapes) -> PlanCost:
    tokens = len(encoded.input_ids)
    offsets = joined(encoded.plans).offsets if encoded.plans else None
    left_out = sum(int((~plan.kept).sum()) for plan in encoded.plans)
    flops = shapes.flops(encoded.grids, tokens, 1, offsets).forward
    unplanned = shapes.flops(encoded.grids, tokens + left_out, 1).forward
    return PlanCost(
        patches=sum(map(math.prod, encoded.grids)),
        computed_patches=sum(encoded.computed),
        visual_tokens=encoded.visual_tokens,
        unplanned_visual_tokens=encoded.visual_tokens + left_out,
        flops=flops,
        unplanned_flops=unplanned,
        flops_share=flops / unplanned,
    )
