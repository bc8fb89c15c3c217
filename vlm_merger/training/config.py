"""A training stage's settings. docs/training.md describes every key."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeInt, PositiveFloat, PositiveInt, Tag, model_validator

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.data import limits
from vlm_merger.data.media import Backend
from vlm_merger.engine.config import RunConfig, Schedule
from vlm_merger.families.family import Part
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.ttr import Kernel
from vlm_merger.support.settings import Location, Settings, Words, find_config, override, read_yaml, validate

Caps = Literal["auto", "authors", "model"]
Attention = Literal["auto", "sdpa", "eager", "varlen", "flash"]
PathOrAssembly = Annotated[
    Annotated[str, Tag("<path>")] | Annotated[Assembly, Tag("<assembly>")],
    Discriminator(lambda value: "<assembly>" if isinstance(value, dict | Assembly) else "<path>"),
]
AutoAllOrNumber = Annotated[Literal["auto", "all"], Tag("<word>")] | Annotated[NonNegativeInt, Tag("<number>")]

# qwen-vl-utils' defaults, in tokens. The caps of one kind of media apply together or not at all.
AUTHORS_TOKENS = {
    "pictures": {"min_pixels": 4, "max_pixels": 16_384},
    "videos": {"min_frame_pixels": 128, "max_frame_pixels": 768, "max_video_pixels": 230_400},
}


def preset(caps: Caps, block: int, own: Resolution, stated: dict[str, Any]) -> dict[str, int]:
    """The fields of `own` that `caps` changes. `block` is a token's side in pixels, and `stated` the stage's own caps.

    Only `authors` replaces caps that someone chose, which are those that are neither Qwen3-VL's nor the authors'.
    """
    found: dict[str, int] = {}
    for tokens in AUTHORS_TOKENS.values():
        authors = {key: count * own.coarse(block) ** 2 for key, count in tokens.items()}
        stock = {key: value for key, value in asdict(Resolution()).items() if key in tokens}
        is_authors = replace(own, **authors) == own
        is_stock = replace(own, **stock) == own
        if caps == "authors" or (caps == "auto" and is_stock and not stated.keys() & tokens.keys()):
            found |= authors
        elif caps == "model" and is_authors:  # an earlier stage set them
            found |= stock
    return found


def unlike_the_authors(resolution: Resolution, block: int) -> list[str]:
    """The kinds of media that have other caps."""
    area = resolution.coarse(block) ** 2
    caps = asdict(resolution)
    return [kind for kind, tokens in AUTHORS_TOKENS.items() if any(caps[key] != n * area for key, n in tokens.items())]


class ImageSettings(Settings):
    """What is left unset stays as the model has it."""

    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class VideoSettings(Settings):
    max_frames: PositiveInt | None = None
    min_frames: PositiveInt | None = None
    fps: PositiveFloat | None = None
    min_frame_pixels: NonNegativeInt | None = None
    max_frame_pixels: PositiveInt | None = None
    max_video_pixels: PositiveInt | None = None
    backend: Backend = "pyav"
    timeout: PositiveFloat = limits.DECODE_SECONDS


class Lora(Settings):
    rank: PositiveInt = 64
    alpha: PositiveFloat = 128


class PartRates(Settings):
    mergers: PositiveFloat | None = None
    llm: PositiveFloat | None = None
    vision: PositiveFloat | None = None


class Balance(Settings):
    window: NonNegativeInt = 0
    group: PositiveInt = 16


class Recipe(Schedule):
    """The settings that decide the result. A run resumes only under the same ones."""

    train: Annotated[list[Part], Words, Field(min_length=1)] = ["mergers"]
    lora: Lora | None = None
    part_lr: PartRates = PartRates()
    max_length: PositiveInt = 16_384
    balance: Balance = Balance()
    router_loss: float | None = Field(None, ge=0)  # its weight, for a mixture of experts; unset, the model's own

    @model_validator(mode="after")
    def consistent(self) -> Self:
        if self.lora and "llm" not in self.train:
            raise UserError("lora adapts the LM, so train must include llm")
        for part in self.part_lr.model_dump(exclude_none=True):
            if part not in self.train:
                raise UserError(f"part_lr sets a rate for {part}, which is not in train")
        return self

    @property
    def llm_trains(self) -> bool:
        """Its own weights, not adapters."""
        return "llm" in self.train and not self.lora

    @property
    def vision_trains(self) -> bool:
        return "vision" in self.train


class StageConfig(Recipe, RunConfig):
    model: PathOrAssembly
    data: Location
    teacher: str | None = None
    media_root: Location | None = None
    base: Location | None = None  # where the model that an earlier stage began from is now
    trust_remote_code: bool = False
    caps: Caps | None = None  # a preset for the resolution, which `image` and `video` override
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()

    checkpoint_layers: AutoAllOrNumber = "auto"
    attention: Attention = "auto"
    ttr_kernel: Kernel = "fused"
    check_memory: bool = True
    feature_cache: FeatureCache | None = None
    max_skipped: NonNegativeInt = 100

    @property
    def assembly(self) -> Assembly | None:
        """The model, if the run assembles it."""
        if isinstance(self.model, str):
            return None
        trusted = self.trust_remote_code or self.model.trust_remote_code
        return self.model.model_copy(update={"trust_remote_code": trusted})

    @property
    def can_cache(self) -> bool:
        """Under ZeRO-3 a rank that passed over the ViT would leave the others waiting for its share of the weights."""
        return not self.vision_trains and self.zero < 3

    @model_validator(mode="after")
    def cacheable(self) -> Self:
        if self.feature_cache and not self.can_cache:
            raise UserError("feature_cache needs a frozen ViT, and zero=1 or 2")
        return self

    @model_validator(mode="after")
    def teachable(self) -> Self:
        if self.teacher and (self.vision_trains or self.llm_trains):
            raise UserError("a teacher shares the ViT and the LM, so only the mergers and lora may train")
        if self.teacher and self.caps == "authors":
            raise UserError("the authors' caps follow the block size, and a teacher must see the student's pixels")
        return self

    @property
    def resolution(self) -> dict[str, Any]:
        """The fields of `Resolution` that this stage sets."""
        video = self.video.model_dump(exclude_none=True, exclude={"backend", "timeout"})
        return self.image.model_dump(exclude_none=True) | video

    def resolution_for(self, shapes: Shapes, own: Resolution) -> dict[str, Any]:
        """With the preset, for a model whose resolution is `own`."""
        if self.caps == "authors" and shapes.tiled:
            raise UserError("caps=authors is for models that see a picture at its own shape, and this one takes tiles.")
        has_one_block_size = not (self.teacher or shapes.merger.elastic_sizes)
        if not self.caps or shapes.tiled or (self.caps == "auto" and not has_one_block_size):
            return self.resolution
        block = shapes.vision.patch_size * shapes.vision.spatial_merge_size
        return preset(self.caps, block, own, self.resolution) | self.resolution

    def as_begun(self, began: dict[str, Any]) -> Self:
        config = super().as_begun(began)
        # Where a run had no preset, it had the model's caps.
        if config.caps == "auto" or (config.caps == "model" and not began.get("caps")):
            config = config.model_copy(update={"caps": began.get("caps")})
        had_no_floor = began.get("video", {}).get("min_frame_pixels", 0) == 0  # as in all runs of the first releases
        if config.caps == "authors" and had_no_floor and config.video.min_frame_pixels is None:
            config = config.model_copy(update={"video": config.video.model_copy(update={"min_frame_pixels": 0})})
        return config


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> StageConfig:
    path = find_config(name)
    return validate(StageConfig, override(read_yaml(path), overrides), path.name)
