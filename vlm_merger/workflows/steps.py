"""The steps that `study`, `retrofit` and `demo` are lists of. Each reuses its result by the one rule."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from vlm_merger.data.mixture import mixture_of
from vlm_merger.data.prepare import Options, prepare
from vlm_merger.data.report import render
from vlm_merger.data.store import Store
from vlm_merger.evaluation.answering import Answerer, Holder
from vlm_merger.evaluation.benchmarks import Benchmarks, run_tasks
from vlm_merger.evaluation.labelling import Labeller
from vlm_merger.evaluation.scoring import Protocol, evaluate, evaluation_key
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json, write_json
from vlm_merger.support.ownership import is_result, require_our_file
from vlm_merger.support.reuse import Kept, key_of, set_aside
from vlm_merger.support.terminal import log


def prepared_set(data: str, prompt: str | None, media_root: str | None, out: Path, any_source: bool = False) -> Path:
    """`data` itself if it is one. An annotation file or a folder of pictures is prepared into `out`."""
    if (Path(data) / "manifest.json").is_file():
        if prompt:
            raise UserError(f"{data} is a prepared set, whose rows have their questions. Drop --prompt.")
        return Path(data)
    options = Options(Path(media_root) if media_root else None, unanswered=True, prompt=prompt, any_source=any_source)
    log.print(render(prepare(*mixture_of([data]), out, options)))
    return out


class Step:
    title: str

    @property
    def answerer(self) -> Answerer | None:
        """The model that it may load."""
        return None

    @property
    def done(self) -> bool:
        """Whether its result is there, from the same inputs. A step that never says so is quick to run again."""
        return False

    def run(self) -> None:
        raise NotImplementedError


@dataclass
class Runner(Holder):
    """Runs steps in order, says what it is doing, and holds one model at a time."""

    began: float = field(default_factory=time.monotonic)

    def announce(self, title: str) -> None:
        log.print(f"\n[{time.monotonic() - self.began:4.0f} s] {title}", style="bold")

    def run(self, steps: Iterable[Step]) -> None:
        """`steps` may be a generator, whose later steps read what the earlier ones wrote."""
        try:
            for step in steps:
                if not step.done:
                    self.hold(step.answerer)
                    self.announce(step.title)
                    step.run()
        finally:
            self.hold(None)


@dataclass
class Action(Step):
    """Work that finds out by itself what is left to do."""

    title: str
    work: Callable[[], object]

    def run(self) -> None:
        self.work()


@dataclass
class Labelling(Step):
    """A model writes the answers that the set `data` lacks."""

    labeller: Labeller
    data: Path
    out: Path

    def __post_init__(self) -> None:
        self.title = f"{self.labeller.answerer.source.name} writes the missing answers"

    @property
    def answerer(self) -> Answerer:
        return self.labeller.answerer

    def run(self) -> None:
        self.labeller.label([Store(self.data, "train"), Store(self.data, "held_out")], self.out)


@dataclass
class Scoring(Step):
    """A model's result on a set or on benchmarks. Unless it is given a name, its file is named after its inputs."""

    model: Answerer
    test: tuple[Store, Protocol] | Benchmarks
    folder: Path
    setting: str = ""  # for the title
    name: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)  # more for the result to say
    timed: bool = True

    def __post_init__(self) -> None:
        self.title = ", ".join(filter(None, [f"Evaluating {self.model.source.name}", self.setting]))

    @property
    def answerer(self) -> Answerer:
        return self.model

    @cached_property
    def key(self) -> str:
        if isinstance(self.test, Benchmarks):
            return key_of(self.model, self.test)
        return key_of(evaluation_key(self.model, *self.test), None if self.timed else "untimed")

    @property
    def file(self) -> Path:
        model = re.sub(r"[^a-zA-Z0-9]+", "-", Path(self.model.source.name).name)[-60:]
        return self.folder / (self.name or f"{model}-{self.key[:16]}.json")

    @property
    def done(self) -> bool:
        result = read_json(self.file) if self.file.exists() else {}
        return result.get("inputs") == self.key and not result.get("unreadable")

    def run(self) -> None:
        require_our_file(self.file, is_result)
        kept = Kept(self.folder / ".answers")
        result: dict[str, Any]
        if isinstance(self.test, Benchmarks):
            result = run_tasks(self.model, self.test, self.file, kept)
        else:
            result = dict(evaluate(self.model, *self.test, kept, self.timed))
        if self.file.exists() and read_json(self.file).get("inputs") != self.key:
            set_aside(self.file)
        write_json(self.file, {**result, **self.facts, "inputs": self.key})
