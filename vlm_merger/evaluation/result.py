"""What `eval --data` writes. docs/evaluation.md explains the scores."""

from collections.abc import Mapping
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
    inherited: bool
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
    references: NotRequired[list[str]]  # every right answer, where there are several
    model_written: bool  # the reference
    trained_on: bool  # the row, or another about its picture


class Answered(Asked, Scores):
    answer: str | None
    visual_tokens: int
    cut: bool  # by the length limit
    error: NotRequired[str]  # why there is no answer
    blind_answer: NotRequired[str | None]


class Summary(Scores):
    questions: int
    unreadable: int
    trained_on: int
    model_written: int
    cut: int
    accuracy: float
    visual_tokens: float
    intervals: dict[str, list[float]]  # by metric
    blind: NotRequired[Scores]


class Evaluation(ModelFacts, Summary):
    data: str
    media_root: NotRequired[str]  # where it was not the set's own
    split: str
    data_fingerprint: str
    media_fingerprint: str | None  # a set of format 1 has none
    settings: dict[str, Any]
    prefill: Timing | None
    blind_accuracy: NotRequired[float]
    warnings: list[str]
    sources: dict[str, Summary]
    rows: list[Answered]


def warnings_of(result: Mapping[str, Any]) -> list[str]:
    """What a reader of the scores must know. It also takes results from before these counts were kept."""
    trained = result.get("data_fingerprint", "") in [s["settings"].get("data") for s in result.get("training") or []]
    counts = {"trained_on": result.get("questions", 0) * trained, **result}
    found = [
        f"{counts[key]:,} of {result['questions']:,} {text}"
        for key, text in {
            "trained_on": "questions are about pictures or texts that the model was trained on.",
            "model_written": "references are model-written, so the score is agreement with that model.",
            "cut": "answers hit the length limit. --max-new-tokens raises it.",
        }.items()
        if counts.get(key)
    ]
    return ["The rows are the set's training rows, and not held out."] * (result.get("split") == "train") + found
