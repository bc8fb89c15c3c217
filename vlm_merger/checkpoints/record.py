"""What checkpoint.json says. Keys that were added to format 1 have a default."""

from typing import Any, Literal, NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict  # pydantic takes typing's own only from Python 3.12

FORMAT_VERSION = 1


class Stage(TypedDict):
    """An entry of a model's training history."""

    trained: NotRequired[list[str]]  # the parts of a vision-language model
    step: int
    steps: int
    batch_size: int
    lr: float
    settings: dict[str, Any]  # the run's identity
    losses: list[tuple[int, float]]
    held_out_losses: NotRequired[list[tuple[int, float]]]  # the mean of the sources'
    run: NotRequired[str]  # in an export's last stage: the way from the export to the run's folder


class Base(BaseModel):
    """The model that training began from: a hub id with its revision, or a folder by both of its paths."""

    hub: str | None = None
    absolute: str | None = None
    relative: str | None = None
    fingerprint: str  # of its weights
    settings: str | None = None  # the fingerprint of the rest. The first release kept none


class Adapters(BaseModel):
    rank: int
    alpha: float


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    steps: int
    dtype: Literal["bfloat16", "float32"]
    history: list[Stage]

    # Filled in as the tensors are written.
    updates: int = 0  # of the optimizer; 0 where its state is not kept
    tensors: list[str] = []
    files: dict[str, int] = {}  # their sizes


class StageRecord(Record):
    """A vision-language stage's. Its tensors are those that differ from the base model's."""

    merger: str
    lora: Adapters | None
    resolution: dict[str, Any]  # the fields of Resolution
    base: Base
    teacher: str | None = None  # a hub id with its revision


class LanguageRecord(Record):
    """A run of `lm train`. It holds every tensor."""

    language_model: dict[str, Any]  # its config
    vocabulary: str  # the tokenizer's fingerprint


def record_of(content: Record | dict[str, Any]) -> Record:
    if isinstance(content, Record):
        return content
    return (LanguageRecord if "language_model" in content else StageRecord).model_validate(content)
