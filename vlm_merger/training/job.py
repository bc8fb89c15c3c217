"""Everything about a stage that is known without loading weights."""

import math
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.costs import Shapes
from vlm_merger.data.encoding import Layout
from vlm_merger.data.plan import Plan, blind_cost
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Row, Store, remember
from vlm_merger.model.modeling import MergerVLForConditionalGeneration
from vlm_merger.model.sizing import spread
from vlm_merger.training.config import Recipe, StageConfig
from vlm_merger.training.memory import Memory
from vlm_merger.training.parts import choose_trainable, trainable
from vlm_merger.training.run_folder import loss_curve

SURVEYED_ROWS = 1000


class Job:
    def __init__(self, config: StageConfig, model: str, ranks: int) -> None:
        self.config, self.ranks, self.out = config, ranks, Path(config.out)
        self.store = Store(config.data, "train", config.media_root)
        self.source = ModelSource(model, config.trust_remote_code)
        self.preprocessing = self.source.preprocessing.at(**config.resolution)
        self.encoder, self.shapes = self.preprocessing.encoder(), Shapes.of(self.source.config)
        resolution, balance = self.preprocessing.pixels.resolution, config.balance

        def cost(row: int) -> float:
            return blind_cost(self.store[row].sample, resolution, config.max_length)

        self.plan = Plan(len(self.store), config.batch_size, config.seed, balance.window, balance.group, cost)
        self.steps = config.steps or math.ceil(round(config.epochs * self.plan.steps_per_epoch, 6))

    @cached_property
    def held_out(self) -> Store:
        return Store(self.config.data, "held_out", self.config.media_root)

    @cached_property
    def memory(self) -> Memory:
        with torch.device("meta"):
            vlm = MergerVLForConditionalGeneration(self.source.config)
            choose_trainable(vlm, self.config)
        counts = (sum(p.numel() for p in parameters) for parameters in (vlm.parameters(), trainable(vlm).values()))
        return Memory(self.shapes, self.config, *counts, self.ranks)  # type: ignore[call-arg, arg-type]

    @cached_property
    def survey(self) -> list[tuple[Row, Layout | None]]:
        """Rows from all over the set, each with its layout, or None where it is too long."""

        def layout(row: Row) -> Layout | None:
            try:
                return self.encoder.layout(row.sample, self.config.max_length)
            except BadRow:
                return None

        rows = [self.store[position] for position in spread(len(self.store), min(len(self.store), SURVEYED_ROWS))]
        return [(row, layout(row)) for row in rows]

    @property
    def largest_pack(self) -> int:
        """In tokens: the limit, unless a rank's share of the longest samples stays below it."""
        longest = max(layout.tokens for _, layout in self.survey if layout)
        share = longest * math.ceil(min(self.config.batch_size, len(self.store)) / self.ranks)
        return max(longest, min(self.config.pack_tokens, share))

    def check(self) -> None:
        config, earlier = self.config, self.source.checkpoint
        if earlier and not earlier.finished and earlier.folder != Path(self.source.name).expanduser():
            raise ValueError(
                f"{self.source.name} has reached step {earlier.step:,} of {earlier.info['steps']:,}. "
                f"Finish that run, or set model={earlier.folder} to start from there."
            )
        if not len(self.store):
            raise ValueError(f"{config.data} has no training rows.")
        self.store.require_media()
        if config.validate_every and not len(self.held_out):
            raise ValueError(f"validate_every needs held-out rows. Prepare {config.data} with --held-out.")
        too_long = [row.name for row, layout in self.survey if layout is None]
        if 2 * len(too_long) > len(self.survey):
            raise ValueError(
                f"Most rows do not fit max_length={config.max_length}, {too_long[0]} among them. Raise it."
            )
        for extra in [*config.report_to, *{config.video.backend} - {"pyav"}]:
            if not find_spec(extra):
                raise ValueError(f"{extra} is not installed. In the checkout, run: pip install '.[{extra}]'")

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""
        recipe = self.config.model_dump(mode="json", include=set(Recipe.model_fields) - {"epochs"})
        earlier = self.source.checkpoint
        return {
            "merger": merger_name(self.source.config),
            "model": self.source.fingerprint + (f"+{earlier.fingerprint}" if earlier else ""),
            "data": self.store.fingerprint,
            **recipe | {"steps": self.steps, "train": sorted(set(self.config.train))},
            "resolution": asdict(self.preprocessing.pixels.resolution),
        }

    def checkpoint_info(self, step: int, folder: Path) -> dict[str, Any]:
        """What a reader needs to make a whole model of the checkpoint in `folder`."""
        config, base = self.config, Path(self.source.base).expanduser()
        parts = [f"{part} (LoRA)" if part == "llm" and config.lora else part for part in config.train]
        stage = {"trained": parts, "step": step, "steps": self.steps, "batch_size": config.batch_size, "lr": config.lr}
        stage |= {"settings": self.identity, "losses": loss_curve(self.out)}
        place = remember(base, folder) if base.exists() else {"hub": self.source.base}
        return {
            "step": step,
            **{key: self.identity[key] for key in ("steps", "merger", "dtype", "lora", "resolution")},
            "base": place | {"fingerprint": self.source.fingerprint},
            "history": [*self.source.history, stage],
        }
