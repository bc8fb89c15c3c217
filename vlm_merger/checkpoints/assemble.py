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
from vlm_merger.checkpoints.export import save_model
from vlm_merger.checkpoints.hub import model_folder, stored_type
from vlm_merger.checkpoints.inheritance import CannotInherit, inheritance_of, inheriting_spec
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.lora import has_adapter
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.qwen.joint import QWEN_VL, SIGLIP, Joint, require_language, require_tower
from vlm_merger.model.compressors import build_compressor, require_valid_size
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import MergerSpec, ProjectorInit
from vlm_merger.model.plan import boldness_of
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
    skip_repeats: bool = False
    boldness: int | None = None  # of skipping repeats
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

    @property
    def level(self) -> int:
        """The boldness of its processor."""
        return boldness_of(0, self.skip_repeats, self.boldness)

    def check(self) -> None:
        """Refuses a bad merger before any download."""
        spec = self.spec()
        if self.boldness is not None and not self.skip_repeats:
            raise UserError("boldness says how boldly repeats are skipped, so it needs --skip-repeats.")
        if self.level:
            spec.require_plannable()
        if self.inherit and self.llm:
            raise CannotInherit("A merger can be inherited only with the LM that it was trained for. Drop llm.")
        if spec.sizes and self.size not in spec.sizes:
            raise UserError(f"size is the elastic model's default, so it must be among sizes. It is {self.size}.")
        if spec.selector:
            spec.selector.check_settings(spec.options, spec.projector_width, new_lm=bool(self.llm))
        for size in spec.sizes or [self.size]:
            require_valid_size(size)
            if spec.selector:
                continue
            with torch.device("meta"):
                compressor = build_compressor(spec.kind, ANY_WIDTH, size, **spec.options)
            if spec.sizes and not getattr(compressor, "elastic", False):
                raise UserError(f"The merger {self.merger} cannot take sizes: its weights serve one block size.")

    def joint(self, vision: Path, language: Path) -> Joint:
        """From the folders of `vision` and `llm`."""
        return Joint(vision, language, self.spec(), self.size, self.deepstack, self.llm_layers)


def assemble(assembly: Assembly, out: Path) -> None:
    require_empty(out)
    assembly.check()
    model, preprocessing = with_other_lm(assembly, assembly.llm) if assembly.llm else with_own_lm(assembly)
    caps = caps_of(assembly, preprocessing)
    inheritance = inheritance_of(model, source_of(assembly).config) if assembly.inherit else None
    save_model(model, preprocessing.at(**caps), out, history=None, inheritance=inheritance)


def caps_of(assembly: Assembly, preprocessing: Preprocessing) -> dict[str, Any]:
    always = {"max_frames": min(preprocessing.pixels.resolution.max_frames, 64), "boldness": assembly.level}
    return always | assembly.model_dump(include={"min_pixels", "max_pixels", "shrink"}, exclude_none=True)


def source_of(assembly: Assembly) -> ModelSource:
    source = ModelSource(assembly.vision, assembly.trust_remote_code)
    if not source.checkpoint and stored_type(assembly.vision) in SIGLIP:
        raise UserError(f"{assembly.vision} has no language model of its own. Name one with --llm.")
    return source


def own_merger(source: ModelSource) -> dict[str, Any]:
    """The settings of an assembly that keeps the source's mergers as they are."""
    config = source.config
    if not config.spec.concatenates:
        raise UserError(
            f"{source.name} has a {config.spec.kind} merger, which cannot be inherited. "
            "`vlm-merger export --boldness 2` makes a copy of it that skips repeats."
        )
    return {"merger": config.spec.kind, "size": config.block_size, "inherit": True}


def inheriting_if_possible(assembly: Assembly, source: ModelSource | None = None) -> Assembly:
    inheriting = assembly.model_copy(update={"inherit": True})
    try:
        inheriting.check()
        config_of(inheriting, source or source_of(inheriting))
    except CannotInherit as obstacle:
        log.print(f"The mergers start from noise. {obstacle}")
        return assembly
    return inheriting


def with_other_lm(assembly: Assembly, llm: str) -> tuple[VLM, Preprocessing]:
    # All this needs no weights, so it comes before they are fetched.
    for source, require in [(assembly.vision, require_tower), (llm, require_language)]:
        kind = stored_type(source)
        require(kind, source)
        if kind in QWEN_VL:
            _ = ModelSource(source, assembly.trust_remote_code).config  # refuses a compressor that nobody has trusted
        if has_adapter(model_folder(source, weights=False)):
            raise UserError(f"{source} holds a LoRA adapter. Merge it first, with `vlm-merger export` or with peft.")
    return assembly.joint(model_folder(assembly.vision), model_folder(llm)).build(assembly.seed)


def config_of(assembly: Assembly, source: ModelSource) -> MergerConfig:
    """Of the model that keeps the source's LM."""
    family = source.family
    spec = assembly.spec()
    config = deepcopy(source.config)
    config.merger = spec.stored()
    config.set_block_size(assembly.size)
    if spec.selector:
        size = min(spec.sizes or [assembly.size])
        spec.selector.check_source(
            family.title, family.needs_grid, bool(assembly.inherit), size, source.config.block_size
        )
    if assembly.inherit:
        config.merger = inheriting_spec(config, source.config).stored()
    if not assembly.deepstack and family.deepstack_layers(config):
        config.vision_config.deepstack_visual_indexes = []
    if assembly.llm_layers:
        family.keep_layers(config, assembly.llm_layers)
    return config


def with_own_lm(assembly: Assembly) -> tuple[VLM, Preprocessing]:
    source = source_of(assembly)
    family = source.family
    config = config_of(assembly, source)
    preprocessing = replace(source.preprocessing, size=assembly.size, elastic_sizes=config.spec.elastic_sizes)

    model = source.load()
    config.tie_word_embeddings = model.has_tied_head
    del model.lm.layers[config.text_config.num_hidden_layers :]
    weights = {name: tensor for name, tensor in model.state_dict().items() if family.part_of(name) != "mergers"}
    stock = model.mergers if assembly.inherit else ()
    return family.with_new_mergers(config, weights, assembly.seed, stock=stock), preprocessing
