"""Opens any model: ours, stock Qwen3-VL, the authors' layout, a run or a checkpoint. No remote code is needed."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from vlm_merger.checkpoints import authors, custom
from vlm_merger.checkpoints.hub import UNSAFE_KEYS, model_folder, weights_fingerprint
from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.checkpoints.preprocessing import Pixels, Preprocessing, load_tokenizer, read_pixels
from vlm_merger.checkpoints.runs import Checkpoint, find_checkpoint, holds_language_model, read_history
from vlm_merger.data import chat
from vlm_merger.files import read_json
from vlm_merger.model.configuration import MergerVLConfig
from vlm_merger.model.elastic import require_size
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.modeling import MergerVLForConditionalGeneration, require_exact_weights
from vlm_merger.model.sizing import Resolution

TOKEN_KEYS = {
    "image_token_id": chat.IMAGE,
    "video_token_id": chat.VIDEO,
    "vision_start_token_id": chat.VISION_START,
    "vision_end_token_id": chat.VISION_END,
}


def block_sizes(config: Any) -> list[int]:
    return list(config.merger.get("sizes") or [config.vision_config.spatial_merge_size])


def merger_name(config: Any) -> str:
    return config.merger["kind"].rpartition(":")[2] + " " + "/".join(f"{size}×{size}" for size in block_sizes(config))


def read_config(folder: Path) -> MergerVLConfig:
    content = read_json(folder / "config.json")
    kind = content.pop("model_type", None)
    if kind not in ("qwen3_vl", MergerVLConfig.model_type):
        raise ValueError(f"{folder} holds a {kind} model. Make a vision-language one of it with `vlm-merger assemble`.")
    if kind == "qwen3_vl":
        content["merger"] = authors.merger_of(content["vision_config"])
    for part in (content, content["vision_config"], content["text_config"]):
        for key in UNSAFE_KEYS:
            part.pop(key, None)
    content["vision_config"].pop("model_type", None)
    content.setdefault("tie_word_embeddings", content["text_config"].get("tie_word_embeddings", False))
    return MergerVLConfig(**content)


@dataclass
class ModelSource:
    """Nothing large is read until `load`."""

    name: str
    trust_remote_code: bool = False
    size: int | None = None  # makes an elastic model a fixed one of this block size

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        if holds_language_model(self.name):
            raise ValueError(f"{self.name} is a language model, which sees no pictures. See `vlm-merger lm --help`.")
        return find_checkpoint(self.name)

    @property
    def base(self) -> str:
        return self.checkpoint.base if self.checkpoint else self.name

    def folder(self, weights: bool) -> Path:
        try:
            return model_folder(self.base, weights)
        except ValueError as error:
            if self.checkpoint is None:
                raise
            raise ValueError(
                f"{self.name} holds only what trained, and needs the model it began from. {error}"
            ) from None

    @cached_property
    def config(self) -> MergerVLConfig:
        folder = self.folder(weights=False)
        config = read_config(folder)
        if self.checkpoint and (trained := self.checkpoint.info["merger"]) != merger_name(config):
            raise ValueError(f"{self.name} was trained with {trained}, but {self.base} now has {merger_name(config)}.")
        if custom.is_custom(kind := (config.merger or {})["kind"]):
            custom.register_carried(kind, folder, self.trust_remote_code)
        if self.size is not None:
            require_size(self.size, block_sizes(config))
            config.vision_config.spatial_merge_size = self.size
            if (merger := config.merger or {}).get("sizes"):
                merger["sizes"] = [self.size]
        return config

    @cached_property
    def pixels(self) -> Pixels:
        vision = self.config.vision_config
        pixels = read_pixels(self.folder(weights=False), vision.patch_size * vision.spatial_merge_size)
        return (
            replace(pixels, resolution=Resolution(**self.checkpoint.info["resolution"])) if self.checkpoint else pixels
        )

    @cached_property
    def preprocessing(self) -> Preprocessing:
        folder, vision = self.folder(weights=False), self.config.vision_config
        patch, size = vision.patch_size, vision.spatial_merge_size
        tokenizer = load_tokenizer(folder)
        for key, token in TOKEN_KEYS.items():
            if (found := tokenizer.convert_tokens_to_ids(token)) != getattr(self.config, key):
                raise ValueError(f"{folder}: the tokenizer's {token} is {found}, which is not the config's {key}.")
        return Preprocessing(tokenizer, self.pixels, patch, size, MergerSpec(**self.config.merger or {}).elastic_sizes)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The stages that trained it here: their settings, data and losses."""
        return self.checkpoint.info["history"] if self.checkpoint else read_history(self.folder(weights=False))

    @cached_property
    def fingerprint(self) -> str:
        """Of the base model."""
        found = weights_fingerprint(self.folder(weights=True))
        if self.checkpoint and found != self.checkpoint.info["base"]["fingerprint"]:
            raise ValueError(f"{self.base} is no longer the model that {self.name} began from: its weights differ.")
        return found

    @property
    def whole_fingerprint(self) -> str:
        return self.fingerprint + (f"+{self.checkpoint.fingerprint}" if self.checkpoint else "")

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that loses nothing of the base model or of what it computed with in training."""
        stored = self.config.dtype or self.config.text_config.dtype or torch.float32
        return torch.promote_types(stored, getattr(torch, self.checkpoint.info["dtype"])) if self.checkpoint else stored

    def load(self, dtype: torch.dtype | None = None) -> Any:
        return self.load_with_changes(dtype)[0]

    def load_with_changes(self, dtype: torch.dtype | None = None) -> tuple[Any, set[str]]:
        """The model on the CPU, and the names of the parameters that differ from the base model's."""
        config, folder, _ = self.config, self.folder(weights=True), self.fingerprint  # each checks the base model
        theirs = "vision_merger_variant" in read_json(folder / "config.json")["vision_config"]
        try:
            model = MergerVLForConditionalGeneration.from_pretrained(
                folder,
                config=config,
                dtype=dtype or self.dtype,
                use_safetensors=True,
                key_mapping=authors.TO_OUR_NAMES if theirs else None,
            )
        except SafetensorError as error:
            raise ValueError(f"The weights in {folder} are damaged: {error}") from None
        return model, apply_checkpoint(model, self.checkpoint) if self.checkpoint else set()


@torch.no_grad()
def apply_checkpoint(model: Any, checkpoint: Checkpoint) -> set[str]:
    lora = checkpoint.info["lora"]
    adapters = add_lora(model, **lora) if lora else None
    parameters, seen = dict(model.named_parameters()), set()
    faults: dict[str, Any] = {"unexpected_keys": [], "mismatched_keys": []}
    for name, tensor in checkpoint.tensors("weights"):
        seen.add(name)
        if name not in parameters:
            faults["unexpected_keys"].append(name)
        elif parameters[name].shape != tensor.shape:
            faults["mismatched_keys"].append(name)
        else:
            parameters[name].copy_(tensor)
    require_exact_weights(checkpoint.folder, faults | {"missing_keys": set(checkpoint.info["tensors"]) - seen})
    if adapters:
        adapters.merge_and_unload(safe_merge=True)
        vars(model).pop("peft_config", None)
    return {plain_name(name) for name in seen}


def plain_name(name: str) -> str:
    """The weight that a LoRA tensor changes, or that peft has wrapped."""
    for wrapped in (".lora_A.default", ".lora_B.default", ".base_layer"):
        name = name.replace(wrapped, "")
    return name
