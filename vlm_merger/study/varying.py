"""A study's `vary`: arms from lists of values."""

import math
import re
from functools import reduce
from itertools import product
from typing import Any

from vlm_merger.errors import UserError
from vlm_merger.settings import merge

MOST_ARMS = 200
Key = tuple[str, ...]


def axes_of(vary: dict[str, Any], above: Key = ()) -> dict[Key, list[Any]]:
    """A key may be dotted or nested, and its values a list or a,b,c."""
    axes: dict[Key, list[Any]] = {}
    for name, values in vary.items():
        key = *above, *str(name).split(".")
        if isinstance(values, dict):
            axes |= axes_of(values, key)
        elif values is not None:
            axes[key] = values.split(",") if isinstance(values, str) else values
            if not isinstance(axes[key], list) or not axes[key]:
                raise UserError(f"vary.{'.'.join(key)} must be a list of values")
    return axes


def label(key: Key, value: Any) -> str:
    text = re.sub(r"[^A-Za-z0-9._+-]+", "_", str(value)).strip("_")
    return text if key == ("model", "merger") else f"{text}x{text}" if key == ("model", "size") else key[-1] + text


def varied(arms: dict[str, Any], vary: dict[str, Any]) -> dict[str, Any]:
    """Each is named after its values: ttr-3x3, or ttr-lr0.001."""
    if not (axes := axes_of(vary)):
        return arms
    if (count := max(len(arms), 1) * math.prod(map(len, axes.values()))) > MOST_ARMS:
        raise UserError(f"vary makes {count:,} arms, and the limit is {MOST_ARMS}")
    found = {}
    for (name, changes), *values in product((arms or {"": {}}).items(), *axes.values()):
        for key, value in zip(axes, values, strict=True):
            name = f"{name}-{label(key, value)}".lstrip("-")
            changes = merge(changes, reduce(lambda inner, part: {part: inner}, reversed(key), value))
        if name in found:
            raise UserError(f"vary makes the arm {name} twice")
        found[name] = changes
    return found
