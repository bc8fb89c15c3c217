"""Everything about a stage that is known without loading weights."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlm_merger.checkpoints.hub import pinned
from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.checkpoints.record import Base, StageRecord
from vlm_merger.checkpoints.runs import as_begun, write_seen
from vlm_merger.data.plan import Plan
from vlm_merger.data.sample import TOO_LONG, BadRow
from vlm_merger.data.store import Store
from vlm_merger.engine.job import BaseJob, require_extra
from vlm_merger.engine.optimizer import trainable
from vlm_merger.engine.run_folder import identity_of, require_same
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.support.files import digest, remember
from vlm_merger.support.terminal import log
from vlm_merger.training import inputs
from vlm_merger.training.config import Recipe, StageConfig
from vlm_merger.training.flops import blind_cost
from vlm_merger.training.memory import Memory
from vlm_merger.training.parts import choose_trainable
from vlm_merger.training.sized_rows import SizedRows


class Job(BaseJob):
    config: StageConfig

    def __init__(
        self,
        config: StageConfig,
        model: str | ModelSource,
        ranks: int,
        store: Store | None = None,
        teacher: ModelSource | None = None,
    ) -> None:
        """A dry run gives stand-ins for the model, the rows and the teacher, where those are not there yet."""
        self.config, self.ranks, self.out = config, ranks, Path(config.out)
        self.copy, self.rows_are_own = inputs.kept_rows(config), store is None
        self.store = Store(config.data, "train", config.media_root, self.copy) if store is None else store
        self.source = inputs.source_of(config, model) if isinstance(model, str) else model
        self.teacher = teacher
        if config.teacher and not teacher:
            self.teacher = ModelSource(as_begun(config.teacher, self.out), config.trust_remote_code)
        caps = config.resolution_for(self.source.shapes, self.source.pixels.resolution)
        self.preprocessing = self.source.preprocessing.at(**caps)
        resolution, balance = self.preprocessing.pixels.resolution, config.balance

        def cost(row: int) -> float:
            return blind_cost(self.store[row].sample, resolution, config.max_length)

        self.plan = Plan(len(self.store), config.batch_size, config.seed, balance.window, balance.group, cost)
        self.steps = config.step_count(self.plan.steps_per_epoch)

    @cached_property
    def held_out(self) -> Store:
        return Store(self.config.data, "held_out", self.config.media_root, self.copy)

    @cached_property
    def scales(self) -> list[SizedRows]:
        """The finest first."""
        with torch.device("meta"):
            vlm = self.source.family.model_class(self.source.config)
            choose_trainable(vlm, self.config)
        parameters, trained = (sum(p.numel() for p in part) for part in (vlm.parameters(), trainable(vlm).values()))
        shapes, teacher = self.source.shapes, None
        if self.teacher:
            theirs = self.teacher.shapes
            parameters += theirs.merger_parameters
            seen = self.preprocessing.at(shrink=self.teacher.pixels.resolution.shrink)
            encoder = replace(seen, size=theirs.vision.spatial_merge_size).encoder()
            teacher = SizedRows(self.store, encoder, Memory(theirs, self.config, parameters, trained, self.ranks))

        def scale(size: int) -> SizedRows:
            memory = Memory(shapes.with_merger(shapes.merger, size), self.config, parameters, trained, self.ranks)
            return SizedRows(
                self.store, self.preprocessing.sized(size).encoder(), memory, teacher, self.source.family.packs
            )

        return [scale(size) for size in self.preprocessing.sizes]

    def scale_of(self, step: int) -> SizedRows:
        """Steps count from 0."""
        return self.scales[step % len(self.scales)]

    @property
    def memory(self) -> Memory:
        """For what no block size changes."""
        return self.scales[0].memory

    def check(self) -> None:
        config, earlier = self.config, self.source.checkpoint
        if earlier and not earlier.finished and earlier.folder != Path(self.source.name).expanduser():
            raise UserError(
                f"{self.source.name} has reached step {earlier.step:,} of {earlier.record.steps:,}. "
                f"Finish that run, or set model={earlier.folder} to start from there."
            )
        if self.teacher and self.teacher.family != self.source.family:
            kinds = f"the teacher is {self.teacher.family.title} and the model is {self.source.family.title}"
            raise UserError(f"The teacher must have the model's own ViT and LM, but {kinds}.")
        if not len(self.store):
            raise UserError(f"{config.data} has no training rows.")
        self.store.require_answers()
        self.store.require_media()
        if config.validate_every and self.rows_are_own and not len(self.held_out):
            raise UserError(f"validate_every needs held-out rows. Prepare {config.data} with --held-out.")
        unusable = [row for row, layout in self.scales[0].survey if layout is None]
        if 2 * len(unusable) > len(self.scales[0].survey):
            try:
                self.scales[0].layout(unusable[0].sample)
            except BadRow as fault:
                if "positions" in str(fault):  # which no max_length would mend
                    raise UserError(f"Most rows are too long for this model. {unusable[0].name}: {fault}.") from None
                if fault.reason != TOO_LONG:
                    raise UserError(f"Most rows cannot be used. {unusable[0].name}: {fault}") from None
            raise UserError(
                f"Most rows do not fit max_length={config.max_length}, {unusable[0].name} among them. Raise it."
            )
        for extra in [*config.report_to, *{config.video.backend} - {"pyav"}]:
            require_extra(extra)

    def require_same_caps(self) -> None:
        """A cap that a run's identity lacks was at its default."""
        if (self.out / "run.json").exists() and (began := identity_of(self.out).get("resolution")):
            now = asdict(self.preprocessing.pixels.resolution)
            later = {key: value for key, value in asdict(Resolution()).items() if key not in began}
            require_same(self.out, {"resolution": later}, {"resolution": now})

    @cached_property
    def identity(self) -> dict[str, Any]:
        recipe = self.config.model_dump(mode="json", include=set(Recipe.model_fields) - {"epochs"})
        pixels = self.preprocessing.pixels
        return {
            "merger": merger_name(self.source.config),
            "model": self.source.whole_fingerprint,
            "teacher": self.teacher and self.teacher.whole_fingerprint,
            **self.store.identity,
            **recipe | {"steps": self.steps, "train": sorted(set(self.config.train))},
            "resolution": pixels.resolution.stored(),
            "inheritance": self.source.inheritance,
            "merger_options": sorted(map(list, self.source.config.spec.options.items())),
            "model_settings": digest(self.source.settings_fingerprint, pixels.mean, pixels.std),
            "teacher_settings": self.teacher
            and digest(self.teacher.settings_fingerprint, self.teacher.pixels.resolution.shrink),
        }

    def keep_inputs(self) -> None:
        if self.copy:
            log.print(f"{self.config.data} has changed. The run goes on with the rows that it began with.")
        inputs.keep_rows(self.store, self.out)
        write_seen(self.out, np.union1d(self.source.seen, self.store.hashes))

    def release_inputs(self) -> None:
        inputs.release_rows(self.out)

    def record(self, step: int, folder: Path) -> StageRecord:
        config, base = self.config, Path(self.source.base).expanduser()
        parts = [f"{part} (LoRA)" if part == "llm" and config.lora else part for part in config.train]
        place = remember(base, folder) if base.exists() else {"hub": pinned(self.source.base)}
        return StageRecord(
            step=step,
            history=[*self.source.history, {"trained": parts, **self.history_entry(step)}],
            teacher=pinned(self.teacher.name) if self.teacher else None,
            base=Base(**place, fingerprint=self.source.fingerprint, settings=self.source.settings_fingerprint),
            **{key: self.identity[key] for key in ("steps", "merger", "dtype", "lora", "resolution")},
        )
