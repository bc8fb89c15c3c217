"""Which arms a study runs: those written, those that `vary` makes, and those chosen by name."""

import math
import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from itertools import product
from typing import Any

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.model.compressors import COMPRESSORS, SELECTORS
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import merge, override

MOST_ARMS = 200
KINDS = {*COMPRESSORS, *SELECTORS}
PLAIN_WORDS = {"mean", "attention", "drop"}  # they name a merger only at the start of a name
ALIKE = 0.75  # a new name that is this similar to an arm's is taken for a slip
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
    if key == ("model", "merger"):
        return text
    return f"{text}x{text}" if key == ("model", "size") else key[-1] + text


def nested(key: Key, value: Any) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def varied(arms: dict[str, Any], vary: dict[str, Any]) -> dict[str, Any]:
    """Each is named after its values: ttr-3x3, or ttr-lr0.001."""
    axes = axes_of(vary)
    if not axes:
        return arms
    arms = arms or {"": {}}
    count = len(arms) * math.prod(map(len, axes.values()))
    if count > MOST_ARMS:
        raise UserError(f"vary makes {count:,} arms, and the limit is {MOST_ARMS}")
    found = {}
    for (name, changes), *values in product(arms.items(), *axes.values()):
        for key, value in zip(axes, values, strict=True):
            name = f"{name}-{label(key, value)}".lstrip("-")
            changes = merge(changes, nested(key, value))
        if name in found:
            raise UserError(f"vary makes the arm {name} twice")
        found[name] = changes
    return found


def overridden(content: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """In the file, an arm with no body is the base itself. In the result, None is an arm that an override dropped."""
    written = content.get("arms") or {}
    if isinstance(written, dict):
        written = {str(name): changes or {} for name, changes in written.items()}
    result = override(content | {"arms": written}, overrides)
    arms = result["arms"] or {}
    vary = result.get("vary") or {}
    if not all(isinstance(part, dict) for part in (written, arms, vary)):
        return result  # for the schema to refuse

    known = list(dict.fromkeys([*written, *varied(written, vary)]))
    keys = {assignment.partition("=")[0] for assignment in overrides}
    arms = {name: None if changes in ("none", "None") else changes for name, changes in arms.items()}
    for name, changes in arms.items():
        is_added_whole = bool(keys & {"arms", f"arms.{name}", f"arms.{name}.model.merger"})
        alike = get_close_matches(name, known, 1, ALIKE)
        if changes is None and name not in known:
            raise UserError(f"There is no arm {name!r} to drop. The arms are {', '.join(known)}.")
        if changes is not None and name in known and name not in written:
            raise UserError(f"The arm {name} is made by vary, so it can only be dropped. Change base, or vary.")
        if name not in known and not is_added_whole and alike:
            raise UserError(
                f"There is no arm {name!r}. Did you mean {alike[0]!r}? To add one, give arms.{name}.model.merger."
            )
    return result | {"arms": arms, "vary": vary}


def chosen(arms: dict[str, Any], vary: dict[str, Any], only: Sequence[str]) -> dict[str, Any]:
    """The arms that run. A name may be that of an arm as it is written, or of one that `vary` makes."""
    written = {name: changes for name, changes in arms.items() if changes is not None}
    if not written and arms.keys() - varied({}, vary).keys():  # or `vary` would go on with the base alone
        raise UserError("every arm is dropped")
    kept = {name: changes for name, changes in varied(written, vary).items() if arms.get(name, {}) is not None}
    if not kept:
        raise UserError("there are no arms. Give arms, or vary")
    wanted: set[str] = set()
    for name in map(str.strip, only):
        if name not in kept and name not in written:
            raise UserError(f"there is no arm {name!r} to run. The arms are {', '.join(kept)}")
        wanted.update([name] if name in kept else varied({name: written[name]}, vary))
    return {name: changes for name, changes in kept.items() if name in wanted or not only}


def misnaming(name: str, model: Assembly, named_kinds: Collection[str]) -> str | None:
    """What is wrong, if `name` states a merger or a block size that is not the model's.

    `ttr` may stand for any of its variants that is not among `named_kinds`, which the study names in full.
    """
    words = re.findall(r"ttr_conv|ttr_multi|[a-z]+", re.sub(r"ttr[-+]?(conv|multi)", r"ttr_\1", name.lower()))
    mergers = {word for word in words if word in KINDS and (word == words[0] or word not in PLAIN_WORDS)}
    is_variant = "ttr" in mergers and model.merger.startswith("ttr") and model.merger not in named_kinds
    if mergers and model.merger in KINDS and model.merger not in words and not is_variant:
        return f"the arm {name} has the merger {model.merger}, and its name says {' or '.join(sorted(mergers))}."
    sizes = {int(size) for size in re.findall(r"(?<!\d)(\d)[x×]\1(?!\d)", name)}
    if sizes and not sizes & {model.size, model.size * (model.shrink or 1), *(model.sizes or ())}:
        return f"the arm {name} has blocks of {model.size}×{model.size}, and its name says another size."
    return None
