"""What the tools need to know of Qwen and of SmolVLM. model/variants.py lists the variants of each."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from vlm_merger.model.variants import VARIANTS, Variant, variant_of

if TYPE_CHECKING:
    from vlm_merger.families.family import Family

FAMILIES = {variant.name: variant.title for variant in VARIANTS}


def family_of(model_type: str) -> "Family":
    """By a stock type, or by ours. Both give the same object."""
    variant = variant_of(model_type)
    assert variant, f"{model_type} is no variant"
    return load_family(variant)


@cache
def load_family(variant: Variant) -> "Family":
    """The family's code is imported only now, since that takes seconds."""
    return import_module(f"{__name__}.{variant.family}.family").FAMILY(variant)
