"""The model types that work. Each has the folder of its name here; docs/families.md says what it takes."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from vlm_merger.model.errors import UserError

if TYPE_CHECKING:
    from vlm_merger.families.family import Family

FAMILIES = {
    "qwen3_vl": "Qwen3-VL",
    "qwen3_vl_moe": "Qwen3-VL-MoE",
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5-MoE",
    "qwen4": "Qwen4",
    "qwen4_moe": "Qwen4-MoE",
    "qwen4_exp": "Qwen4-Exp",
    "idefics3": "SmolVLM",
    "smolvlm": "SmolVLM2",
}
# vLLM has no dense Qwen4, and opens Qwen4-MoE only through an adapter for the stock config.
IN_VLLM = [name for name in FAMILIES if name not in ("qwen4", "qwen4_moe")]


def stock_type(model_type: str) -> str:
    """An export with code has a type of its own, so that transformers does not take it for a stock model."""
    return "qwen3_vl" if model_type == "vlm_merger" else model_type.removeprefix("vlm_merger_")


def supported() -> str:
    return ", ".join(f"{title} ({name})" for name, title in FAMILIES.items())


@cache
def family_of(model_type: str) -> "Family":
    name = stock_type(model_type)
    try:
        return import_module(f"{__name__}.{name}.family").FAMILY
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("transformers."):
            raise
        raise UserError(f"{FAMILIES[name]} needs a newer transformers: pip install --upgrade transformers") from None
