"""Compressors by name. docs/custom-compressors.md describes the interface."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

from torch import nn

from .attention_pool import AttentionPool
from .concat import Concatenate
from .conv_pool import ConvPool
from .drop import Drop
from .errors import UserError
from .mean_pool import MeanPool
from .ttr import TTR
from .ttr_multi import MultiTTR

COMPRESSORS: dict[str, Callable[..., nn.Module]] = {
    "mlp": Concatenate,
    "ttr": TTR,
    "ttr_conv": partial(TTR, conv=True),
    "ttr_multi": MultiTTR,
    "mean": MeanPool,
    "attention": AttentionPool,
    "ldp": ConvPool,
}
# Whole mergers that choose among the tokens of the source's own. They have neither compressor nor projector.
SELECTORS = {"drop": Drop}
SIZES = range(2, 9)


def build_compressor(kind: str, dim: int, size: int, **options: Any) -> nn.Module:
    """A module (x [N,d], grid_thw) → [N/size², d]. `mlp` only concatenates, so its output is size²·d wide."""
    if kind not in COMPRESSORS:
        raise UserError(f"Unknown merger {kind!r}. Choose from {', '.join(COMPRESSORS)}, or give FILE.py:CLASS.")
    require_valid_size(size)
    try:
        signature(COMPRESSORS[kind]).bind(dim, size, **options)
    except TypeError as error:
        raise UserError(f"Merger {kind!r} {error}.") from error
    return COMPRESSORS[kind](dim, size, **options)


def require_valid_size(size: int) -> None:
    if size not in SIZES:
        raise UserError(f"The block size must be from {SIZES[0]} to {SIZES[-1]}, not {size}.")


def require_size(size: int, sizes: Sequence[int]) -> None:
    if size not in sizes:
        raise UserError(f"This model takes blocks of size {' or '.join(map(str, sizes))}, not {size}.")
