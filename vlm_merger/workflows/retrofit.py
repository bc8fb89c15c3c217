"""`vlm-merger retrofit`: from a model and some pictures to an export with fewer tokens, and a verdict on it."""

import math
import os
import re
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import checkpoint_folders
from vlm_merger.data.derived import Indices, rearranged, split_in_two
from vlm_merger.data.prepare import Options, mixture_of, prepare
from vlm_merger.data.report import render
from vlm_merger.data.store import Store
from vlm_merger.engine.ranks import fast_dtype
from vlm_merger.engine.run_folder import differences
from vlm_merger.evaluation.labelling import Labeller
from vlm_merger.evaluation.metrics import Metric
from vlm_merger.evaluation.scoring import Protocol, asked_positions
from vlm_merger.evaluation.statistics import warn_if_too_few
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.reports.page import write_report
from vlm_merger.reports.summary import Comparison
from vlm_merger.support.files import read_versioned, write_json
from vlm_merger.support.ownership import RETROFIT, claimed
from vlm_merger.support.settings import Location, Settings, merge, override, validate
from vlm_merger.support.terminal import log
from vlm_merger.training.config import Recipe, StageConfig
from vlm_merger.workflows.scorer import Loader, Scorer
from vlm_merger.workflows.stages import Stopped, run_stage
from vlm_merger.workflows.verdict import RIVALS, judge

FILE, FORMAT_VERSION = "retrofit.json", 1
HELD_OUT = 0.1
ENOUGH_SAMPLES, MOST_EPOCHS = 20_000, 4
CACHE_GB = 20
DECISIVE = {*Recipe.model_fields, "model", "teacher", "image", "video"}  # the keys that decide the weights


class Retrofit(Settings):
    model: Location
    data: Location
    size: int
    prompt: str | None = None
    held_out: PositiveFloat | None = None  # rows, or a share below 1; for data that has no held-out rows
    metric: Metric = "word_f1"
    limit: PositiveInt = 500  # of the held-out rows, to score
    max_new_tokens: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    media_root: Location | None = None
    overrides: list[str] = Field(default_factory=list)  # key=value, for the training
    trust_remote_code: bool = False
    pictures: bool = True  # whether the report's examples show them


