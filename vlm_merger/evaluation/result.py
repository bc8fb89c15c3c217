"""What `eval --data` writes. docs/evaluation.md explains the scores."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from vlm_merger.checkpoints.record import Stage
from vlm_merger.evaluation.prefill import Timing
from vlm_merger.evaluation.server import REFUSED

FORMAT_VERSION = 1
COUNTED = {
    "trained_on": "questions are about pictures or texts that the model was trained on.",
    "model_written": "references are model-written, so the score is agreement with that model.",
    "cut": "answers hit the length limit. --max-new-tokens raises it.",
    "misread": "questions have a transparent or 16-bit picture, which the model's stock processor misreads, as it "
    "will when served. `vlm-merger export MODEL --layout code` gives it one that reads them.",
    "refused": "questions were refused by the server, and count as wrong. Their rows say why.",
    "not_blinded": "questions are left out of the blind scores, since their source has no other such media to show.",
}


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


class MetricScores(TypedDict):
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
    hashes: NotRequired[list[str]]  # of the row's media, or of its text. Older results lack them
    model_written: bool  # the reference
    trained_on: bool  # the row, or another about its picture


class Answered(Asked, MetricScores):
    answer: str | None
    visual_tokens: int
    cut: bool  # by the length limit
    misread: NotRequired[bool]  # a picture, by the model's stock processor
    error: NotRequired[str]  # why there is no answer
    blind_answer: NotRequired[str | None]  # absent where the source has no other picture to give


class Summary(MetricScores):
    questions: int
    different_pictures: int  # which the intervals resample
    unreadable: int
    trained_on: int
    model_written: int
    cut: int
    misread: int
    accuracy: float
    visual_tokens: float
    intervals: dict[str, list[float]]  # by metric
    blind: NotRequired[MetricScores]


class Scored(Summary):
    """What a result holds, whoever answered."""

    data: str
    media_root: NotRequired[str]  # where it was not the set's own
    split: str
    data_fingerprint: str
    media_fingerprint: str | None  # a set of format 1 has none
    settings: dict[str, Any]
    blind_accuracy: NotRequired[float]
    not_blinded: NotRequired[int]  # the questions that the blind scores leave out
    warnings: list[str]
    sources: dict[str, Summary]
    rows: list[Answered]


class Evaluation(ModelFacts, Scored):
    prefill: Timing | None


def is_unreadable(row: Mapping[str, Any]) -> bool:
    """A server's refusal is no fault of the row's, and counts against the server."""
    return "error" in row and not row["error"].startswith(REFUSED)


def warnings_of(result: Mapping[str, Any]) -> list[str]:
    """What a reader of the scores must know. It also takes results from before these counts were kept."""
    stages = [stage["settings"] for stage in result.get("training") or []]
    is_own_set = result.get("data_fingerprint", "") in [settings.get("data") for settings in stages]
    counts = {"trained_on": result.get("questions", 0) if is_own_set else 0, **result}
    found = []
    if result.get("split") == "train" and counts["trained_on"]:
        found.append("The rows are the set's training rows, and not held out.")
    elif "split" in result and any("data" not in settings for settings in stages):
        found.append(
            "Whether the model was trained on these rows could not be checked: its run's folder is not at hand."
        )
    for key, text in COUNTED.items():
        if counts.get(key):
            found.append(f"{counts[key]:,} of {result['questions']:,} {text}")
    return found
