"""Results grouped into arms, whose members differ only in their seed; and what makes a comparison unfair."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from vlm_merger.evaluation.result import warnings_of
from vlm_merger.model.errors import UserError
from vlm_merger.reports.results import Result

SAME_PIXELS = 0.15  # rounding to whole blocks moves a small picture's area by about this much
# Of a run's identity. Older results lack them, and may be other seeds of the same recipe.
LATER_KEYS = ("media", "merger_options", "model_settings", "teacher_settings")


@dataclass
class Arm:
    name: str
    results: list[Result]

    @property
    def facts(self) -> dict[str, Any]:
        return self.results[0].facts

    @property
    def shrink(self) -> float:
        return self.facts.get("resolution", {}).get("shrink", 1)

    @property
    def visual_tokens(self) -> float | None:
        return self.facts.get("visual_tokens")

    @property
    def stock_size(self) -> int:
        return self.facts.get("stock_size", 2)

    @property
    def token_patches(self) -> float:
        return self.facts.get("patches_per_token") or self.facts["size"] ** 2

    @property
    def prefill_ms(self) -> float | None:
        times = [timing["ms"] for result in self.results if (timing := result.facts.get("prefill"))]
        return min(times, default=None)

    def scores(self, tasks: Sequence[str]) -> list[float]:
        """For each seed, the mean of the tasks."""
        return [mean(result.tasks[task].score for task in tasks) for result in self.results]


def is_set(key: str, value: Any) -> bool:
    return value is not None and key not in LATER_KEYS


def has_same_data(result: Result, other: Result) -> bool | None:
    """Of their training. None where that is unknown: an export that is away from its run does not name its data."""
    if len(result.training) != len(other.training):
        return False
    pairs = [
        (a["settings"].get("data"), b["settings"].get("data"))
        for a, b in zip(result.training, other.training, strict=True)
    ]
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return False
    return None if any(None in pair for pair in pairs) and not result.lengths else True


def recipe(result: Result) -> str:
    """All but the seed and the data. Results of which too little is known are never taken for seeds of others."""
    seeded = ("seed", "data") if result.lengths else ("seed", "data", "model")  # the last names the first weights
    stages = [
        [
            stage["step"],
            {key: value for key, value in stage["settings"].items() if key not in seeded and is_set(key, value)},
        ]
        for stage in result.training
    ]
    model = [result.facts.get(key) for key in ("merger", "merger_spec", "parameters", "resolution", "dtype")]
    return json.dumps([stages, model, sorted(result.tasks)], sort_keys=True) if stages else str(result.path)


def default_name(result: Result) -> str:
    shrunk = result.facts.get("resolution", {}).get("shrink", 1) != 1
    name = next(filter(None, map(result.facts.get, ("merger", "attention", "model_name"))), result.path)
    return str(name) + ", inherited" * result.facts.get("inherited", False) + ", shrunk" * shrunk


def group(results: Sequence[tuple[str | None, Result]]) -> list[Arm]:
    """A result comes with the name that the user or a study gave it, if any."""
    named: dict[str, Arm] = {}
    unnamed: list[Arm] = []
    for name, result in results:
        if name:
            named.setdefault(name, Arm(name, [])).results.append(result)
            continue
        alike = (
            arm for arm in unnamed if recipe(arm.results[0]) == recipe(result) and has_same_data(arm.results[0], result)
        )
        if arm := next((arm for arm in alike if result.seeds not in [other.seeds for other in arm.results]), None):
            arm.results.append(result)
        else:
            unnamed.append(Arm(default_name(result), [result]))
    counts = Counter([*named, *(arm.name for arm in unnamed)])
    for arm in unnamed:
        arm.name += f" ({arm.results[0].path})" * (counts[arm.name] > 1)
    return [*named.values(), *unnamed]


def is_default_baseline(arm: Arm) -> bool:
    stock = f"mlp {arm.stock_size}×{arm.stock_size}"
    return arm.facts.get("attention") == "attention" or (arm.facts.get("merger") == stock and arm.shrink == 1)


def choose_baseline(arms: list[Arm], name: str | None) -> Arm | None:
    if name is None:
        return next(filter(is_default_baseline, arms), None)
    for arm in arms:
        if arm.name.replace("×", "x") == name.replace("×", "x"):
            return arm
    raise UserError(f"The baseline {name!r} is not among the arms: {', '.join(arm.name for arm in arms)}.")


def caps_differ(pairs: list[tuple[dict[str, Any], dict[str, Any]]], ratio: float = 1) -> bool:
    """Of pairs of resolutions. A cap on pixels may also be `ratio` times the other's."""
    return any(
        ours.get(key) != theirs.get(key)
        and not (key.endswith("_pixels") and math.isclose(ours.get(key, 0), ratio * theirs.get(key, 0), rel_tol=1e-3))
        for ours, theirs in pairs
        for key in (ours.keys() | theirs.keys()) - {"shrink"}
    )


def other_caps(name: str, result: Result, reference: str, first: Result) -> list[str]:
    """Caps that are equal in tokens are the paper's own design, so they are stated and not called unfair."""
    ours, theirs = (each.facts.get("resolution") for each in (result, first))
    if ours is None or theirs is None:
        return []
    sides = [each.facts.get("size", 1) * each.facts["resolution"].get("shrink", 1) for each in (result, first)]
    stages = zip(result.training, first.training, strict=False)
    resolutions = {
        "trained on other pixels": [
            (a["settings"].get("resolution", {}), b["settings"].get("resolution", {})) for a, b in stages
        ],
        "was evaluated under other pixel or frame caps": [(ours, theirs)],
    }
    found = []
    for fault, pairs in resolutions.items():
        if caps_differ(pairs, (sides[0] / sides[1]) ** 2):
            found.append(f"{name} {fault} than {reference}.")
        elif caps_differ(pairs):
            found.append(
                f"{name} and {reference} have caps that are equal in tokens, as in the paper, "
                "so the larger blocks may see more pixels."
            )
    return found


