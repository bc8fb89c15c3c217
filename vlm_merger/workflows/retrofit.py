"""`vlm-merger retrofit`: from a model and some pictures to a cheaper export, and a verdict on it."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from vlm_merger.checkpoints.assemble import Assembly, own_merger
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import as_begun
from vlm_merger.data.derived import rearranged, split_in_two
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Indices, Store
from vlm_merger.engine.run_folder import differences, settled
from vlm_merger.estimates.equal_tokens import Smaller, in_words
from vlm_merger.estimates.skipping import cost_of
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.labelling import ANSWER_LIMIT, Labeller
from vlm_merger.evaluation.metrics import Metric
from vlm_merger.evaluation.scoring import Protocol, asked_positions, asked_rows
from vlm_merger.evaluation.statistics import warn_if_too_few
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.page import write_report
from vlm_merger.reports.results import read_result
from vlm_merger.reports.summary import Comparison
from vlm_merger.search.control import best_within
from vlm_merger.search.trials import Goal
from vlm_merger.support.files import read_json, read_versioned, write_json
from vlm_merger.support.ownership import RETROFIT, claimed
from vlm_merger.support.reuse import Kept, key_of
from vlm_merger.support.settings import Location, Settings, merge, override, validate
from vlm_merger.support.terminal import log
from vlm_merger.training.config import Recipe, StageConfig
from vlm_merger.workflows.ladder import curve_from, ladder_of
from vlm_merger.workflows.steps import Action, Labelling, Runner, Scoring, Step, prepared_set
from vlm_merger.workflows.training import Training
from vlm_merger.workflows.verdict import RIVALS, SEARCHED, UNHEALED, judge, rivals, rivals_in_flops

FILE, FORMAT_VERSION = "retrofit.json", 2
HELD_OUT = 0.1
ENOUGH_SAMPLES, MOST_EPOCHS = 20_000, 4
CACHE_GB = 20
OWN_ARGUMENTS = {"vision", "llm", "size", "skip_repeats", "boldness"}
COSTED_ROWS = 32  # whose plans tell what a retrofit costs


class Retrofit(Settings):
    model: Location
    data: Location
    size: int | None = None  # the model's own, which needs `skip_repeats`
    skip_repeats: bool = False
    boldness: int | None = None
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
class Retrofitting:
    settings: Retrofit
    out: Path
    ranks: int = 1

    @cached_property
    def stock(self) -> ModelSource:
        return ModelSource(as_begun(self.settings.model, self.out / "train"), self.settings.trust_remote_code)

    @property
    def size(self) -> int:
        return self.stock.config.block_size if self.settings.size is None else self.settings.size

    @property
    def rows(self) -> Path:
        return self.out / ("answered" if Store(self.out / "data").unanswered else "data")

    def config(self, data: Path, rows: int) -> StageConfig:
        settings, changes = self.settings, override({}, self.settings.overrides)
        model = changes.get("model", {})
        if not isinstance(model, dict) or (
            changes.keys() & {"data", "out", "media_root"} or model.keys() & OWN_ARGUMENTS
        ):
            raise UserError(
                "The model, data, size, skipping, media root and out are the command's own arguments, and not keys."
            )
        skipping = settings.model_dump(include={"skip_repeats", "boldness"})
        usual = {
            "model": {"vision": settings.model, "merger": "mlp", "size": self.size, **skipping},
            "teacher": settings.model,
            "data": str(data),
            "out": str(self.out / "train"),
            "image": {"max_pixels": settings.max_pixels},
            "trust_remote_code": settings.trust_remote_code,
            **schedule(rows),
        }
        config = validate(StageConfig, merge(usual, changes), "retrofit")
        if isinstance(config.model, Assembly) and config.model.inherit is None:  # with a teacher or without
            config.model.inherit = self.stock.config.spec.concatenates
        if config.can_cache and "feature_cache" not in changes and not torch.cuda.is_available():  # the ViT is slow
            config.feature_cache = FeatureCache(folder=str(self.out / "features"), max_gb=CACHE_GB)
        return config

    @cached_property
    def typed(self) -> StageConfig:
        """The config as far as it is known without the data."""
        return settled(self.config(self.out / "data", rows=1))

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
        own = self.stock.config.block_size
        if self.settings.size is None and not self.settings.skip_repeats:
            raise UserError("Say how the model should become cheaper: --skip-repeats, --size K, or both.")
        if self.size < own or (self.size == own and not self.settings.skip_repeats):
            raise UserError(f"{self.settings.model} has blocks of {own}×{own}, so --size must be above {own}.")
        if self.size == own:
            own_merger(self.stock)  # refuses one that healing could not start from
        replace(self.stock.preprocessing, size=self.size)

    def training(self, config: StageConfig) -> Training:
        return Training("Training", self.out, self.assembly, {"train": config}, self.ranks)

    @property
    def row_inputs(self) -> dict[str, Any]:
        """What decides the rows, beside the content of the data."""
        settings = self.settings.model_dump(include={"prompt", "held_out", "media_root"})
        return settings | {"data": os.path.abspath(self.settings.data), "seed": self.typed.seed}

    def read_data(self) -> None:
        """A stopped training goes on with the rows that it began with, even if pictures have come since."""
        file, training = self.out / FILE, self.training(self.typed)
        record = {"format_version": FORMAT_VERSION, "identity": self.row_inputs}
        if training.began and not training.export.exists() and read_json(file) == record:
            log.print(f"{self.out} goes on with the rows that it began with. Run it once more to take in any new ones.")
            return
        write_json(file, record)
        self.split()

    def format_1_changes(self, identity: dict[str, Any]) -> list[str]:
        """That format did not state all its inputs, so the rest are read from what it made."""
        settings, decisive = self.settings, {*Recipe.model_fields, "model", "teacher", "image", "video"}
        now = settings.model_dump(include={"size", "prompt", "held_out", "max_pixels"}) | {
            "model": self.stock.whole_fingerprint,
            "the data's name": Path(os.path.abspath(settings.data)).name,
            "the list of keys": [typed for typed in settings.overrides if re.split("[.=]", typed)[0] in decisive],
        }
        changes = differences(identity, now)
        if settings.skip_repeats:
            changes.append("it skips repeats")
        labelled = [Store(self.rows, split) for split in ("train", "held_out")]
        cut_at = {
            turn.cut_at for store in labelled for row in asked_rows(store, None).values() for turn in row.sample.turns
        }
        if cut_at - {None, settings.max_new_tokens or ANSWER_LIMIT}:
            changes.append("the answers were cut at another limit")
        before = contents_of(self.out / "data")
        given = contents_of(self.prepared_set(), settings.media_root)
        is_stopped = not (self.out / "export").exists()
        if not before <= given or (before != given and not is_stopped):
            changes.append("the pictures are others")
        return changes

    def prepared_set(self) -> Path:
        settings = self.settings
        return prepared_set(settings.data, settings.prompt, settings.media_root, self.out / "prepared")

    def split(self) -> None:
        settings, prepared = self.settings, self.prepared_set()
        media_root = settings.media_root if prepared == Path(settings.data) else None
        train, held_out = Store(prepared, "train", media_root), Store(prepared, "held_out", media_root)
        if not len(train) or not any(train[n].sample.media for n in asked_positions(train, 2000)):
            raise UserError(f"{settings.data} has no training rows with pictures or videos.")
        if len(held_out) and settings.held_out:
            raise UserError(f"{settings.data} has its own held-out rows. Drop --held-out.")
        train.require_media()
        amount = settings.held_out or (HELD_OUT if HELD_OUT * len(train) < settings.limit else settings.limit)
        splits: Indices = {"train": train.index, "held_out": held_out.index}
        if not len(held_out):
            splits = split_in_two(train, amount, self.typed.seed, Kept(self.out / ".pixels"))
        rearranged(train, splits, self.out / "data")

    def steps(self) -> Iterator[Step]:
        settings, file, earlier = self.settings, self.out / FILE, self.training(self.typed)
        record = read_versioned(file, FORMAT_VERSION, "identity") if file.exists() else {}
        keeps_its_rows = record.get("format_version") == 1 and earlier.began
        changes = self.format_1_changes(record["identity"]) if keeps_its_rows else []
        if changes:
            earlier.set_aside("; ".join(changes))
            keeps_its_rows = False
        if not keeps_its_rows:
            yield Action("Reading the data", self.read_data)
        advice = "The retrofit will be trained and exported, but not judged. Give more pictures, or hold out more."
        warn_if_too_few(Store(self.out / "data", "held_out"), settings.limit, rivals=RIVALS, advice=advice)

        stock = self.answerer(self.stock, **self.caps)
        if self.rows.name == "answered" and not keeps_its_rows:
            labeller = Labeller(stock, max_new_tokens=settings.max_new_tokens or ANSWER_LIMIT)
            yield Labelling(labeller, self.out / "data", self.rows)
        yield self.training(settled(self.config(self.rows, len(Store(self.rows)))))

        student = self.answerer(ModelSource(str(earlier.export), trust_remote_code=True))  # the settings name its code
        store = Store(self.rows, "held_out")
        test = store, Protocol(max_new_tokens=settings.max_new_tokens, limit=settings.limit)
        workload = Workload.of(row.sample.media for row in asked_rows(store, settings.limit).values())
        smaller = Smaller(self.stock, workload, self.caps)
        goal: Goal = "time" if settings.skip_repeats else "tokens"
        if settings.skip_repeats:
            share = self.share_of_flops(student, stock, store)
            ways = rivals_in_flops(smaller, share)
        else:
            tokens = Smaller(student.source, workload, {}).tokens()
            share, ways = tokens / smaller.tokens(), rivals(smaller, student.source, tokens)
        folder = self.out / "evaluations"
        searched = best_within(
            share, goal, stock, Store(self.rows), settings.metric, test[1], Kept(folder / ".answers")
        )
        if searched and searched not in [*ways.values(), {"boldness": self.assembly.level}]:
            ways[SEARCHED] = searched
        scorings = {"stock": Scoring(stock, test, folder), "retrofit": Scoring(student, test, folder)}
        scorings |= {name: Scoring(stock.at(**way), test, folder, in_words(way)) for name, way in ways.items()}
        if self.size == self.stock.config.block_size:
            scorings[UNHEALED] = Scoring(stock.at(boldness=self.assembly.level), test, folder, UNHEALED)
        ladder = ladder_of(stock, test, self.out)
        yield scorings["retrofit"]
        yield from (step for step in scorings.values() if step.model is not student)
        yield from (step for _, step in ladder)

        arms = [Arm(name, [read_result(step.file, settings.metric)]) for name, step in scorings.items()]
        self.summary = judge(arms, ways, student.source, settings.metric)
        self.summary["smaller_pictures"] = [curve_from(ladder, self.out, settings.metric)]
        write_report(self.summary, arms, self.out, settings.pictures)

    def share_of_flops(self, student: Answerer, stock: Answerer, store: Store) -> float:
        """On some of the held-out rows. Those that cannot be read are reported when they are scored."""
        rows = list(asked_rows(store, min(COSTED_ROWS, self.settings.limit)).values())

        def flops(answerer: Answerer) -> float:
            total = 0.0
            for row in rows:
                with suppress(BadRow):
                    encoded = answerer.encode(row.sample.first(row.sample.answers[0]), Reader(row.roots))
                    total += cost_of([encoded], answerer.source.shapes)["prefill_flops"]
            return total

        key = key_of("flops", student, stock, [row.sample for row in rows])
        return Kept(self.out / ".pixels").made(key, lambda: flops(student) / (flops(stock) or math.inf)) or 1.0

    def answerer(self, source: ModelSource, **caps: Any) -> Answerer:
        ranks = self.ranks if torch.cuda.is_available() else 1
        return Answerer(source, getattr(torch, self.typed.dtype), ranks=ranks, cache=self.typed.feature_cache, **caps)


def contents_of(data: Path, media_root: str | None = None) -> set[str]:
    """A key for each row of a set whose media are still as they were when it was prepared."""
    keys = set()
    for split in ("train", "held_out"):
        for row in asked_rows(Store(data, split, media_root), None).values():
            with suppress(BadRow, OSError):
                if all(row.roots.is_unchanged(media) for media in row.sample.media):
                    keys.add(key_of(row.sample.turns, [row.roots.content_hash(media) for media in row.sample.media]))
    return keys


def retrofit(settings: Retrofit, out: Path, ranks: int | None = None) -> Comparison:
    """Writes `out/export` and a report. The same call again resumes."""
    retrofitting = Retrofitting(settings, out, ranks or torch.cuda.device_count() or 1)
    retrofitting.check()
    with claimed(out, RETROFIT):
        Runner().run(retrofitting.steps())
        cache = retrofitting.typed.feature_cache
        if cache and Path(cache.folder) == out / "features":
            shutil.rmtree(cache.folder, ignore_errors=True)
    return retrofitting.summary