def schedule(rows: int) -> dict[str, Any]:
    """Small sets get small steps and several epochs. An inherited weight's rate also follows its scale."""
    batch_size, epochs = min(64, max(4, rows // 250)), min(MOST_EPOCHS, math.ceil(ENOUGH_SAMPLES / rows))
    every = math.ceil(epochs * math.ceil(rows / batch_size) / 4)
    return {"batch_size": batch_size, "epochs": epochs, "validate_every": every, "save_every": min(every, 200)}


@dataclass
class Steps:
    """Each passes over what is already done."""

    settings: Retrofit
    out: Path

    @cached_property
    def stock(self) -> ModelSource:
        return ModelSource(self.settings.model, self.settings.trust_remote_code)

    @property
    def began(self) -> bool:
        return bool(checkpoint_folders(self.out / "train")) or (self.out / "export").exists()

    @property
    def rows(self) -> Path:
        return self.out / ("answered" if Store(self.out / "data").unanswered else "data")

    def config(self, data: Path, rows: int) -> StageConfig:
        settings, changes = self.settings, override({}, self.settings.overrides)
        model = changes.get("model", {})
        if not isinstance(model, dict) or (
            changes.keys() & {"data", "out", "media_root"} or model.keys() & {"vision", "llm", "size"}
        ):
            raise UserError("The model, data, size, media root and out are the command's own arguments, and not keys.")
        usual = {
            "model": {"vision": settings.model, "merger": "mlp", "size": settings.size},
            "teacher": settings.model,
            "data": str(data),
            "out": str(self.out / "train"),
            "image": {"max_pixels": settings.max_pixels},
            "dtype": fast_dtype(),
            "trust_remote_code": settings.trust_remote_code,
            **schedule(rows),
        }
        config = validate(StageConfig, merge(usual, changes), "retrofit")
        if isinstance(config.model, Assembly) and config.model.inherit is None:  # with a teacher or without
            config.model.inherit = self.stock.config.spec.kind == "mlp"
        if config.can_cache and "feature_cache" not in changes and not torch.cuda.is_available():  # the ViT is slow
            config.feature_cache = FeatureCache(folder=str(self.out / "features"), max_gb=CACHE_GB)
        return config

    @cached_property
    def typed(self) -> StageConfig:
        """The config as far as it is known without the data."""
        return self.config(self.out / "data", rows=1)

    @property
    def assembly(self) -> Assembly:
        assert isinstance(self.typed.model, Assembly)
        return self.typed.model

    @property
    def caps(self) -> dict[str, Any]:
        """Those that the retrofit gets. The stock model answers and is scored under the same."""
        frames = {"max_frames": min(self.stock.pixels.resolution.max_frames, Resolution.max_frames)}
        own = self.assembly.model_dump(include={"min_pixels", "max_pixels"}, exclude_none=True)
        return frames | own | self.typed.resolution

    def check(self) -> None:
        """Whatever can be refused before the data is read."""
        self.assembly.check()
        if self.settings.size <= (own := self.stock.config.block_size):
            raise UserError(f"{self.settings.model} has blocks of {own}×{own}, so --size must be above {own}.")
        replace(self.stock.preprocessing, size=self.settings.size)

    def claim(self) -> None:
        """Refuses other settings once there is anything to lose."""
        settings, file = self.settings, self.out / FILE
        identity = settings.model_dump(include={"size", "prompt", "held_out", "max_pixels"}) | {
            "model": self.stock.whole_fingerprint,
            "the data's name": Path(os.path.abspath(settings.data)).name,
            "the list of keys": [typed for typed in settings.overrides if re.split("[.=]", typed)[0] in DECISIVE],
        }
        before = read_versioned(file, FORMAT_VERSION, "identity")["identity"] if file.exists() else identity
        if self.began and (changed := differences(before, identity)):
            raise UserError(
                f"{self.out} cannot be resumed: {'; '.join(changed)}. Restore that, or choose another --out."
            )
        write_json(file, {"format_version": FORMAT_VERSION, "identity": identity})

    def split(self) -> None:
        settings, prepared = self.settings, Path(self.settings.data)
        media_root = settings.media_root
        if not (prepared / "manifest.json").is_file():
            options = Options(Path(media_root) if media_root else None, unanswered=True, prompt=settings.prompt)
            log.print(render(prepare(*mixture_of([settings.data]), prepared := self.out / "prepared", options)))
            media_root = None
        elif settings.prompt:
            raise UserError(f"{prepared} is a prepared set, whose rows have their questions. Drop --prompt.")
        train, held_out = Store(prepared, "train", media_root), Store(prepared, "held_out", media_root)
        if not len(train) or not any(train[n].sample.media for n in asked_positions(train, 2000)):
            raise UserError(f"{settings.data} has no training rows with pictures or videos.")
        if len(held_out) and settings.held_out:
            raise UserError(f"{settings.data} has its own held-out rows. Drop --held-out.")
        train.require_media()
        amount = settings.held_out or (HELD_OUT if HELD_OUT * len(train) < settings.limit else settings.limit)
        own: Indices = {"train": train.index, "held_out": held_out.index}
        rearranged(train, own if len(held_out) else split_in_two(train, amount, self.typed.seed), self.out / "data")

    def answer(self, load: Loader) -> None:
        splits = [Store(self.out / "data", "train"), Store(self.out / "data", "held_out")]
        if splits[0].unanswered:
            limit = self.settings.max_new_tokens or Labeller.max_new_tokens
            Labeller(load(self.stock, self.caps), max_new_tokens=limit).label(splits, self.rows)
            load.release()

    def train(self, ranks: int) -> None:
        if (self.out / "export").exists():
            return
        try:
            run_stage(self.config(self.rows, len(Store(self.rows))), ranks)
        except Stopped:
            raise UserError("The retrofit was stopped. The same command resumes it.") from None
        export(ModelSource(str(self.out / "train"), trust_remote_code=True), self.out / "export")


def retrofit(settings: Retrofit, out: Path, ranks: int | None = None) -> Comparison:
    """Writes `out/export` and a report. The same call again resumes."""
    steps = Steps(settings, out)
    steps.check()
    load = Loader(
        getattr(torch, steps.typed.dtype), steps.typed.feature_cache, ranks if torch.cuda.is_available() else 1
    )
    with claimed(out, RETROFIT):
        steps.claim()
        if steps.began:
            log.print(f"{out} goes on with the rows that it began with.")
        else:
            steps.split()
        advice = "The retrofit will be trained and exported, but not judged. Give more pictures, or hold out more."
        warn_if_too_few(Store(out / "data", "held_out"), settings.limit, rivals=RIVALS, advice=advice)
        if not steps.began:
            steps.answer(load)
        steps.train(ranks or torch.cuda.device_count() or 1)
        protocol = Protocol(max_new_tokens=settings.max_new_tokens, limit=settings.limit)
        scorer = Scorer(Store(steps.rows, "held_out"), out / "evaluations", protocol, load)
        student = ModelSource(str(out / "export"), trust_remote_code=True)  # its code is what the settings name
        summary, arms = judge(steps.stock, student, steps.caps, scorer, settings.metric)
        load.release()
        write_report(summary, arms, out, settings.pictures)
        if steps.typed.feature_cache and Path(steps.typed.feature_cache.folder) == out / "features":
            shutil.rmtree(out / "features", ignore_errors=True)
    return summary
