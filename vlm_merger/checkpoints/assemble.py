"""A vision tower, a language model and new mergers as one checkpoint."""

import json
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, field_validator
from torch import Tensor

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.hub import model_folder
from vlm_merger.checkpoints.loading import TOKEN_KEYS
from vlm_merger.checkpoints.preprocessing import Preprocessing, load_tokenizer, read_pixels
from vlm_merger.checkpoints.saving import save_model
from vlm_merger.checkpoints.towers import QWEN_VL, Language, Vision, model_type, read_language, read_vision
from vlm_merger.files import require_empty
from vlm_merger.model.compressors import build_compressor
from vlm_merger.model.configuration import MergerVLConfig
from vlm_merger.model.merger import MergerSpec, ProjectorInit, build_mergers
from vlm_merger.model.modeling import MergerVLForConditionalGeneration, require_exact_weights
from vlm_merger.settings import Settings, Words

ANY_WIDTH = 9216  # a multiple of the usual towers' widths


class Assembly(Settings):
    vision: str
    llm: str | None = None  # a Qwen3-VL keeps its own
    merger: str = "ttr_conv"
    size: int = 3
    sizes: Annotated[list[int], Words, Field(min_length=1)] | None = None  # several make it elastic
    projector_width: int | None = Field(None, gt=0)
    projector_init: ProjectorInit | None = None
    options: dict[str, Any] = {}  # for the compressor
    min_pixels: int | None = Field(None, gt=0)
    max_pixels: int | None = Field(None, gt=0)
    shrink: float | None = Field(None, ge=1, le=8)
    deepstack: bool = True  # False leaves only the main merger
    llm_layers: int | None = Field(None, gt=0)  # keeps the LM's first layers, for cheap trials
    seed: int = 0

    @field_validator("options")
    @classmethod
    def typed(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The command line gives text, and so does YAML for 1e-3."""
        for key, value in options.items():
            with suppress(ValueError, TypeError):
                options[key] = json.loads(value)
        return options

    def spec(self) -> MergerSpec:
        kind = custom.register(self.merger) if custom.is_custom(self.merger) else self.merger
        sizes = self.sizes and sorted(set(self.sizes))
        return MergerSpec(kind, self.projector_width, self.projector_init, self.options, sizes)

    def check(self) -> None:
        """Refuses a bad merger before any download."""
        spec = self.spec()
        if spec.sizes and self.size not in spec.sizes:
            raise ValueError(f"size is the elastic model's default, so it must be among sizes. It is {self.size}.")
        for size in spec.sizes or [self.size]:
            with torch.device("meta"):
                compressor = build_compressor(spec.kind, ANY_WIDTH, size, **spec.options)
            if spec.sizes and not getattr(compressor, "elastic", False):
                raise ValueError(f"The merger {self.merger} cannot take sizes: its weights serve one block size.")


def assemble(assembly: Assembly, out: Path) -> None:
    require_empty(out)
    spec = assembly.spec()
    assembly.check()
    vision_folder = model_folder(assembly.vision)
    if assembly.llm is None and model_type(vision_folder) not in QWEN_VL:
        raise ValueError(f"{assembly.vision} has no language model of its own. Name one with --llm.")
    language_folder = model_folder(assembly.llm or assembly.vision)
    vision, language = read_vision(vision_folder), read_language(language_folder)
    if not assembly.deepstack:
        vision.config["deepstack_visual_indexes"] = []
    if assembly.llm_layers:
        keep_layers(language, assembly.llm_layers, len(vision.config["deepstack_visual_indexes"]))
    tokenizer = load_tokenizer(language_folder)
    grow_vocabulary(language, max(tokenizer.get_vocab().values()) + 1)
    token_ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKEN_KEYS.items()}
    config = joint_config(vision, language, spec, assembly.size, **token_ids)
    model = pour(config, vision, language, assembly.seed)

    patch = config.vision_config.patch_size
    pixels = read_pixels(vision_folder, patch * vision.config.get("spatial_merge_size", 2))
    caps = {"max_frames": min(pixels.resolution.max_frames, 64)}
    caps |= assembly.model_dump(include={"min_pixels", "max_pixels", "shrink"}, exclude_none=True)
    preprocessing = Preprocessing(tokenizer, pixels, patch, assembly.size, spec.elastic_sizes)
    save_model(model, preprocessing.at(**caps), out, history=None)


def joint_config(vision: Vision, language: Language, spec: MergerSpec, size: int, **token_ids: int) -> MergerVLConfig:
    merged = {"spatial_merge_size": size, "out_hidden_size": language.config["hidden_size"]}
    return MergerVLConfig(
        vision_config=vision.config | merged,
        text_config=language.config | {"tie_word_embeddings": language.head is None},
        tie_word_embeddings=language.head is None,
        merger=asdict(spec),
        vision_rope=vision.rope,
        qk_norm=language.qk_norm,
        **token_ids,
    )


def keep_layers(language: Language, layers: int, deepstack: int) -> None:
    depth = language.config["num_hidden_layers"]
    if not deepstack <= layers <= depth:
        raise ValueError(f"llm_layers must be from {max(1, deepstack)}, one for each DeepStack merger, to {depth}.")
    dropped = tuple(f"layers.{layer}." for layer in range(layers, depth))
    language.config["num_hidden_layers"] = layers
    language.weights = {name: tensor for name, tensor in language.weights.items() if not name.startswith(dropped)}


def grow_vocabulary(language: Language, tokens: int) -> None:
    """New tokens start at the mean embedding, where they change no other logit and are never the likeliest."""

    def grown(table: Tensor) -> Tensor:
        return torch.cat([table, table.float().mean(0).to(table.dtype).expand(tokens - len(table), -1)])

    if tokens > language.config["vocab_size"]:
        language.config["vocab_size"] = tokens
        language.weights["embed_tokens.weight"] = grown(language.weights["embed_tokens.weight"])
        language.head = None if language.head is None else grown(language.head)


def pour(config: MergerVLConfig, vision: Vision, language: Language, seed: int) -> Any:
    """A model that is good for saving only: its rotary buffers stay on the meta device."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        main, *deepstack = build_mergers(MergerSpec(**config.merger or {}), config.vision_config)
    if vision.last_norm:
        main.first_norm.load_state_dict(vision.last_norm)
    head = language.weights["embed_tokens.weight"] if language.head is None else language.head
    parts = {
        "model.visual.": vision.weights,
        "model.visual.merger.": main.state_dict(),
        **{f"model.visual.deepstack_merger_list.{n}.": merger.state_dict() for n, merger in enumerate(deepstack)},
        "model.language_model.": language.weights,
        "lm_head.": {"weight": head},
    }
    dtype = reduce(torch.promote_types, (t.dtype for t in [*vision.weights.values(), *language.weights.values()]))
    weights = {
        prefix + name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for prefix, part in parts.items()
        for name, tensor in part.items()
    }
    with torch.device("meta"):
        model = MergerVLForConditionalGeneration(config)
    result = model.load_state_dict(weights, strict=False, assign=True)
    require_exact_weights("The pair of sources", {**result._asdict(), "mismatched_keys": []})
    if language.head is None:
        model.lm_head.weight = model.get_input_embeddings().weight
    return model
