"""Opens any model: ours, a stock one, the authors' layout, a run or a checkpoint. No remote code is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.history import history_and_run
from vlm_merger.checkpoints.hub import model_folder, settings_fingerprint, stored_type, weights_fingerprint
from vlm_merger.checkpoints.inheritance import Inheritance, read_inheritance
from vlm_merger.checkpoints.lora import adapted_weights, add_lora, fold_in, has_adapter, merge_adapter, plain_name
from vlm_merger.checkpoints.record import BASE_ADVICE, Stage
from vlm_merger.checkpoints.runs import Checkpoint, find_checkpoint, holds_language_model, read_seen
from vlm_merger.families import FAMILIES, family_of
from vlm_merger.families.family import Family
from vlm_merger.families.preprocessing import Pixels, Preprocessing, read_generation
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.compressors import require_size
from vlm_merger.model.errors import UserError
from vlm_merger.model.exact_loading import require_exact_weights
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.variants import variant_of
from vlm_merger.model.vlm import VLM, MergerConfig


def block_sizes(config: MergerConfig) -> list[int]:
    return list(config.spec.sizes or [config.block_size])


def merger_name(config: MergerConfig) -> str:
    return config.spec.kind.rpartition(":")[2] + " " + "/".join(f"{size}×{size}" for size in block_sizes(config))


def require_family(source: str | Path) -> Family:
    """From config.json alone, so before any download."""
    kind = stored_type(source)
    if not variant_of(kind):
        supported = ", ".join(f"{title} ({name})" for name, title in FAMILIES.items())
        raise UserError(
            f"{source} holds a {kind} model. Those that work are {supported}. "
            "`vlm-merger assemble` also joins a SigLIP tower with a Qwen3 or Llama-style LM."
        )
    return family_of(kind)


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
    def place(self) -> tuple[str, str]:
        """Its folder or its hub id, and the revision if it names one."""
        if Path(self.name).expanduser().exists():
            return str(Path(self.name).expanduser()), ""
        repository, _, revision = self.name.partition("@")
        return repository, revision

    @property
    def base(self) -> str:
        if self.base_folder and not self.checkpoint:
            raise UserError(f"{self.name} is a whole model, so it has no base. Only a run or a checkpoint has.")
        return self.base_folder or (self.checkpoint.base if self.checkpoint else self.name)

    @contextmanager
    def base_at_fault(self) -> Iterator[str]:
        """Gives `base`. An error about a checkpoint's base says why that is needed."""
        base = self.base
        try:
            yield base
        except UserError as error:
            if not self.checkpoint:
                raise
            message = f"{self.name} holds only what trained, and needs the model it began from. {error} {BASE_ADVICE}"
            raise UserError(message) from None

    @cached_property
    def family(self) -> Family:
        with self.base_at_fault() as base:
            return require_family(base)

    def folder(self, weights: bool) -> Path:
        _ = self.family  # refuses another model before its files are fetched
        with self.base_at_fault() as base:
            return model_folder(base, weights)

    @cached_property
    def config(self) -> MergerConfig:
        folder = self.folder(weights=False)
        config = self.family.read_config(folder)
        if self.checkpoint and self.checkpoint.stage.merger != merger_name(config):
            trained = self.checkpoint.stage.merger
            raise UserError(f"{self.name} was trained with {trained}, but {self.base} now has {merger_name(config)}.")
        if custom.is_custom(config.spec.kind):
            custom.register_carried(config.spec.kind, folder, self.trust_remote_code)
        if self.size is not None:
            require_size(self.size, block_sizes(config))
            config.set_block_size(self.size)
            if config.merger and config.spec.sizes:
                config.merger["sizes"] = [self.size]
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
        how = self.checkpoint.stage.base.difference(folder)
        if how:
            raise UserError(f"{self.base} is no longer the model that {self.name} began from: {how}. {BASE_ADVICE}")
        return self.checkpoint.stage.base.fingerprint

    @cached_property
    def settings_fingerprint(self) -> str:
        return settings_fingerprint(self.folder(weights=False))

    @property
    def seen(self) -> np.ndarray:
        """The hashes of the rows that it was trained on here, if its run is at hand."""
        if self.checkpoint:
            return read_seen(self.checkpoint.folder)
        return read_seen(self.run or self.folder(weights=False))  # an export of an earlier release has them itself

    @property
    def whole_fingerprint(self) -> str:
        return f"{self.fingerprint}+{self.checkpoint.fingerprint}" if self.checkpoint else self.fingerprint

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
        config = self.config
        _ = self.fingerprint  # refuses a base model that has changed
        folder = self.folder(weights=True)
        model = self.family.load(folder, config, dtype or self.dtype)
        if has_adapter(folder):
            merge_adapter(model, folder, self.base)
        return model

    def keeps_stock_processor(self, resolution: Resolution) -> bool:
        """Whether transformers' own processor reads its pictures, once it is exported and served."""
        carries_ours = not self.checkpoint and any(self.folder(weights=False).glob("*processing.py"))
        return self.family.is_stock(self.config) and resolution.is_stock and not carries_ours


@torch.no_grad()
def apply_checkpoint(model: VLM, checkpoint: Checkpoint) -> set[str]:
    """Changes `model` in place, and returns the names of the parameters that it changed."""
    lora = checkpoint.stage.lora
    adapters = add_lora(model, lora.rank, lora.alpha) if lora else None
    parameters = dict(model.named_parameters())
    stored = set()
    unused = []
    ill_shaped = []
    for name, tensor in checkpoint.tensors("weights"):
        stored.add(name)
        if name not in parameters:
            unused.append(name)
        elif parameters[name].shape != tensor.shape:
            ill_shaped.append(name)
        else:
            parameters[name].copy_(tensor)
    require_exact_weights(checkpoint.folder, set(checkpoint.record.tensors) - stored, unused, ill_shaped)
    changed = adapted_weights(model) | {plain_name(name) for name in stored if ".lora_" not in name}
    if adapters:
        fold_in(model, adapters)
    return changed
