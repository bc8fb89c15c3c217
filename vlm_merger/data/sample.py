"""What every data format becomes."""

import json
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from vlm_merger.errors import UserError

Kind = Literal["image", "video"]
Role = Literal["system", "user", "assistant"]
TOO_LONG = "too long"  # a reason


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
    frames: int = 1
    fps: float = 0.0


@dataclass
class Turn:
    role: Role
    parts: list[str | None]  # None stands for the sample's next media item
    supervised: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if part)


@dataclass
class Sample:
    turns: list[Turn]
    media: list[Media] = field(default_factory=list)

    @property
    def modality(self) -> str:
        if any(item.kind == "video" for item in self.media):
            return "video"
        return ("text", "image", "multi-image")[min(len(self.media), 2)]

    @property
    def characters(self) -> int:
        return sum(len(turn.text) for turn in self.turns)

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
        turns = [(turn.role, turn.parts, turn.supervised) for turn in self.turns]
        content = {"turns": turns, "media": [vars(item) for item in self.media]}
        return json.dumps(content, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Sample":
        content = json.loads(text)
        return cls([Turn(*turn) for turn in content["turns"]], [Media(**item) for item in content["media"]])
