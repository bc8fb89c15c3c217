"""What results.json holds. Scores run from 0 to 100; docs/comparing.md states the method."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

NO_DIFFERENCE, TOO_FEW, NOT_COMPARABLE = "no difference shown", "too few to tell", "not comparable"


class Difference(TypedDict):
    points: float
    over_questions: list[float]
    with_seeds: list[float] | None
    verdict: str  # "better", "worse", or one of the three above
    tasks: list[str]
    pictures: int  # different ones, which the intervals resample
    reason: NotRequired[str]  # why there are too few, or why the arms are not comparable


class Trial(TypedDict):
    lr: float
    loss: float | None
    chosen: bool


class SeedScore(TypedDict):
    file: str
    seeds: list[int]
    score: float


class ArmSummary(TypedDict):
    name: str
    merger: str | None
    merger_spec: dict[str, Any] | None
    merger_parameters: int | None
    shrink: float
    lr: list[float]
    search: list[Trial] | None
    visual_tokens: float | None
    prefill_ms: float | None
    score: float
    seed_deviation: float | None
    tasks: dict[str, float]
    runs: list[SeedScore]
    difference: Difference | None  # from the baseline
    pareto: bool
    smaller_pictures: NotRequired[float | None]  # the first curve's score at its tokens


class Point(TypedDict):
    settings: dict[str, Any]  # the fields of Resolution that differ from the full size
    visual_tokens: float
    prefill_ms: float | None
    score: float
    file: str  # its result, from the sweep's folder


class Curve(TypedDict):
    model: str
    points: list[Point]  # from the full size down


class Comparison(TypedDict):
    format_version: int
    metric: str
    baseline: str
    tasks: list[str]
    questions: dict[str, int]
    machines: list[str]
    warnings: list[str]
    arms: list[ArmSummary]
    paper: Mapping[str, Any] | None
    lengths: NotRequired[list[int]]  # of the needle tasks
    smaller_pictures: NotRequired[list[Curve]]
    verdict: NotRequired[list[str]]  # a retrofit's: its conclusion, and then the reasons
    digests: NotRequired[dict[str, str]]  # of itself and of the files beside it, which tell a user's edit
    reports: NotRequired[list[str]]  # the files beside it


def is_undecided(arm: ArmSummary) -> bool:
    """Whether it can get no verdict. A Pareto front would then name winners that nothing supports."""
    return arm["difference"] is not None and arm["difference"]["verdict"] in (TOO_FEW, NOT_COMPARABLE)


def shows_nothing(summary: Comparison) -> bool:
    return not any(arm["score"] for arm in summary["arms"])
