"""What every data format becomes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from vlm_merger.model.errors import UserError

Kind = Literal["image", "video"]
Role = Literal["system", "user", "assistant"]
Split = Literal["train", "held_out"]
SPLITS: tuple[Split, ...] = ("train", "held_out")
TOO_LONG = "too long"  # a `BadRow`'s reason
VOTERS = 10  # so many right answers are votes, as in VQA
compact = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Place(TypedDict, total=False):
    """Where a file's bytes are."""

    path: str  # below the media root
    archive: str  # which holds `path` as a member
    shard: str  # a WebDataset tar beside the rows
    offset: int  # in either of those
    size: int
    zip: int | None  # the compression method
    table: str  # a parquet or Arrow file
    cell: list[int | str]  # in it: the group, the row, the column, and the keys below that
    url: str
    base64: str
    data: bytes  # at hand already; never stored


class BadRow(UserError):
    """A row that cannot be used. The reason is a fixed phrase, by which the report groups rows."""

    def __init__(self, reason: str, detail: object = "") -> None:
        super().__init__(reason, str(detail)[:400])

    @property
    def reason(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return ": ".join(filter(None, self.args))


@dataclass
class Media:
    kind: Kind
    places: list[Place]  # one file, or a video's frames as pictures
    stills: bool = False
    height: int = 0
    width: int = 0
    frames: int = 1  # of the segment, if there is one
    fps: float = 0.0
    rate: float | None = None  # at which to read frames, where the row sets it
    start: float | None = None  # of a segment, in seconds
    end: float | None = None
    page: int | None = None  # from 0, in a file that has several
    content_hash: int | None = field(default=None, compare=False)  # of its content when it was measured

    @property
    def ends_at(self) -> float:
        return (self.start or 0) + self.frames / self.fps

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None and key != "content_hash"}


@dataclass
class Box:
    corners: list[float]  # x, y, or x1, y1, x2, y2
    picture: Any  # its position among the sample's pictures
    unit: int | None  # the length of a side; None for pixels


@dataclass
class Turn:
    role: Role
    parts: list[str | None]  # None stands for the sample's next media item
    supervised: bool = False
    references: Sequence[str] = ()  # every right answer, where there are several
    by_model: bool = False  # whether a model wrote it
    cut_at: int | None = None  # the limit in tokens, if that ended the model's answer

    def stored(self) -> tuple[Any, ...]:
        plain = self.role, self.parts, self.supervised
        if self.references or self.by_model or self.cut_at:
            return *plain, self.references, self.by_model, self.cut_at
        return plain

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if part)


@dataclass
class Sample:
    turns: list[Turn]
    media: list[Media] = field(default_factory=list)
    boxes: Sequence[Box] = field(default=(), compare=False)  # until its pictures are measured; never stored

    @property
    def modality(self) -> str:
        if any(item.kind == "video" for item in self.media):
            return "video"
        if len(self.media) > 1:
            return "multi-image"
        return "image" if self.media else "text"

    @property
    def characters(self) -> int:
        return sum(len(part) for turn in self.turns for part in turn.parts if part)

    @property
    def answers(self) -> list[int]:
        """The positions of the supervised turns."""
        return [position for position, turn in enumerate(self.turns) if turn.supervised]

    @property
    def open_answers(self) -> list[int]:
        """Those that are yet to be written."""
        return [position for position in self.answers if not self.turns[position].text.strip()]

    def first(self, turns: int) -> "Sample":
        """The first turns, with their media."""
        kept = self.turns[:turns]
        return Sample(kept, self.media[: sum(turn.parts.count(None) for turn in kept)])

    def to_json(self) -> str:
        """What is unset is left out, so that an ordinary row has the text, and the fingerprint, of format 1."""
        return compact({"turns": [turn.stored() for turn in self.turns], "media": [m.stored() for m in self.media]})

    @classmethod
    def from_json(cls, text: str) -> "Sample":
        content = json.loads(text)
        return cls([Turn(*turn) for turn in content["turns"]], [Media(**item) for item in content["media"]])
