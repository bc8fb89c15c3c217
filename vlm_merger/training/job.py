"""Everything about a stage that is known without loading weights."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from statistics import mean
from typing import Any, ClassVar

import numpy as np
import torch

from vlm_merger.checkpoints.hub import pinned
from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.checkpoints.record import Base, StageRecord
from vlm_merger.checkpoints.runs import as_begun, write_seen
from vlm_merger.data.plan import Plan
from vlm_merger.data.sample import TOO_LONG, BadRow
from vlm_merger.data.store import Store
from vlm_merger.engine.job import BaseJob, RankBatch, require_extra
from vlm_merger.engine.ranks import GIB, SHARED_MEMORY, Ranks
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.support.files import digest, remember
from vlm_merger.support.terminal import log
from vlm_merger.training import inputs
from vlm_merger.training.config import Recipe, StageConfig
from vlm_merger.training.flops import blind_cost
from vlm_merger.training.memory import MEMORY_ADVICE, Memory
from vlm_merger.training.packs import Pack, Packer
from vlm_merger.training.parts import choose_trainable

PREFETCHED_STEPS = 2  # by each of a DataLoader's workers


class Job(BaseJob):
    config: StageConfig
    memory_advice = MEMORY_ADVICE
    identity_defaults: ClassVar[dict[str, Any]] = {"resolution": asdict(Resolution())}

    @staticmethod
    def prepare(config: StageConfig, ranks: int) -> None:
        if config.assembly:
            inputs.assemble_base(Path(config.out), config.assembly, retrofit=bool(config.teacher))
        else:
            inputs.keep_base(config)

    def __init__(
        self,
        config: StageConfig,
        ranks: int,
        source: ModelSource | None = None,
        store: Store | None = None,
        teacher: ModelSource | None = None,
    ) -> None:
        """A dry run gives stand-ins for the model, the rows and the teacher, where those are not there yet."""
        super().__init__(config, ranks)
        self.max_skipped = config.max_skipped
        self.kept_rows = inputs.kept_rows(config)
        self.rows_are_real = store is None
        self.store = Store(config.data, "train", config.media_root, self.kept_rows) if store is None else store
        self.source = source or inputs.source_of(config)
        self.teacher = teacher
        if config.teacher and not teacher:
            self.teacher = ModelSource(as_begun(config.teacher, self.out), config.trust_remote_code)
        caps = config.resolution_for(self.source.shapes, self.source.pixels.resolution)
        self.preprocessing = self.source.preprocessing.at(**caps)

        def cost(row: int) -> float:
            return blind_cost(self.store[row].sample, self.preprocessing.pixels.resolution, config.max_length)

        balance = config.balance
        self.plan = Plan(len(self.store), config.batch_size, config.seed, balance.window, balance.group, cost)
        self.steps = config.step_count(self.plan.steps_per_epoch)

    @cached_property
    def held_out(self) -> Store:
        return Store(self.config.data, "held_out", self.config.media_root, self.kept_rows)

    @cached_property
    def packers(self) -> list[Packer]:
        """One for each block size, the finest first."""
        config, shapes = self.config, self.source.shapes
        pack_tokens = config.pack_tokens if self.source.family.packs else 1
        teacher = None
        if self.teacher:
            theirs = self.teacher.pixels.resolution
            seen = self.preprocessing.at(shrink=theirs.shrink, boldness=theirs.boldness)
            encoder = replace(seen, size=self.teacher.shapes.vision.spatial_merge_size).encoder()
            teacher = Packer(config, self.store, encoder, self.teacher.shapes, pack_tokens)
        packers = []
        for size in self.preprocessing.sizes:
            encoder = self.preprocessing.sized(size).encoder()
            sized = shapes.with_merger(shapes.merger, size)
            packers.append(Packer(config, self.store, encoder, sized, pack_tokens, teacher))
        return packers

    def packer_of(self, step: int) -> Packer:
        return self.packers[step % len(self.packers)]

    def batch(self, step: int, rank: int) -> RankBatch:
        return self.packer_of(step).batch([self.store[row] for row in self.plan.rows_of(step)], rank, self.ranks)

    def held_out_batch(self, rows: Sequence[int], packer: Packer, rank: int) -> RankBatch:
        return packer.batch([self.held_out[row] for row in rows], rank, self.ranks)

    def idle_pack(self) -> Pack:
        return self.packers[0].pack([])

    @cached_property
    def memory(self) -> Memory:
        with torch.device("meta"):
            vlm = self.source.family.model_class(self.source.config)
            choose_trainable(vlm, self.config)
        parameters = sum(parameter.numel() for parameter in vlm.parameters())
        trainable = sum(parameter.numel() for parameter in vlm.parameters() if parameter.requires_grad)
        if self.teacher:
            parameters += self.teacher.shapes.merger_parameters
        return Memory(self.source.shapes, self.config, parameters, trainable, self.ranks)

    def memory_at(self, packer: Packer) -> Memory:
        return replace(self.memory, shapes=packer.shapes)

    def memory_needed(self, capacity: float) -> tuple[float, int]:
        """A rank's peak bytes at the dearest block size, and the layers that it then recomputes."""
        samples = min(self.config.batch_size, len(self.store))
        needs = []
        for packer in self.packers:
            longest = max(layout.tokens for layout in packer.surveyed_layouts)
            needs.append(self.memory_at(packer).needs(longest, samples, packer.pack_tokens, capacity))
        return max(needs)

    @property
    def disk_needed(self) -> float:
        return self.config.checkpoint_disk(self.steps, self.memory.trainable)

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
        if config.validate_every and self.rows_are_real and not len(self.held_out):
            raise UserError(f"validate_every needs held-out rows. Prepare {config.data} with --held-out.")
        self.require_usable_rows()
        super().check()
        if config.video.backend != "pyav":
            require_extra(config.video.backend)

    def require_usable_rows(self) -> None:
        survey = self.packers[0].survey
        unusable = [(row, fault) for row, fault in survey if isinstance(fault, BadRow)]
        if 2 * len(unusable) <= len(survey):
            return
        row, fault = unusable[0]
        if "positions" in str(fault):  # which no max_length would mend
            raise UserError(f"Most rows are too long for this model. {row.name}: {fault}.")
        if fault.reason != TOO_LONG:
            raise UserError(f"Most rows cannot be used. {row.name}: {fault}")
        raise UserError(f"Most rows do not fit max_length={self.config.max_length}, {row.name} among them. Raise it.")

    def require_room(self, ranks: Ranks) -> None:
        super().require_room(ranks)
        self.require_shared_memory(ranks)
        needed, _ = self.memory_needed(ranks.capacity)
        if self.config.check_memory and needed > ranks.capacity:
            raise UserError(
                f"A rank would need about {needed / GIB:.0f} GiB of memory and has {ranks.capacity / GIB:.0f}. "
                f"{MEMORY_ADVICE} To try all the same, set check_memory=false."
            )

    def require_shared_memory(self, ranks: Ranks) -> None:
        """The loaders hand their packs over through it, and one that finds it full dies, maybe hours into the run."""
        workers = ranks.loader_workers(self.config.workers)
        if not workers or not SHARED_MEMORY.is_dir():
            return
        packer = self.packers[0]
        patches = mean(sum(map(prod, layout.grids)) for layout in packer.surveyed_layouts)
        sample_bytes = patches * 3 * packer.encoder.frames_per_patch * packer.encoder.patch**2
        waiting = min(self.steps, workers * PREFETCHED_STEPS + 1) * ceil(self.config.batch_size / ranks.count)
        needed = ranks.on_node * waiting * sample_bytes
        total = shutil.disk_usage(SHARED_MEMORY).total
        if needed > total:
            raise UserError(
                f"The loaders need about {needed / 1e9:.2f} GB in {SHARED_MEMORY}, which has {total / 1e9:.2f}. Start "
                "the container with --shm-size or --ipc=host, or lower workers; workers=0 needs none."
            )

    @cached_property
    def identity(self) -> dict[str, Any]:
        source, teacher, pixels = self.source, self.teacher, self.preprocessing.pixels
        return {
            "merger": merger_name(source.config),
            "model": source.whole_fingerprint,
            "teacher": teacher and teacher.whole_fingerprint,
            **self.store.identity,
            **self.recipe_identity(Recipe),
            "train": sorted(set(self.config.train)),
            "resolution": pixels.resolution.stored(),
            "inheritance": source.inheritance,
            "merger_options": sorted(map(list, source.config.spec.options.items())),
            "model_settings": digest(source.settings_fingerprint, pixels.mean, pixels.std),
            "teacher_settings": teacher and digest(teacher.settings_fingerprint, teacher.pixels.resolution.shrink),
        }

    def keep_inputs(self) -> None:
        if self.kept_rows:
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
