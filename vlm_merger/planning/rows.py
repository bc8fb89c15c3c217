"""Rows that stand in for a set which is not prepared yet, or whose answers are not written yet."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Media, Sample, Turn
from vlm_merger.data.store import Row, Store
from vlm_merger.planning.bill import Unknowns
from vlm_merger.settings import CONFIGS, Settings, read_yaml, validate

TOKEN = " the"  # one token, whether they are counted or real
FPS = 30
ANSWER_TOKENS = 100  # of one that a model has yet to write


class Kind(Settings):
    rows: int
    media: list[str]
    rounds: int = 1
    question: int
    answer: int

    def __str__(self) -> str:
        sizes = ["{}×{} for {} s".format(*s) if len(s := size.split("x")) == 3 else "×".join(s) for size in self.media]
        media = f"{len(sizes)} pictures of {sizes[0]}" if len(sizes) > 1 else sizes[0]
        return f"{media} with {self.rounds * (self.question + self.answer)} tokens of text"

    @property
    def sample(self) -> Sample:
        media = [
            Media("video", [], False, height, width, seconds[0] * FPS, FPS)
            if seconds
            else Media("image", [], False, height, width)
            for width, height, *seconds in (map(int, size.split("x")) for size in self.media)
        ]
        turns = [Turn("user", [TOKEN * self.question]), Turn("assistant", [TOKEN * self.answer], True)] * self.rounds
        return Sample([Turn("user", [*[None] * len(media), *turns[0].parts]), *turns[1:]], media)


class Assumption(Settings):
    title: str
    download_gb: float = 0
    unpacked_gb: float = 0
    kinds: list[Kind]


def assumptions() -> dict[str, Assumption]:
    """By the path that the shipped configs use."""
    path = CONFIGS / "shapes" / "data.yaml"
    return {name: validate(Assumption, content, path) for name, content in read_yaml(path).items()}


class AssumedRows(Store):
    """It has a store's length and rows, and no files."""

    def __init__(self, name: str, assumption: Assumption, unknowns: Unknowns, rows: int | None = None) -> None:
        self.folder, self.samples = Path(name), [kind.sample for kind in assumption.kinds]
        self.ends = list(accumulate(kind.rows for kind in assumption.kinds))
        self.count, whole = rows or self.ends[-1], self.ends[-1]
        kinds = "; ".join(f"{kind.rows / whole:.0%} " * (kind.rows < whole) + str(kind) for kind in assumption.kinds)
        unknowns.assume(f"{name} is not prepared, and is {self.count:,} rows of {assumption.title}: {kinds}.")
        if assumption.download_gb:
            unknowns.downloads[assumption.title] = assumption.download_gb
            unknowns.unpacked[assumption.title] = assumption.unpacked_gb

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, position: int) -> Row:
        sample = self.samples[bisect_right(self.ends, position * self.ends[-1] // self.count)]
        return Row(sample, Roots(), "assumed", "an assumed row")

    def require_answers(self) -> None:
        pass

    def require_media(self) -> None:
        pass


class AnsweredRows(Store):
    """A real set, as if a model had written the answers that it lacks."""

    def __getitem__(self, position: int) -> Row:
        row = super().__getitem__(position)
        for turn in row.sample.open_answers:
            row.sample.turns[turn].parts = [TOKEN * ANSWER_TOKENS]
        return row

    def require_answers(self) -> None:
        pass


def is_prepared(data: str | Path) -> bool:
    return (Path(data) / "manifest.json").is_file()


def assumed_rows(data: str, unknowns: Unknowns) -> AssumedRows | None:
    """None for a set that is prepared, or that we know nothing of."""
    known = None if is_prepared(data) else assumptions().get(Path(data).as_posix())
    return AssumedRows(data, known, unknowns) if known else None
