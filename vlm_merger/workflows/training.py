"""The step from a model's sources to its export: assemble, train each stage, export."""

import gc
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import mean
from tempfile import NamedTemporaryFile
from typing import Any

import torch

from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import checkpoint_folders, complete_checkpoints, discard
from vlm_merger.data.store import Store
from vlm_merger.engine.config import RunConfig, Schedule
from vlm_merger.engine.launcher import on_this_node
from vlm_merger.engine.run_folder import differences, read_metrics
from vlm_merger.evaluation.answering import files_of
from vlm_merger.model.errors import UserError
from vlm_merger.reports.summary import Trial
from vlm_merger.support.files import read_json, read_versioned, write_json
from vlm_merger.support.processes import EVERY_STOP, die_with_parent, handling
from vlm_merger.support.reuse import key_of, unused_name
from vlm_merger.support.terminal import log
from vlm_merger.training.config import StageConfig
from vlm_merger.training.train import train
from vlm_merger.workflows.steps import Step
from vlm_merger.workflows.study_config import Search

RECORD, FORMAT_VERSION = "inputs.json", 2
# The keys of a stage that do not change its weights. Every other key is an input, as is any that is added later.
INCIDENTAL = {
    *(RunConfig.model_fields.keys() - Schedule.model_fields.keys()),
    *("media_root", "base", "trust_remote_code", "checkpoint_layers", "attention", "ttr_kernel"),
    *("check_memory", "feature_cache", "max_skipped"),
}


class Stopped(UserError):
    """A signal ended a stage, after it had saved."""


def run_stage(config: StageConfig, ranks: int) -> None:
    """On a GPU it has processes of its own, which are sure to give all of their memory back."""
    if ranks == 1 and not torch.cuda.is_available():
        train(config)
        gc.collect()
    elif not finished(Path(config.out)):
        launch(config, ranks)
    if not finished(Path(config.out)):
        raise Stopped("The training was stopped. The same command resumes it.")


def finished(run: Path) -> bool:
    return any(checkpoint.finished for checkpoint in complete_checkpoints(run))


def launch(config: StageConfig, ranks: int) -> None:
    with NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        json.dump(config.model_dump(mode="json"), file, ensure_ascii=False)  # JSON is YAML
        file.flush()
        command = [*on_this_node(ranks), "-m", "vlm_merger", "train", file.name]
        process = subprocess.Popen(command, preexec_fn=die_with_parent)
        with handling(EVERY_STOP, lambda number, _: process.send_signal(number)):
            status = process.wait()
    if status and abs(status) % 128 not in EVERY_STOP:
        raise UserError(f"{config.out} failed; its message stands above.")


def at_rate(config: StageConfig, lr: float) -> StageConfig:
    """The final rate keeps its ratio to `lr`. A part with a rate of its own keeps that."""
    return config.model_copy(update={"lr": lr, "min_lr": min(lr, config.min_lr * lr / config.lr)})


