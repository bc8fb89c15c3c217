"""What `eval --data` writes. docs/evaluation.md explains the scores."""

from typing import Any, NotRequired, TypedDict

from vlm_merger.checkpoints.record import Stage
from vlm_merger.evaluation.prefill import Timing

FORMAT_VERSION = 1


class ModelFacts(TypedDict):
    format_version: int
    model: str
    family: str
    merger: str
    merger_spec: dict[str, Any] | None
    size: int
    stock_size: int
    patches_per_token: float
    parameters: int
    merger_parameters: int
    training: list[Stage]
    dtype: str
    resolution: dict[str, Any]


class Scores(TypedDict):
    exact_match: float
    anls: float
    relaxed_accuracy: float
    word_f1: float
    character_accuracy: float


class Asked(TypedDict):
    row: str
    position: int  # in the set
    turn: int
    source: str
    question: str
    reference: str


class Answered(Asked, Scores):
    answer: str | None
    visual_tokens: int
    error: NotRequired[str]  # why there is no answer
    blind_answer: NotRequired[str | None]


class Summary(Scores):
    questions: int
    unreadable: int
    accuracy: float
    visual_tokens: float
    intervals: dict[str, list[float]]  # by metric
    blind: NotRequired[Scores]


class Evaluation(ModelFacts, Summary):
    data: str
    split: str
    data_fingerprint: str
    settings: dict[str, Any]
    prefill: Timing | None
    blind_accuracy: NotRequired[float]
    sources: dict[str, Summary]
    rows: list[Answered]
