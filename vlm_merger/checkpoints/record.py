"""What checkpoint.json says. Keys that were added to format 1 have a default."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict  # pydantic takes typing's own only from Python 3.12

from vlm_merger.checkpoints.hub import settings_fingerprint, weights_fingerprint
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import candidates, is_own

FORMAT_VERSION = 1
BASE_ADVICE = "If it is elsewhere now, say where: --base DIR for `vlm-merger export`, or base=DIR for training."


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

    def difference(self, folder: Path) -> str | None:
        """How the model in `folder` differs from this one."""
        if weights_fingerprint(folder) != self.fingerprint:
            return "its weights differ"
        if self.settings not in (None, settings_fingerprint(folder)):
            return "its merger's options, its config or its tokenizer differ"
        return None

    def is_in(self, folder: Path) -> bool:
        with suppress(UserError, OSError):
            return not self.difference(folder)
        return False

    def find(self, checkpoint: Path) -> str:
        """Its hub id or its folder, also after either it or the checkpoint has been moved or copied.

        One that the run held comes before whatever now stands at the old path.
        """
        if self.hub:
            return self.hub
        saved = self.model_dump()
        places = candidates(saved, checkpoint, levels=1)
        fitting = [place for place in places if len(places) > 1 and self.is_in(place)]
        if len(set(map(settings_fingerprint, fitting))) > 1 and not is_own(saved, levels=1):
            raise UserError(f"{checkpoint} began from {fitting[0]} or from {fitting[1]}, which differ. {BASE_ADVICE}")
        return str((fitting or places)[0])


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


def record_of(content: dict[str, Any]) -> Record:
    return (LanguageRecord if "language_model" in content else StageRecord).model_validate(content)
