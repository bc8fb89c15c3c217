"""One seed of one arm: assemble, train, export, evaluate. Whatever is already done is passed over."""

import gc
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vlm_merger.checkpoints import hub
from vlm_merger.checkpoints.assemble import assemble
from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.features import FeatureCache, cache_features
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import checkpoint_folders, discard
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import device_dtype, differences
from vlm_merger.evaluation import benchmarks, scoring
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.asking import progress_beside
from vlm_merger.evaluation.prefill import TIMED_PROMPTS
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import spread
from vlm_merger.support.files import read_json, read_versioned, write_json
from vlm_merger.support.locks import locked
from vlm_merger.support.ownership import is_result
from vlm_merger.training.config import Recipe, StageConfig
from vlm_merger.workflows.compare import STUDY_VERSION, result_name, seed_folder
from vlm_merger.workflows.stages import at_rate, choose_rate, final_loss, run_stage
from vlm_merger.workflows.study_config import Arm, has_trained

NOTE, REVISIONS = "arm.json", "revisions.json"


def stored_identity(home: Path) -> dict[str, Any]:
    """Of the arm in that folder, as this release would state it."""
    identity = read_versioned(home / NOTE, STUDY_VERSION, "identity")["identity"]
    identity["model"].setdefault("inherit", False)  # the first release could not
    for stage in identity["stages"].values():
        if "caps" not in stage:  # the first releases kept it in the resolution, and had no floor for frames
            resolution = dict(stage["resolution"])
            stage["caps"] = resolution.pop("caps", None)
            if stage["caps"]:
                resolution["min_frame_pixels"] = 0
            stage["resolution"] = sorted(map(list, resolution.items()))
    return identity


def settled_arms(study: Path, arms: list[Arm], dtype: str | None = None) -> list[Arm]:
    """What is left to `auto` stays as the study began. An arm that has not begun follows those that have."""
    homes = [note.parent for note in sorted(study.glob(f"arms/*/{NOTE}")) if has_trained(note.parent)]
    begun = {home.name: stored_identity(home)["stages"] for home in homes}

    def settled(arm: Arm, name: str) -> StageConfig:
        for stages in (begun.get(arm.name, {}), *begun.values()):
            if name in stages:
                video = {"min_frame_pixels": dict(stages[name]["resolution"]).get("min_frame_pixels")}
                return arm.stages[name].as_begun(stages[name] | {"video": video})
        return arm.stages[name].with_dtype(dtype or device_dtype())

    return [replace(arm, stages={name: settled(arm, name) for name in arm.stages}) for arm in arms]