def final_loss(run: Path) -> float | None:
    """Over the last tenth of the steps. None for a run that diverged."""
    lines = read_metrics(run)
    losses = [line["loss"] for line in lines if line["loss"] is not None]
    diverged = not losses or any("not_finite" in line for line in lines)
    return None if diverged else mean(losses[-max(1, len(losses) // 10) :])


def choose_rate(losses: dict[float, float | None]) -> list[Trial]:
    finite = {lr: loss for lr, loss in losses.items() if loss is not None}
    if not finite:
        raise UserError("Every rate of the search diverged. Search lower ones.")
    best = min(finite, key=finite.__getitem__)
    return [{"lr": lr, "loss": loss, "chosen": lr == best} for lr, loss in losses.items()]


def identify(name: str | None) -> str | None:
    """A folder counts by its content, and a hub model by its id, since a run keeps its first revision."""
    if name and Path(name).expanduser().exists():
        return f"the model {key_of(files_of(ModelSource(name, trust_remote_code=True)))}"
    return name


def shared_with(before: Any, now: Any) -> Any:
    """Another release may have stated other keys."""
    if not isinstance(before, dict) or not isinstance(now, dict):
        return before
    return {key: shared_with(value, now[key]) for key, value in before.items() if key in now}


def stage_inputs(stage: StageConfig) -> dict[str, Any]:
    settings = stage.model_dump(mode="json", exclude=INCIDENTAL | {"model", "image", "video"})
    resolution = sorted(map(list, stage.resolution.items()))
    return settings | Store(stage.data).identity | {"teacher": identify(stage.teacher), "resolution": resolution}


@dataclass
class Training(Step):
    """Each stage is a run in `folder`, under its name, and starts from the one before."""

    title: str
    folder: Path
    model: Assembly
    stages: dict[str, StageConfig]
    ranks: int = 1
    search: Search | None = None  # for the first stage's learning rate
    seed: int | None = None  # of a study's run, whose folder is named after it
    home: Path | None = field(default=None, kw_only=True)  # of what a study's seeds share

    @property
    def export(self) -> Path:
        return self.folder / "export"

    @property
    def record(self) -> Path:
        return self.home / "arm.json" if self.home else self.folder / RECORD

    @property
    def search_file(self) -> Path:
        return (self.home or self.folder) / "search.json"

    @cached_property
    def inputs(self) -> dict[str, Any]:
        model = self.model.model_dump(mode="json") | {
            "vision": identify(self.model.vision),
            "llm": identify(self.model.llm),
            "merger": self.model.spec().kind,
            "inherit": bool(self.model.inherit),
            "options": sorted(map(list, self.model.options.items())),  # as a list, so that a new key is a difference
        }
        return {
            "model": model,
            "order of stages": list(self.stages),
            "stages": {name: stage_inputs(stage) for name, stage in self.stages.items()},
            "search": self.search and self.search.model_dump(),
        }

    def changes_since(self, before: dict[str, Any]) -> list[str]:
        return differences(shared_with(before, self.inputs), self.inputs)

    def changes_in(self, record: Path) -> list[str]:
        if not record.exists():
            return []
        return self.changes_since(read_versioned(record, FORMAT_VERSION, "identity")["identity"])

    def write_record(self) -> None:
        write_json(self.record, {"format_version": FORMAT_VERSION, "identity": self.inputs})

    @property
    def began(self) -> bool:
        return self.export.exists() or any(checkpoint_folders(self.folder / name) for name in self.stages)

    @property
    def done(self) -> bool:
        return self.export.exists() and not self.changes_in(self.record)

    def set_aside(self, why: str) -> None:
        """Moves what was trained into a folder of its own, with the report on it."""
        results = self.folder / "results.json"
        reports = [results.name, *read_json(results).get("reports", [])] if results.exists() else []
        aside = unused_name(self.folder / "model")
        aside.mkdir()
        for name in ("export", *reports, *self.stages, "model", RECORD):
            if (self.folder / name).exists():
                (self.folder / name).rename(aside / name)
        log.print(f"{self.folder} was made from other inputs: {why}. That model is now in {aside}.")

    def make_room(self) -> None:
        """What other inputs made is set aside, and what these made earlier comes back."""
        changes = self.changes_in(self.record)
        if changes and self.began:
            self.set_aside("; ".join(changes))
        if changes:
            for record in self.folder.glob(f"model.earlier-*/{RECORD}"):
                if not self.changes_in(record):
                    log.print(f"{record.parent} was made from these inputs, and is used again.")
                    for name in self.stages:  # a run that has no checkpoint has nothing to lose
                        shutil.rmtree(self.folder / name, ignore_errors=True)
                    for entry in record.parent.iterdir():
                        entry.rename(self.folder / entry.name)
                    record.parent.rmdir()
                    break
        self.write_record()

    def run(self) -> None:
        if not self.home:  # a study has checked all of its arms before any began
            self.make_room()
        if not self.export.exists():
            trained = ModelSource(str(self.train()), trust_remote_code=True)  # its code is what the settings name
            # A stock processor has no floor for frames, and a baseline must be scored with it like the other arms.
            export(trained, self.export, layout="code" if trained.pixels.resolution.min_frame_pixels else "auto")

    def train(self) -> Path:
        """Returns the last stage's folder."""
        seeded = {} if self.seed is None else {"seed": self.seed}
        model = self.folder / "model"
        for number, (name, stage) in enumerate(self.stages.items()):
            if not isinstance(stage.model, Assembly):  # or it assembles its own
                if number == 0 and not model.exists():
                    assemble(self.model.model_copy(update=seeded), model)
                stage = stage.model_copy(update={"model": str(model), "trust_remote_code": True, **seeded})
            if number == 0 and self.search:
                stage = at_rate(stage, self.best_rate(name, stage, self.search))
                name = f"{name}-lr{stage.lr:g}"  # a trial of full length is this very run
            model = self.folder / name
            run_stage(stage.model_copy(update={"out": str(model)}), self.ranks)
        return model

    def best_rate(self, name: str, stage: StageConfig, search: Search) -> float:
        if not self.search_file.exists():
            losses = {}
            for lr in search.lr:
                out = self.folder / (f"{name}-lr{lr:g}-{search.steps}steps" if search.steps else f"{name}-lr{lr:g}")
                trial = {"out": str(out), "steps": search.steps or stage.steps, "max_bad_steps": sys.maxsize}
                run_stage(at_rate(stage, lr).model_copy(update=trial), self.ranks)
                losses[lr] = final_loss(out)
            write_json(self.search_file, choose_rate(losses))
        return next(trial["lr"] for trial in read_json(self.search_file) if trial["chosen"])

    def keep_only_export(self) -> None:
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        for run in self.folder.glob("*/run.json"):
            for checkpoint in checkpoint_folders(run.parent):
                discard(checkpoint)
