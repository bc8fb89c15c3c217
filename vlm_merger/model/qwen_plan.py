"""How a plan gets from Qwen's processor to the model.

It rides in the pixels, as a few more columns. So it is batched, repeated for beams and moved along with them by any
code that knows Qwen's inputs, and a stock model refuses it.
"""

from typing import Any

import torch
from torch import Tensor

from .plan import Plan, gaps_after

PLAN_COLUMNS = 4  # the bytes of an int32, since bfloat16 holds a byte exactly
TOKEN_TYPES = 3  # text, image, video
PIXEL_KEYS = {1: "pixel_values", 2: "pixel_values_videos"}  # by token type


def with_plan(patches: Tensor, plan: Plan, size: int) -> Tensor:
    """[N,P] → [N,P+4]."""
    codes = 2 * plan.offsets + plan.kept.repeat_interleave(size**2)
    return torch.cat([patches, codes.int().unsqueeze(1).view(torch.uint8).to(patches)], dim=1)


def plan_in(pixels: Tensor, size: int) -> Plan:
    """The plan that `with_plan` put in."""
    codes = pixels[:, -PLAN_COLUMNS:].to(torch.uint8).contiguous().view(torch.int32).flatten().long()
    return Plan(codes // 2, codes[:: size**2] % 2 == 1)


def with_gaps(types: Tensor, inputs: dict[str, Any], size: int) -> Tensor:
    """mm_token_type_ids [R,L] → the same, plus 3 for each block that is left out after a token.

    The stock code finds positions from the types and the grids alone, so the gaps must come with one of those.
    """
    types = types.long() % TOKEN_TYPES
    for kind, key in PIXEL_KEYS.items():
        if inputs.get(key) is not None:
            types[types == kind] += TOKEN_TYPES * gaps_after(plan_in(inputs[key], size).kept).to(types.device)
    return types
