"""Which sources make a data set, and how much of each."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from vlm_merger.data.sample import Split
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import CONFIGS, Settings, Words, find_config, read_yaml, validate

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
    split: Split = "train"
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


class Mixture(Settings):
    sources: list[Source] = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    held_out: float = Field(default=0, ge=0)  # for each source that does not say
    shuffle: bool = True
    overlap: Overlap = "refuse"  # what becomes of training rows about a held-out picture

    def amount_held_out(self, source: Source) -> float:
        """Rows or a share, to be chosen by us."""
        if source.split == "held_out":
            return 0
        return self.held_out if source.held_out is None else source.held_out

    @property
    def keeps_pictures_apart(self) -> bool:
        """Whether some rows are held out, and training must not see their pictures."""
        holds_out = any(source.split == "held_out" or self.amount_held_out(source) for source in self.sources)
        return holds_out and self.overlap != "allow"


def mixture_of(inputs: Sequence[str], root: Path | None = None) -> tuple[Mixture, Path]:
    """A mixture file or plain sources, and the folder that their relative paths start from."""
    shipped = {path.stem for path in (CONFIGS / "data").glob("*.yaml") if not os.path.exists(path.stem)}
    files = [name for name in inputs if name.lower().endswith((".yaml", ".yml")) or name in shipped]
    if not files:
        return Mixture(sources=[Source(path=name) for name in dict.fromkeys(inputs)], shuffle=False), root or Path()
    if len(inputs) > 1:
        raise UserError(f"{files[0]} is a mixture, so it must be the only input. List the others in it.")
    path = find_config(files[0], "data")
    return read_mixture(path), root or (Path() if files[0] in shipped else path.parent)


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
    if strategy == "all":
        return source
    match = re.fullmatch(r"(first|end|random):([\d.]+%?)", strategy)
    if not match:
        raise UserError(f"{path}: sampling_strategy {strategy!r} is not all, or first, end or random with :N or :N%.")
    pick, amount = match.groups()
    return source | {"pick": pick, "exact": False, "share" if amount.endswith("%") else "count": amount}
