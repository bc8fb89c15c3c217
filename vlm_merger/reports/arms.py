"""Results grouped into arms, whose members differ only in their seed; and what makes a comparison unfair."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from vlm_merger.evaluation.result import warnings_of
from vlm_merger.model.errors import UserError
from vlm_merger.reports.results import Result

SAME_PIXELS = 0.15  # rounding to whole blocks moves a small picture's area by about this much
# Of a run's identity. Older results lack them, and may be other seeds of the same recipe.
LATER_KEYS = ("media", "merger_options", "model_settings", "teacher_settings")

# What must be equal, by the warning for when it is not. These are for results that say how their model was trained,
Conditions = dict[str, Callable[[Result], Any]]
TRAINING: Conditions = {
    "trained on another number of samples": lambda r: [(stage["step"], stage["batch_size"]) for stage in r.training],
    "learned from another source of answers": lambda r: r.by_stage("teacher"),
    "trained other parts": lambda r: r.by_stage("train", "lora"),
    "trained on other lengths": lambda r: r.by_stage("max_length"),
}
# these for results of `eval`,
EVALUATION: Conditions = {
    "was evaluated on other data": lambda r: r.facts.get("data_fingerprint"),
    "was evaluated with other settings": lambda r: [
        r.settings.get(key) for key in ("limit", "max_new_tokens", "generation", "system")
    ],
}
# and these for results of `lm eval`.
NEEDLES: Conditions = {
    "trained on other lengths or needles": lambda r: r.by_stage("length", "ramp", "needles"),
    "has another shape": lambda r: r.by_stage("model"),
    "has other blocks or windows": lambda r: [
        [stage["settings"]["attention"][key] for key in ("block", "window", "top_k")] for stage in r.training
    ],
    "was evaluated on other haystacks": lambda r: r.facts["data_fingerprint"],
    "was evaluated with other settings": lambda r: [r.settings.get(key) for key in ("samples", "seed", "gap")],
}


@dataclass
class Arm:
    name: str
    results: list[Result]

    @property
    def facts(self) -> dict[str, Any]:
        return self.results[0].facts

    @property
    def shrink(self) -> float:
        return self.results[0].shrink

    @property
    def visual_tokens(self) -> float | None:
        return self.facts.get("visual_tokens")

    @property
    def stock_merger(self) -> str:
        return "mlp {0}×{0}".format(self.facts.get("stock_size", 2))

    @property
    def patches(self) -> float:
        """Of the mean question. It is 0 where the result does not tell."""
        if self.results[0].boldness:
            return 0
        return (self.visual_tokens or 0) * (self.facts.get("patches_per_token") or self.facts.get("size", 0) ** 2)

    @property
    def prefill_ms(self) -> float | None:
        times = [result.facts["prefill"]["ms"] for result in self.results if result.facts.get("prefill")]
        return min(times, default=None)

    def scores(self, tasks: Sequence[str]) -> list[float]:
        """For each seed, the mean of the tasks."""
        return [mean(result.tasks[task].score for task in tasks) for result in self.results]


def has_same_data(result: Result, other: Result) -> bool | None:
    """Of their training. None where that is unknown: an export that is away from its run does not name its data."""
    if len(result.training) != len(other.training):
        return False
    pairs = [(*ours, *theirs) for ours, theirs in zip(result.by_stage("data"), other.by_stage("data"), strict=True)]
    known = [pair for pair in pairs if None not in pair]
    if any(ours != theirs for ours, theirs in known):
        return False
    return True if known == pairs or result.lengths else None


def recipe(result: Result) -> str:
    """All but the seed and the data. Results of which too little is known are never taken for seeds of others."""
    if not result.training:
        return str(result.path)
    ignored = {"seed", "data", *LATER_KEYS}
    if not result.lengths:
        ignored.add("model")  # it names the first weights, which the seed sets
    stages = []
    for stage in result.training:
        settings = {key: value for key, value in stage["settings"].items() if key not in ignored and value is not None}
        stages.append([stage["step"], settings])
    model = [result.facts.get(key) for key in ("merger", "merger_spec", "parameters", "resolution", "dtype")]
    return json.dumps([stages, model, sorted(result.tasks)], sort_keys=True)


def is_another_seed(result: Result, arm: Arm) -> bool:
    first = arm.results[0]
    is_new = all(result.seeds != other.seeds for other in arm.results)
    return is_new and recipe(result) == recipe(first) and has_same_data(first, result) is True


def default_name(result: Result) -> str:
    facts = result.facts
    if result.is_served:
        return f"{facts['model']}, served"
    name = str(facts.get("merger") or facts.get("attention") or facts.get("model_name") or result.path)
    if facts.get("inherited"):
        name += ", inherited"
    if result.shrink != 1:
        name += ", shrunk"
    if result.boldness:
        name += f", skipping at boldness {result.boldness}"
    return name


def group(results: Sequence[tuple[str | None, Result]]) -> list[Arm]:
    """A result comes with the name that the user or a study gave it, if any."""
    named: dict[str, Arm] = {}
    unnamed: list[Arm] = []
    for name, result in results:
        if name:
            named.setdefault(name, Arm(name, [])).results.append(result)
            continue
        alike = [arm for arm in unnamed if is_another_seed(result, arm)]
        if alike:
            alike[0].results.append(result)
        else:
            unnamed.append(Arm(default_name(result), [result]))
    counts = Counter([*named, *(arm.name for arm in unnamed)])
    for arm in unnamed:
        if counts[arm.name] > 1:
            arm.name += f" ({arm.results[0].path})"
    return [*named.values(), *unnamed]


def is_default_baseline(arm: Arm) -> bool:
    is_stock = arm.facts.get("merger") == arm.stock_merger and arm.shrink == 1 and not arm.results[0].boldness
    return is_stock or arm.facts.get("attention") == "attention"


def choose_baseline(arms: list[Arm], name: str | None) -> Arm | None:
    if name is None:
        return next(filter(is_default_baseline, arms), None)
    for arm in arms:
        if arm.name.replace("×", "x") == name.replace("×", "x"):
            return arm
    raise UserError(f"The baseline {name!r} is not among the arms: {', '.join(arm.name for arm in arms)}.")


def differ_in(key: str, results: Sequence[Result]) -> bool:
    """Among those that record it."""
    return len({result.facts.get(key) for result in results} - {None}) > 1


def scored_unalike(results: Sequence[Result]) -> str | None:
    """Why a difference between these results would come from their evaluation, and not from their models."""
    if differ_in("media_fingerprint", results):
        return "they were evaluated on other pictures. Evaluate them on one set."
    if differ_in("data_fingerprint", results):
        first, *others = ({key: answer.question for key, answer in result.answers()} for result in results)
        if any(asked[key] != first[key] for asked in others for key in asked.keys() & first.keys()):
            return "they were asked other questions. Evaluate them on one set."
    for result in results:
        # The usual limit follows the references' tokens, so only within a family is another limit another setting.
        highest = max(other.settings.get("max_new_tokens") or 0 for other in results if other.is_like_family(result))
        limit = result.settings.get("max_new_tokens")
        if limit and limit < highest and result.facts.get("cut"):
            return f"only some had their answers cut at {limit:,} tokens. Evaluate them with one --max-new-tokens."
    return None


def caveats_of(facts: dict[str, Any]) -> list[str]:
    """Of one result, whatever it is compared with."""
    if facts.get("unreadable"):
        return [f"{facts['unreadable']} unreadable questions count as wrong.", *warnings_of(facts)]
    return warnings_of(facts)


def by_arms(caveats: dict[str, list[str]]) -> list[str]:
    """What holds for every arm is said once."""
    shared = [text for text in next(iter(caveats.values())) if all(text in own for own in caveats.values())]
    return shared + [f"{name}: {text}" for name, own in caveats.items() for text in own if text not in shared]


def unfairness(arms: list[Arm], baseline: Arm) -> list[str]:
    """How each arm's conditions differ from the baseline's."""
    return list(dict.fromkeys(warning for arm in arms for warning in warnings_about(arm, baseline)))


def warnings_about(arm: Arm, baseline: Arm) -> Iterator[str]:
    theirs = baseline.results[0]
    for result in arm.results:
        if arm is not baseline and result.training and theirs.training and has_same_data(result, theirs) is None:
            yield f"Whether {arm.name} trained on the same data as {baseline.name} is not recorded."
        yield from (f"{arm.name} {fault} than {baseline.name}." for fault in other_conditions(result, theirs))
        if "resolution" in result.facts and "resolution" in theirs.facts:
            yield from other_caps(arm.name, result, baseline.name, theirs)
        yield from (f"{arm.name}: {caveat}" for caveat in caveats_of(result.facts))
        if any(stage["step"] < stage["steps"] for stage in result.training):
            yield f"{arm.name} had not finished its training."
    trained = [result for result in arm.results if result.training]
    if any(recipe(result) != recipe(trained[0]) or has_same_data(result, trained[0]) is False for result in trained):
        yield f"The results named {arm.name} differ in more than their seed."
    if not arm.results[0].training:
        yield f"How {arm.name} was trained is not recorded."
    if arm.patches and baseline.patches and abs(arm.patches / baseline.patches - 1) > SAME_PIXELS:
        text = f"{arm.name} saw {arm.patches / baseline.patches:.0%} of the pixels that {baseline.name} saw"
        if arm.shrink != baseline.shrink:
            text += f", as {'it' if arm.shrink > baseline.shrink else baseline.name} shrinks its pictures"
        yield text + "."


def other_conditions(ours: Result, theirs: Result) -> list[str]:
    faults = []
    conditions: Conditions = {}
    if ours.training and theirs.training:
        conditions |= TRAINING
        if has_same_data(ours, theirs) is False:
            faults.append("trained on other data")
    if ours.is_of_eval and theirs.is_of_eval:
        conditions |= EVALUATION
        if not ours.is_like_family(theirs):
            faults.append("is of another family")
    if ours.lengths and theirs.lengths:
        conditions |= NEEDLES
    faults += [fault for fault, condition in conditions.items() if condition(ours) != condition(theirs)]
    if not faults and differ_in("media_fingerprint", [ours, theirs]):
        faults.append("was evaluated on other pictures")
    return faults


def other_caps(name: str, ours: Result, baseline: str, theirs: Result) -> Iterator[str]:
    """Caps that are equal in tokens are the paper's own design, so they are stated and not called unfair."""
    area_ratio = (ours.facts.get("size", 1) * ours.shrink / (theirs.facts.get("size", 1) * theirs.shrink)) ** 2
    stages = zip(ours.by_stage("resolution"), theirs.by_stage("resolution"), strict=False)
    resolutions = {
        "trained on other pixels": [(a or {}, b or {}) for (a,), (b,) in stages],
        "was evaluated under other pixel or frame caps": [(ours.facts["resolution"], theirs.facts["resolution"])],
    }
    for fault, pairs in resolutions.items():
        if any(caps_differ(*pair, area_ratio) for pair in pairs):
            yield f"{name} {fault} than {baseline}."
        elif any(caps_differ(*pair, 1) for pair in pairs):
            yield (
                f"{name} and {baseline} have caps that are equal in tokens, as in the paper, "
                "so the larger blocks may see more pixels."
            )


def caps_differ(ours: dict[str, Any], theirs: dict[str, Any], ratio: float) -> bool:
    """Of two resolutions. Our caps on pixels may also be `ratio` times theirs."""
    for key in (ours.keys() | theirs.keys()) - {"shrink", "boldness"}:
        if ours.get(key) == theirs.get(key):
            continue
        if not key.endswith("_pixels") or not math.isclose(ours.get(key, 0), ratio * theirs.get(key, 0), rel_tol=1e-3):
            return True
    return False
