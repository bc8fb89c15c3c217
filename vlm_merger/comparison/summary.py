"""What results.json holds. Scores run from 0 to 100; docs/comparing.md states the method."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class Difference(TypedDict):
    points: float
    over_questions: list[float]
    with_seeds: list[float] | None
    verdict: str
    tasks: list[str]


class Trial(TypedDict):
    lr: float
    loss: float | None
    chosen: bool


class Run(TypedDict):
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
    runs: list[Run]
    difference: Difference | None  # from the baseline
    pareto: NotRequired[bool]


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
    reports: NotRequired[list[str]]  # the files beside it
