"""Each variant's classes, such as MergerQwen3_5ForConditionalGeneration. An export's config points here.

Each is transformers' own class with one of the family's in front. They are made on first use, so that a variant which
the installed transformers lacks does not break the others.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .errors import UserError
from .qwen import AnyTowersConfig, QwenBody, QwenConfig, QwenTower, QwenVLM
from .smolvlm import SmolBody, SmolConfig, SmolTower, SmolVLM
from .variants import VARIANTS, Variant
from .vlm import VLM

# A family's config, tower, body and model, and how the name of transformers' tower ends.
BASES = {
    "qwen": (QwenConfig, QwenTower, QwenBody, QwenVLM, "VisionModel"),
    "smolvlm": (SmolConfig, SmolTower, SmolBody, SmolVLM, "VisionTransformer"),
}


def is_installed(variant: Variant) -> bool:
    return find_spec(f"transformers.models.{variant.name}") is not None


@cache
def model_class(variant: Variant) -> type[VLM]:
    if not is_installed(variant):
        raise UserError(f"{variant.title} needs a newer transformers: pip install --upgrade transformers")
    stock = import_module(f"transformers.models.{variant.name}.modeling_{variant.name}")

    def subclass(base: type, ending: str, **attributes: Any) -> Any:
        name = variant.own_prefix + ending
        bases = base, getattr(stock, variant.prefix + ending)
        globals()[name] = type(name, bases, {"__module__": __name__, **attributes})
        return globals()[name]

    config_base, tower_base, body_base, model_base, tower_ending = BASES[variant.family]
    if "any_towers" in variant.traits:
        config_base = AnyTowersConfig
    config = subclass(config_base, "Config", model_type=variant.own_type)
    vision_config = getattr(stock, variant.prefix + tower_ending).config_class
    tower = subclass(tower_base, tower_ending, config_class=vision_config)
    body = subclass(body_base, "Model", config_class=config, tower_class=tower)
    return subclass(model_base, "ForConditionalGeneration", config_class=config, body_class=body)


def __getattr__(name: str) -> type:
    """transformers and pickle ask for a class by its name."""
    for variant in VARIANTS:
        if name in [variant.own_prefix + ending for ending in ("Config", "Model", "ForConditionalGeneration")]:
            model_class(variant)
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]
