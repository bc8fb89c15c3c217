"""Which sources make a data set, and how much of each."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import Settings, Words, read_yaml, validate

Overlap = Literal["refuse", "drop", "allow"]


class Source(Settings):
    path: str  # a file, a folder, a glob or a hub id
    name: str | None = None
    media_root: str | None = None
    count: int | None = Field(default=None, ge=0)
    share: float | None = Field(default=None, gt=0, le=1)  # of this source's usable rows
    pick: Literal["random", "first", "end"] = "random"
    exact: bool = True  # whether fewer usable rows than `count` is an error
    held_out: float | None = Field(default=None, ge=0)  # rows, or a share if below 1
    split: Literal["train", "held_out"] = "train"
    ignore: Annotated[list[str], Words] = []  # keys
    columns: dict[str, str] = {}  # by role, a key
    prompt: str | None = None  # for rows without a question

    @field_validator("share", mode="before")
    @classmethod
    def percent(cls, value: Any) -> Any:
        return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value

    @model_validator(mode="after")
    def one_amount(self) -> Self:
        if self.count is not None and self.share is not None:
            raise UserError("give count or share, not both")
        return self

    @property
    def label(self) -> str:
        return self.name or self.path

    def amount(self, default: float) -> float:
        """To hold out."""
        return 0 if self.split == "held_out" else default if self.held_out is None else self.held_out

    def draw(self, usable: int, held_out: float, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """Positions among the usable rows, for training and held out, as format 1 drew them."""
        order, amount = random.permutation(usable), self.amount(held_out)
        aside = math.ceil(round(amount * usable, 6) if amount < 1 else amount)
        if aside and aside >= usable:
            raise UserError(f"{self.label} has {usable:,} usable rows, too few to hold out {aside:,}.")
        return self.take(order[:aside], order[aside:])

    def take(self, held: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its training rows and its held-out ones. `rest` is in random order."""
        wanted = math.ceil(round((self.share or 1) * len(rest), 6)) if self.count is None else self.count
        if wanted > len(rest) and self.exact:
            raise UserError(
                f"{self.label} has {len(rest):,} usable rows, and its count is {wanted:,}. To take the rows that there "
                "are, give the source `exact: false`. For a part of the paper's data, run data_prep/rehearsal.sh."
            )
        ranked = {"random": rest, "first": np.sort(rest), "end": np.sort(rest)[::-1]}[self.pick]
        chosen = np.sort(ranked[:wanted])
        return (held, chosen) if self.split == "held_out" else (chosen, np.sort(held))


class Mixture(Settings):
    sources: list[Source] = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    held_out: float = Field(default=0, ge=0)  # for each source that does not say
    shuffle: bool = True
    overlap: Overlap = "refuse"  # what becomes of training rows about a held-out picture


def read_mixture(path: Path) -> Mixture:
    content = read_yaml(path)
    if isinstance(content.get("datasets"), list):
        content["sources"] = [from_llava_next(path, entry) for entry in content.pop("datasets")]
    return validate(Mixture, content, path)


def from_llava_next(path: Path, entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    source = {("path" if key == "json_path" else key): value for key, value in entry.items()}
    strategy = str(source.pop("sampling_strategy", "all")).replace(" ", "")
    if match := re.fullmatch(r"(first|end|random):([\d.]+)(%?)", strategy):
        return source | {"pick": match[1], "exact": False, "share" if match[3] else "count": match[2] + match[3]}
    if strategy != "all":
        raise UserError(f"{path}: sampling_strategy {strategy!r} is not all, or first, end or random with :N or :N%.")
    return source