@dataclass
class SeedRun:
    study: Path
    arm: Arm
    seed: int

    def __str__(self) -> str:
        return f"{self.arm.name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return seed_folder(self.study, self.arm.name, self.seed)

    @property
    def search_file(self) -> Path:
        return self.folder.parent / "search.json"

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the weights."""
        stages = {
            name: stage.model_dump(mode="json", include=set(Recipe.model_fields) - {"seed"} | {"teacher", "caps"})
            | Store(stage.data).identity
            | {"resolution": sorted(map(list, stage.resolution.items()))}
            for name, stage in self.arm.stages.items()
        }
        model: dict[str, Any] = self.arm.model.model_dump(mode="json") | {"merger": self.arm.model.spec().kind}
        model["inherit"] = bool(model["inherit"])
        model["options"] = sorted(map(list, model["options"].items()))  # as a list, so that a new key is a difference
        for tower in ("vision", "llm"):  # the study's folder may move
            model[tower] = model[tower] and model[tower].removeprefix(f"{self.study}/")
        search = self.arm.search and self.arm.search.model_dump()
        return {"model": model, "order of stages": list(stages), "stages": stages, "search": search}

    @cached_property
    def evaluation(self) -> dict[str, Any]:
        """What decides the scores, given the weights."""
        settings = self.arm.eval
        data = self.questions().identity if settings.data else {"data": settings.data}
        return settings.model_dump(include={"tasks", "limit", "max_new_tokens"}) | data

    def questions(self) -> Store:
        return scoring.evaluation_split(self.arm.eval.data or "", None, self.arm.eval.media_root)

    @property
    def protocol(self) -> scoring.Protocol:
        return scoring.Protocol(self.arm.eval.batch_size, self.arm.eval.max_new_tokens, self.arm.eval.limit)

    @property
    def feature_cache(self) -> FeatureCache | None:
        """None once any stage has trained the ViT."""
        caches = [stage.feature_cache for stage in self.arm.stages.values()]
        return caches[0] if all(caches) else None

    def claim(self) -> None:
        """Refuses other settings once an arm has anything to lose."""
        home = self.folder.parent
        note = home / NOTE
        before = stored_identity(home) if note.exists() else self.identity
        if changed := differences(before, self.identity):
            if has_trained(home):
                raise UserError(
                    f"{self.arm.name} was run with other settings: {'; '.join(changed)}. "
                    f"Restore them, give the arm another name, or delete {home}."
                )
            for model in home.glob("seed-*/model"):
                shutil.rmtree(model)
            for file in [*home.glob("search.json"), *home.glob("seed-*/eval*.json")]:
                if file == self.search_file or (is_result(file) and "evaluation" in read_json(file)):
                    file.unlink()
        write_json(note, {"format_version": STUDY_VERSION, "identity": self.identity})

    @property
    def results(self) -> dict[int | None, Path]:
        """An elastic model has one for each size."""
        sizes: list[int | None] = [*self.arm.model.spec().elastic_sizes] or [None]
        return {size: self.folder / result_name(size) for size in sizes}

    @property
    def done(self) -> bool:
        return all(file.exists() and self.is_current(read_json(file)) for file in self.results.values())

    def is_current(self, result: dict[str, Any]) -> bool:
        wanted = self.evaluation
        if "cut" not in result:  # of the first release, whose limit was fixed
            wanted = wanted | {"max_new_tokens": wanted["max_new_tokens"] or scoring.LEAST_LIMIT}
        return "evaluation" in result and not differences(result["evaluation"], wanted)

    @property
    def ready(self) -> bool:
        """An arm's first seed makes the search for all of them."""
        return not self.arm.search or self.search_file.exists() or self.seed == self.arm.seeds[0]

    def finish(self, ranks: int, keep_all: bool) -> None:
        if not (self.folder / "export").exists():
            trained = self.source(self.train(ranks))
            # A stock processor has no floor for frames, and the baseline must be scored with it like the others.
            export(
                trained, self.folder / "export", layout="code" if trained.pixels.resolution.min_frame_pixels else "auto"
            )
        if not keep_all:
            shutil.rmtree(self.folder / "model", ignore_errors=True)
            for run in self.folder.glob("*/run.json"):
                for checkpoint in checkpoint_folders(run.parent):
                    discard(checkpoint)
        search = read_json(self.search_file) if self.arm.search else None
        for size, file in self.results.items():
            with progress_beside(file) as progress:
                result = self.evaluate(size, ranks if torch.cuda.is_available() else 1, progress)
                write_json(file, {**result, "search": search, "evaluation": self.evaluation})
            release_memory()

    def source(self, folder: Path) -> ModelSource:
        return ModelSource(str(folder), trust_remote_code=True)  # the only code is what the study's own config names

    def pinned(self, name: str | None) -> str | None:
        """A hub model at the revision that the study first took, so that all arms and seeds start alike."""
        if not name or Path(name).expanduser().exists():
            return name
        with locked(self.study, wait=True):
            file = self.study / REVISIONS
            revisions = read_json(file) if file.exists() else {}
            if name not in revisions:
                revisions[name] = hub.pinned(name)
                write_json(file, revisions)
        return revisions[name]

    def train(self, ranks: int) -> Path:
        model = self.folder / "model"
        if not model.exists():
            towers = {tower: self.pinned(getattr(self.arm.model, tower)) for tower in ("vision", "llm")}
            assemble(self.arm.model.model_copy(update=towers | {"seed": self.seed}), model)
        for number, (name, stage) in enumerate(self.arm.stages.items()):
            stage = stage.model_copy(update={"model": str(model), "seed": self.seed, "trust_remote_code": True})
            if number == 0 and self.arm.search:
                stage = at_rate(stage, self.best_rate(name, stage, ranks))
                name = f"{name}-lr{stage.lr:g}"  # a trial of full length is this very run
            run_stage(stage.model_copy(update={"out": str(model := self.folder / name)}), ranks)
        return model

    def best_rate(self, name: str, stage: StageConfig, ranks: int) -> float:
        search = self.arm.search
        if search and not self.search_file.exists():
            losses = {}
            for lr in search.lr:
                out = self.folder / (f"{name}-lr{lr:g}" + f"-{search.steps}steps" * bool(search.steps))
                trial = {"out": str(out), "steps": search.steps or stage.steps, "max_bad_steps": sys.maxsize}
                run_stage(at_rate(stage, lr).model_copy(update=trial), ranks)
                losses[lr] = final_loss(out)
            write_json(self.search_file, choose_rate(losses))
        return next(trial["lr"] for trial in read_json(self.search_file) if trial["chosen"])

    def evaluate(self, size: int | None, ranks: int = 1, progress: Path | None = None) -> Mapping[str, object]:
        settings, answerer = self.arm.eval, Answerer(self.source(self.folder / "export"), size=size, ranks=ranks)
        if settings.tasks:
            include = Path(settings.include_path) if settings.include_path else None
            options = include, settings.limit, settings.batch_size, settings.max_new_tokens, progress
            return benchmarks.run_tasks(lambda: answerer, settings.tasks, self.results[size], *options)
        if self.feature_cache:
            cache_features(answerer.model.tower, self.feature_cache)
        return scoring.evaluate(answerer, self.questions(), self.protocol, progress)

    def time_prefill(self) -> None:
        """Without the cache, on the same prompts for every arm."""
        for size, file in self.results.items():
            result = read_json(file)
            if rows := [row for row in result.get("rows", []) if "error" not in row]:
                answerer, store = Answerer(self.source(self.folder / "export"), size=size), self.questions()
                asked = [(store[rows[n]["position"]], rows[n]["turn"]) for n in spread(len(rows), TIMED_PROMPTS)]
                prompts = [answerer.encode(row.sample.first(turn), Reader(row.roots)) for row, turn in asked]
                write_json(file, result | {"prefill": answerer.prefill(prompts)})
                del answerer
                release_memory()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
