"""A vision tower, a language model and new mergers as one checkpoint."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, field_validator

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.adapters import has_adapter
from vlm_merger.checkpoints.export import save_model
from vlm_merger.checkpoints.hub import model_folder, stored_type
from vlm_merger.checkpoints.inheritance import CannotInherit, inheritance_of, inheriting_spec
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.families.family import require_layers
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.qwen import towers
from vlm_merger.families.qwen.joining import join
from vlm_merger.model.compressors import build_compressor
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import DROP, MergerSpec, ProjectorInit
from vlm_merger.model.vlm import VLM, MergerConfig
from vlm_merger.support.files import require_empty
from vlm_merger.support.settings import Settings, Words
from vlm_merger.support.terminal import log

ANY_WIDTH = 9216  # a multiple of the usual towers' widths
SWITCHES = dict.fromkeys(("true", "yes", "on"), "true") | dict.fromkeys(("false", "no", "off"), "false")


class Assembly(Settings):
    vision: str
    llm: str | None = None  # a vision-language model keeps its own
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
    inherit: bool | None = None  # starts the mergers as the source's own; unset, only a stage with a teacher does
    trust_remote_code: bool = Field(False, exclude=True)  # runs a source's own compressor; no part of the result

    @field_validator("options")
    @classmethod
    def typed(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The command line gives text, and so does YAML for 1e-3."""
        for key, value in options.items():
            with suppress(ValueError, TypeError, RecursionError):
                options[key] = json.loads(SWITCHES.get(str(value).lower(), value))
        return options

    def spec(self) -> MergerSpec:
        kind = custom.register(self.merger) if custom.is_custom(self.merger) else self.merger
        sizes = self.sizes and sorted(set(self.sizes))
        return MergerSpec(kind, self.projector_width, self.projector_init, self.options, sizes)

    def check(self) -> None:
        """Refuses a bad merger before any download."""
        spec = self.spec()
        if self.inherit and self.llm:
            raise CannotInherit("A merger can be inherited only with the LM that it was trained for. Drop llm.")
        if spec.sizes and self.size not in spec.sizes:
            raise UserError(f"size is the elastic model's default, so it must be among sizes. It is {self.size}.")
        if spec.kind == DROP and (self.llm or self.options or self.projector_width):
            raise UserError("The merger drop keeps the source's own, so it takes no llm, option or projector_width.")
        for size in spec.sizes or [self.size]:
            with torch.device("meta"):
                compressor = build_compressor(
                    "mean" if spec.kind == DROP else spec.kind, ANY_WIDTH, size, **spec.options
                )
            if spec.sizes and not getattr(compressor, "elastic", False):
                raise UserError(f"The merger {self.merger} cannot take sizes: its weights serve one block size.")


def assemble(assembly: Assembly, out: Path) -> None:
    require_empty(out)
    assembly.check()
    model, preprocessing = joined(assembly) if assembly.llm else with_own_lm(assembly)
    caps = caps_of(assembly, preprocessing)
    inheritance = inheritance_of(model, source_of(assembly).config) if assembly.inherit else None
    save_model(model, preprocessing.at(**caps), out, history=None, inheritance=inheritance)


def caps_of(assembly: Assembly, preprocessing: Preprocessing) -> dict[str, Any]:
    frames = {"max_frames": min(preprocessing.pixels.resolution.max_frames, 64)}
    return frames | assembly.model_dump(include={"min_pixels", "max_pixels", "shrink"}, exclude_none=True)


def source_of(assembly: Assembly) -> ModelSource:
    source = ModelSource(assembly.vision, assembly.trust_remote_code)
    if not source.checkpoint and stored_type(assembly.vision) in towers.SIGLIP:
        raise UserError(f"{assembly.vision} has no language model of its own. Name one with --llm.")
    return source


def inheriting_if_possible(assembly: Assembly, source: ModelSource | None = None) -> Assembly:
    inheriting = assembly.model_copy(update={"inherit": True})
    try:
        inheriting.check()
        config_of(inheriting, source or source_of(inheriting))
    except CannotInherit as obstacle:
        log.print(f"The mergers start from noise. {obstacle}")
        return assembly
    return inheriting


def joined(assembly: Assembly) -> tuple[VLM, Preprocessing]:
    sources = assembly.vision, assembly.llm or assembly.vision
    for require, source in zip((towers.require_tower, towers.require_language), sources, strict=True):
        require(kind := stored_type(source), source)
        if kind in towers.QWEN_VL:
            _ = ModelSource(source, assembly.trust_remote_code).config  # refuses a compressor that nobody has trusted
    vision, language = map(model_folder, sources)
    for source, folder in zip(sources, (vision, language), strict=True):
        if has_adapter(folder):
            raise UserError(f"{source} holds a LoRA adapter. Merge it first, with `vlm-merger export` or with peft.")
    return join(
        vision, language, assembly.spec(), assembly.size, assembly.deepstack, assembly.llm_layers, assembly.seed
    )


def require_droppable(assembly: Assembly, source: ModelSource) -> None:
    if not source.family.drops_tokens:
        raise UserError(f"The merger drop is for SmolVLM. {source.family.title} places its tokens on a full grid.")
    if not assembly.inherit:
        raise UserError("The merger drop keeps some of the source's own tokens, so it needs --inherit.")
    if min(assembly.sizes or [assembly.size]) < (own := source.config.block_size):
        raise UserError(f"The merger drop cannot add tokens, so its size must be at least the source's {own}.")


def config_of(assembly: Assembly, source: ModelSource) -> MergerConfig:
    family, config = source.family, deepcopy(source.config)
    config.merger = assembly.spec().stored()
    config.set_block_size(assembly.size)
    if config.spec.kind == DROP:
        require_droppable(assembly, source)
    if assembly.inherit:
        config.merger = inheriting_spec(config, source.config).stored()
    if not assembly.deepstack and family.deepstack_layers(config):
        config.vision_config.deepstack_visual_indexes = []
    if assembly.llm_layers:
        require_layers(assembly.llm_layers, len(family.deepstack_layers(config)), config.text_config.num_hidden_layers)
        family.keep_layers(config, assembly.llm_layers)
    return config


def with_own_lm(assembly: Assembly) -> tuple[VLM, Preprocessing]:
    source = source_of(assembly)
    family, config = source.family, config_of(assembly, source)
    preprocessing = replace(source.preprocessing, size=assembly.size, elastic_sizes=config.spec.elastic_sizes)

    model = source.load()
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    del model.lm.layers[config.text_config.num_hidden_layers :]
    weights = {name: tensor for name, tensor in model.state_dict().items() if family.part_of(name) != "mergers"}
    stock = model.mergers if assembly.inherit else ()
    return family.with_new_mergers(config, weights, assembly.seed, stock=stock), preprocessing
