"""One seed of one arm of a study, as steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vlm_merger.checkpoints import hub
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODELS
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import device_dtype, differences
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.benchmarks import Benchmarks
from vlm_merger.evaluation.prefill import time_prefill
from vlm_merger.evaluation.scoring import LEAST_LIMIT, Protocol, asked_rows, evaluation_split, questions_of
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json, read_versioned, write_json
from vlm_merger.support.locks import locked
from vlm_merger.support.reuse import Kept
from vlm_merger.training.config import StageConfig
from vlm_merger.workflows.compare import result_name, seed_folder
from vlm_merger.workflows.steps import Scoring, Step
from vlm_merger.workflows.study_config import StudyArm, has_trained
from vlm_merger.workflows.training import FORMAT_VERSION, Training, identify


def stored_inputs(home: Path) -> dict[str, Any]:
    """Of the arm in that folder, in the newest format."""
    record = read_versioned(home / "arm.json", FORMAT_VERSION, "identity")
    inputs = record["identity"]
    if record["format_version"] == FORMAT_VERSION:
        return inputs
    model = inputs["model"]
    model.setdefault("inherit", False)
    for tower in ("vision", "llm"):  # format 1 had their names, and a random model's within the study's folder
        model[tower] = identify(str(home.parents[1] / model[tower]) if model[tower] in RANDOM_MODELS else model[tower])
    for stage in inputs["stages"].values():
        stage["teacher"] = identify(stage["teacher"])
        resolution = dict(stage["resolution"])
        stage["caps"] = resolution.pop("caps", None)
        if stage["caps"]:
            resolution["min_frame_pixels"] = 0
        stage["resolution"] = sorted(map(list, resolution.items()))
    return inputs


def settled_arms(study: Path, arms: list[StudyArm], dtype: str | None = None) -> list[StudyArm]:
    """What is left to `auto` stays as the study began. An arm that has not begun follows those that have."""
    homes = [record.parent for record in sorted(study.glob("arms/*/arm.json")) if has_trained(record.parent)]
    begun = {home.name: stored_inputs(home)["stages"] for home in homes}

    def settled(arm: StudyArm, name: str) -> StageConfig:
        for stages in (begun.get(arm.name, {}), *begun.values()):
            if name in stages:
                video = {"min_frame_pixels": dict(stages[name]["resolution"]).get("min_frame_pixels")}
                return arm.stages[name].as_begun(stages[name] | {"video": video})
        return arm.stages[name].with_dtype(dtype or device_dtype())

    return [replace(arm, stages={name: settled(arm, name) for name in arm.stages}) for arm in arms]


def questions_for(arm: StudyArm) -> Store:
    return evaluation_split(arm.eval.data or "", None, arm.eval.media_root)


@dataclass
class SeedRun:
    """One seed of one arm."""

    study: Path
    arm: StudyArm
    seed: int
    ranks: int

    def __str__(self) -> str:
        return f"{self.arm.name}, seed {self.seed}"

    @cached_property
    def training(self) -> Training:
        arm, folder = self.arm, seed_folder(self.study, self.arm.name, self.seed)
        return Training(str(self), folder, arm.model, arm.stages, self.ranks, arm.search, self.seed, home=folder.parent)

    @property
    def protocol(self) -> Protocol:
        return Protocol(self.arm.eval.batch_size, self.arm.eval.max_new_tokens, self.arm.eval.limit)

    @property
    def results(self) -> dict[int | None, Path]:
        """An elastic model has one for each size."""
        sizes: list[int | None] = [*self.arm.model.spec().elastic_sizes] or [None]
        return {size: self.training.folder / result_name(size) for size in sizes}

    @property
    def ready(self) -> bool:
        """An arm's first seed makes the search for all of them."""
        return not self.arm.search or self.training.search_file.exists() or self.seed == self.arm.seeds[0]

    def claim(self) -> None:
        """An arm costs too much to be trained again by a slip, so other inputs are refused once it has begun."""
        training, home = self.training, self.training.folder.parent
        changes = training.changes_since(stored_inputs(home)) if training.record.exists() else []
        if changes and has_trained(home):
            raise UserError(
                f"{self.arm.name} was run with other settings: {'; '.join(changes)}. "
                f"Restore them, give the arm another name, or delete {home}."
            )
        if changes:
            training.search_file.unlink(missing_ok=True)
            for folder in home.glob("seed-*"):
                replace(training, folder=folder).keep_only_export()
        training.write_record()

    def pinned(self, name: str | None) -> str | None:
        """A hub model at the revision that the study first took, so that all arms and seeds start alike."""
        if not name or Path(name).expanduser().exists():
            return name
        with locked(self.study, wait=True):
            file = self.study / "revisions.json"
            revisions = read_json(file) if file.exists() else {}
            if name not in revisions:
                revisions[name] = hub.pinned(name)
                write_json(file, revisions)
        return revisions[name]

    def answerer(self, size: int | None, ranks: int = 1) -> Answerer:
        caches = [stage.feature_cache for stage in self.arm.stages.values()]
        source = ModelSource(str(self.training.export), trust_remote_code=True)  # its code is what the study names
        return Answerer(source, size=size, ranks=ranks, cache=caches[0] if all(caches) else None)

    def scoring(self, size: int | None) -> Scoring:
        settings, test = self.arm.eval, None
        if settings.tasks:
            own_tasks = Path(settings.include_path) if settings.include_path else None
            test = Benchmarks(
                settings.tasks, own_tasks, settings.limit, settings.max_new_tokens, None, settings.batch_size
            )
        search = read_json(self.training.search_file) if self.arm.search else None
        return Scoring(
            self.answerer(size, self.ranks if torch.cuda.is_available() else 1),
            test or (questions_for(self.arm), self.protocol),
            self.training.folder,
            name=result_name(size),
            facts={"search": search, "evaluation": self.evaluation},
        )

    @cached_property
    def evaluation(self) -> dict[str, Any]:
        settings = self.arm.eval
        data = questions_for(self.arm).identity if settings.data else {"data": None}
        return settings.model_dump(include={"tasks", "limit", "max_new_tokens"}) | data

    def is_settled(self, file: Path) -> bool:
        """For a result whose inputs cannot be checked: its export was deleted, or its format does not state them."""
        result, wanted = read_json(file) if file.exists() else {}, self.evaluation
        if "evaluation" not in result or ("inputs" in result and self.training.export.exists()):
            return False
        if "cut" not in result:  # its release had a fixed limit
            wanted = wanted | {"max_new_tokens": wanted["max_new_tokens"] or LEAST_LIMIT}
        return not differences(result["evaluation"], wanted)

    def steps(self, keep_all: bool) -> Iterator[Step]:
        sizes = [size for size, file in self.results.items() if not self.is_settled(file)]
        if sizes and not self.training.export.exists():
            towers = {tower: self.pinned(getattr(self.arm.model, tower)) for tower in ("vision", "llm")}
            yield replace(self.training, model=self.arm.model.model_copy(update=towers))
        if not keep_all:
            self.training.keep_only_export()
        yield from map(self.scoring, sizes)

    @property
    def finished(self) -> bool:
        """Also where some rows could not be read."""

        def is_current(size: int | None, file: Path) -> bool:
            return (
                file.exists()
                and self.training.export.exists()
                and read_json(file).get("inputs") == self.scoring(size).key
            )

        return all(self.is_settled(file) or is_current(size, file) for size, file in self.results.items())

    def time_prefill(self, kept: Kept) -> None:
        """Arms may have been scored on other machines, or beside each other, so all are timed here in the end."""
        for size, file in self.results.items():
            result = read_json(file)
            if "rows" in result and self.training.export.exists():
                answerer = self.answerer(size)
                rows = asked_rows(questions_for(self.arm), self.protocol.limit).values()
                asked = zip(questions_of(answerer, rows, self.protocol), result["rows"], strict=True)
                timing = time_prefill(answerer, [question for question, row in asked if "error" not in row], kept)
                answerer.lazy.release()
                if timing != result["prefill"]:
                    write_json(file, result | {"prefill": timing})