def of_stages(*keys: str) -> Callable[[Result], Any]:
    return lambda result: [[stage["settings"].get(key) for key in keys] for stage in result.training]


def of_settings(*keys: str) -> Callable[[Result], Any]:
    return lambda result: [result.facts.get("settings", {}).get(key) for key in keys]


# For results that say how their model was trained.
TRAINING: dict[str, Callable[[Result], Any]] = {
    "trained on another number of samples": lambda r: [(stage["step"], stage["batch_size"]) for stage in r.training],
    "learned from another source of answers": of_stages("teacher"),
    "trained other parts": of_stages("train", "lora"),
    "trained on other lengths": of_stages("max_length"),
}
# For results of `vlm-merger eval`.
EVALUATION: dict[str, Callable[[Result], Any]] = {
    "is of another family": lambda r: r.facts.get("family", "qwen3_vl"),
    "was evaluated on other data": lambda r: r.facts.get("data_fingerprint"),
    "was evaluated with other settings": of_settings("limit", "max_new_tokens", "generation", "system"),
}
# For results of `lm eval`.
NEEDLES: dict[str, Callable[[Result], Any]] = {
    "trained on other lengths or needles": of_stages("length", "ramp", "needles"),
    "has another shape": of_stages("model"),
    "has other blocks or windows": lambda r: [
        [stage["settings"]["attention"][key] for key in ("block", "window", "top_k")] for stage in r.training
    ],
    "was evaluated on other haystacks": lambda r: r.facts["data_fingerprint"],
    "was evaluated with other settings": of_settings("samples", "seed", "gap"),
}


def scored_unalike(results: Sequence[Result]) -> str | None:
    """Why a difference between these results would come from their evaluation, and not from their models."""
    if len({result.facts.get("media_fingerprint") for result in results} - {None}) > 1:
        return "they were evaluated on other pictures. Evaluate them on one set."
    if len({result.facts.get("data_fingerprint") for result in results} - {None}) > 1:
        asked = [
            {(name, key): a.question for name, task in r.tasks.items() for key, a in task.answers.items()}
            for r in results
        ]
        if any(own[key] != asked[0][key] for own in asked for key in own.keys() & asked[0].keys()):
            return "they were asked other questions. Evaluate them on one set."
    # The usual limit follows the references' tokens, so only within a family does another limit mean another setting.
    limits = [(r.facts.get("family", "qwen3_vl"), r.facts.get("settings", {}).get("max_new_tokens")) for r in results]
    for result, (family, limit) in zip(results, limits, strict=True):
        is_lower = limit and any(family == other and (more or 0) > limit for other, more in limits)
        if is_lower and result.facts.get("cut"):
            return f"only some had their answers cut at {limit:,} tokens. Evaluate them with one --max-new-tokens."
    return None


def caveats_of(facts: dict[str, Any]) -> list[str]:
    """Of one result, whatever it is compared with."""
    unreadable = facts.get("unreadable")
    return [f"{unreadable} unreadable questions count as wrong."] * bool(unreadable) + warnings_of(facts)


def by_arms(caveats: dict[str, list[str]]) -> list[str]:
    """What holds for every arm is said once."""
    shared = [text for text in next(iter(caveats.values())) if all(text in own for own in caveats.values())]
    return shared + [f"{name}: {text}" for name, own in caveats.items() for text in own if text not in shared]


def unfairness(arms: list[Arm], reference: Arm) -> list[str]:
    """How each arm's conditions differ from the reference's."""
    first, found = reference.results[0], []
    for arm in arms:
        for result in arm.results:
            checks = TRAINING if result.training and first.training else {}
            checks = checks | (EVALUATION if "resolution" in result.facts and "resolution" in first.facts else {})
            checks = checks | (NEEDLES if result.lengths and first.lengths else {})
            faults = [fault for fault, fact in checks.items() if fact(result) != fact(first)]
            same_data = has_same_data(result, first) if result.training and first.training else True
            if same_data is None and arm is not reference:
                found.append(f"Whether {arm.name} trained on the same data as {reference.name} is not recorded.")
            elif same_data is False:
                faults.insert(0, "trained on other data")
            found += [f"{arm.name} {fault} than {reference.name}." for fault in faults]
            found += other_caps(arm.name, result, reference.name, first)
            found += [f"{arm.name}: {caveat}" for caveat in caveats_of(result.facts)]
            if len({r.facts.get("media_fingerprint") for r in (result, first)} - {None}) > 1 and not faults:
                found.append(f"{arm.name} was evaluated on other pictures than {reference.name}.")
            if any(stage["step"] < stage["steps"] for stage in result.training):
                found.append(f"{arm.name} had not finished its training.")
        trained = [result for result in arm.results if result.training]
        if any(
            recipe(result) != recipe(trained[0]) or has_same_data(result, trained[0]) is False for result in trained
        ):
            found.append(f"The results named {arm.name} differ in more than their seed.")
        if not arm.results[0].training:
            found.append(f"How {arm.name} was trained is not recorded.")
        if arm.visual_tokens and reference.visual_tokens and "size" in arm.facts:
            ratio = arm.visual_tokens / reference.visual_tokens * arm.token_patches / reference.token_patches
            if abs(ratio - 1) > SAME_PIXELS:
                who = "it" if arm.shrink > reference.shrink else reference.name
                why = f", as {who} shrinks its pictures" * (arm.shrink != reference.shrink)
                found.append(f"{arm.name} saw {ratio:.0%} of the pixels that {reference.name} saw{why}.")
    return list(dict.fromkeys(found))
