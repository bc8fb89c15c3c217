"""The inputs of an elastic model, which say by their shape what block size they were cut for.

A fixed model takes patches [N,P] and grids that count patches. An elastic one takes blocks [B,T,P] and grids that count
blocks. So the model has no size to set, and cannot disagree with its processor.
"""

import math

from torch import Tensor


def in_patches(blocks_thw: Tensor, size: int) -> Tensor:
    return blocks_thw * blocks_thw.new_tensor([1, size, size])


def to_elastic(patches: Tensor, grid_thw: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[N,P] → [B,T,P], each with its grids [items,3]."""
    return patches.unflatten(0, (-1, size**2)), grid_thw // grid_thw.new_tensor([1, size, size])


def from_elastic(blocks: Tensor, blocks_thw: Tensor) -> tuple[Tensor, Tensor, int]:
    """The inverse of `to_elastic`."""
    size = math.isqrt(blocks.shape[1])
    return blocks.flatten(0, 1), in_patches(blocks_thw, size), size
