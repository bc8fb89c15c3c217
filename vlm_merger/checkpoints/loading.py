"""Opens any model: ours, a stock one, the authors' layout, a run or a checkpoint. No remote code is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.adapters import has_adapter, merge_adapter
from vlm_merger.checkpoints.base import BASE_ADVICE, difference
from vlm_merger.checkpoints.history import history_and_run, rows_seen_by
from vlm_merger.checkpoints.hub import model_folder, settings_fingerprint, stored_type, weights_fingerprint
from vlm_merger.checkpoints.inheritance import Inheritance, read_inheritance
from vlm_merger.checkpoints.lora import adapted_weights, add_lora, plain_name
from vlm_merger.checkpoints.record import Stage
from vlm_merger.checkpoints.runs import Checkpoint, find_checkpoint, holds_language_model, read_seen
from vlm_merger.families import FAMILIES, family_of, stock_type, supported
from vlm_merger.families.family import Family
from vlm_merger.families.preprocessing import Pixels, Preprocessing, read_generation
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.compressors import require_size
from vlm_merger.model.errors import UserError
from vlm_merger.model.exact_loading import require_exact_weights
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.vlm import VLM, MergerConfig


def block_sizes(config: MergerConfig) -> list[int]:
    return list(config.spec.sizes or [config.block_size])


def merger_name(config: MergerConfig) -> str:
    return config.spec.kind.rpartition(":")[2] + " " + "/".join(f"{size}×{size}" for size in block_sizes(config))


def require_family(source: str | Path) -> Family:
    """From config.json alone, so before any download."""
    if stock_type(kind := stored_type(source)) not in FAMILIES:
        raise UserError(
            f"{source} holds a {kind} model. Those that work are {supported()}. "
            "`vlm-merger assemble` also joins a SigLIP tower with a Qwen3 or Llama-style LM."
        )
    return family_of(kind)


def read_config(folder: Path) -> MergerConfig:
    return require_family(folder).read_config(folder)


@dataclass
class ModelSource:
    """Nothing large is read until `load`."""

    name: str
    trust_remote_code: bool = False
    size: int | None = None  # makes an elastic model a fixed one of this block size
    base_folder: str | None = None  # where the model that a run began from is now

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        if holds_language_model(self.name):
            raise UserError(f"{self.name} is a language model, which sees no pictures. See `vlm-merger lm --help`.")
        return find_checkpoint(self.name)

    @property
    def base(self) -> str:
        if self.base_folder and not self.checkpoint:
            raise UserError(f"{self.name} is a whole model, so it has no base. Only a run or a checkpoint has.")
        return self.base_folder or (self.checkpoint.base if self.checkpoint else self.name)

    @contextmanager
    def seeking_base(self) -> Iterator[None]:
        trained, _ = self.checkpoint, self.base
        try:
            yield
        except UserError as error:
            if not trained:
                raise
            message = f"{self.name} holds only what trained, and needs the model it began from. {error} {BASE_ADVICE}"
            raise UserError(message) from None

    @cached_property
    def family(self) -> Family:
        with self.seeking_base():
            return require_family(self.base)

    def folder(self, weights: bool) -> Path:
        _ = self.family  # refuses another model before its files are fetched
        with self.seeking_base():
            return model_folder(self.base, weights)

    @cached_property
    def config(self) -> MergerConfig:
        folder = self.folder(weights=False)
        config = self.family.read_config(folder)
        if self.checkpoint and (trained := self.checkpoint.stage.merger) != merger_name(config):
            raise UserError(f"{self.name} was trained with {trained}, but {self.base} now has {merger_name(config)}.")
        if custom.is_custom(config.spec.kind):
            custom.register_carried(config.spec.kind, folder, self.trust_remote_code)
        if self.size is not None:
            require_size(self.size, block_sizes(config))
            config.set_block_size(self.size)
            if (merger := config.merger or {}).get("sizes"):
                merger["sizes"] = [self.size]
        return config

    @cached_property
    def shapes(self) -> Shapes:
        return self.family.shapes(self.config, self.folder(weights=False))

    @cached_property
    def pixels(self) -> Pixels:
        pixels = self.family.pixels(self.folder(weights=False), self.config)
        return replace(pixels, resolution=Resolution(**self.checkpoint.stage.resolution)) if self.checkpoint else pixels

    @cached_property
    def preprocessing(self) -> Preprocessing:
        folder = self.folder(weights=False)
        return replace(self.family.preprocessing(folder, self.config, self.pixels), generation=read_generation(folder))

    @property
    def history(self) -> list[Stage]:
        """The stages that trained it here: their settings, data and losses."""
        return self.checkpoint.record.history if self.checkpoint else history_and_run(self.folder(weights=False))[0]

    @property
    def run(self) -> Path | None:
        """The folder of the run that trained it last, if that is at hand."""
        return self.checkpoint.run if self.checkpoint else history_and_run(self.folder(weights=False))[1]

    @cached_property
    def inheritance(self) -> Inheritance | None:
        return read_inheritance(self.folder(weights=False))

    @cached_property
    def fingerprint(self) -> str:
        """Of the base model."""
        folder = self.folder(weights=True)
        if not self.checkpoint:
            return weights_fingerprint(folder)
        if how := difference(self.checkpoint.stage.base, folder):
            raise UserError(f"{self.base} is no longer the model that {self.name} began from: {how}. {BASE_ADVICE}")
        return self.checkpoint.stage.base.fingerprint

    @cached_property
    def settings_fingerprint(self) -> str:
        return settings_fingerprint(self.folder(weights=False))

    @property
    def seen(self) -> np.ndarray:
        """The hashes of the rows that it was trained on here, if its run is at hand."""
        return read_seen(self.checkpoint.folder) if self.checkpoint else rows_seen_by(self.folder(weights=False))

    @property
    def whole_fingerprint(self) -> str:
        return self.fingerprint + (f"+{self.checkpoint.fingerprint}" if self.checkpoint else "")

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that loses nothing of the base model or of what it computed with in training."""
        stored = self.config.dtype or self.config.text_config.dtype or torch.float32
        return torch.promote_types(stored, getattr(torch, self.checkpoint.record.dtype)) if self.checkpoint else stored

    def load(self, dtype: torch.dtype | None = None) -> VLM:
        return self.load_with_changes(dtype)[0]

    def load_with_changes(self, dtype: torch.dtype | None = None) -> tuple[VLM, set[str]]:
        """The model on the CPU, and the names of the parameters that differ from the base model's."""
        model = self.load_base(dtype)
        return model, apply_checkpoint(model, self.checkpoint) if self.checkpoint else set()

    def load_base(self, dtype: torch.dtype | None = None) -> VLM:
        config, folder, _ = self.config, self.folder(weights=True), self.fingerprint  # each checks the base model
        model = self.family.load(folder, config, dtype or self.dtype)
        if has_adapter(folder):
            merge_adapter(model, folder, self.base)
        return model

    def keeps_stock_processor(self, shrink: float) -> bool:
        """Whether transformers' own processor reads its pictures, once it is exported and served."""
        carries_ours = not self.checkpoint and any(self.folder(weights=False).glob("*processing.py"))
        return self.family.is_stock(self.config) and shrink == 1 and not carries_ours


@torch.no_grad()
def apply_checkpoint(model: VLM, checkpoint: Checkpoint) -> set[str]:
    lora = checkpoint.stage.lora
    adapters = add_lora(model, lora.rank, lora.alpha) if lora else None
    parameters, seen = dict(model.named_parameters()), set()
    faults: dict[str, list[str]] = {"unexpected_keys": [], "mismatched_keys": []}
    for name, tensor in checkpoint.tensors("weights"):
        seen.add(name)
        if name not in parameters:
            faults["unexpected_keys"].append(name)
        elif parameters[name].shape != tensor.shape:
            faults["mismatched_keys"].append(name)
        else:
            parameters[name].copy_(tensor)
    require_exact_weights(checkpoint.folder, {**faults, "missing_keys": set(checkpoint.record.tensors) - seen})
    changed = adapted_weights(model) | {plain_name(name) for name in seen if ".lora_" not in name}
    if adapters:
        adapters.merge_and_unload(safe_merge=True)
        model.__dict__.pop("peft_config", None)
    return changed
