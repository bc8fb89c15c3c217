"""A training stage's settings. docs/training.md describes every key."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.data import limits
from vlm_merger.data.media import Backend
from vlm_merger.model.ttr import Kernel
from vlm_merger.settings import Settings, Words, find_config, override, read_yaml, validate

Part = Literal["mergers", "llm", "vision"]
Attention = Literal["auto", "sdpa", "eager", "varlen", "flash"]
PathOrAssembly = Annotated[
    Annotated[str, Tag("<path>")] | Annotated[Assembly, Tag("<assembly>")],
    Discriminator(lambda value: "<assembly>" if isinstance(value, dict | Assembly) else "<path>"),
]


class ImageSettings(Settings):
    """What is left unset stays as the model has it."""

    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class VideoSettings(Settings):
    max_frames: PositiveInt | None = None
    min_frames: PositiveInt | None = None
    fps: PositiveFloat | None = None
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


class Recipe(Settings):
    """The settings that decide the result. A run resumes only under the same ones."""

    train: Annotated[list[Part], Words, Field(min_length=1)] = ["mergers"]
    lora: Lora | None = None
    epochs: PositiveFloat = 1
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 128
    lr: PositiveFloat = 1e-3
    min_lr: float = Field(0, ge=0)
    part_lr: PartRates = PartRates()
    warmup: float = Field(0.03, ge=0, le=1)
    weight_decay: float = Field(0, ge=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.95)
    max_grad_norm: float = Field(1, ge=0)
    max_length: PositiveInt = 16_384
    balance: Balance = Balance()
    seed: int = Field(0, ge=0, lt=2**32)
    dtype: Annotated[
        Literal["bfloat16", "float32"],
        BeforeValidator(lambda name: {"bf16": "bfloat16", "fp32": "float32"}.get(str(name), name)),
    ] = "bfloat16"

    @model_validator(mode="after")
    def consistent(self) -> Self:
        if self.lora and "llm" not in self.train:
            raise ValueError("lora adapts the LM, so train must include llm")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr:g}) is above lr ({self.lr:g})")
        if frozen := self.part_lr.model_dump(exclude_none=True).keys() - set(self.train):
            raise ValueError(f"part_lr sets a rate for {frozen.pop()}, which is not in train")
        return self


class StageConfig(Recipe):
    model: PathOrAssembly
    data: str
    out: str
    teacher: str | None = None
    media_root: str | None = None
    trust_remote_code: bool = False
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()

    zero: int = Field(1, ge=1, le=3)
    deepspeed: str | None = None
    pack_tokens: PositiveInt = 16_384
    checkpoint_layers: Annotated[Literal["auto", "all"], Tag("<word>")] | Annotated[NonNegativeInt, Tag("<number>")] = (
        "auto"
    )
    attention: Attention = "auto"
    ttr_kernel: Kernel = "fused"
    workers: NonNegativeInt | None = None
    check_memory: bool = True
    feature_cache: FeatureCache | None = None

    save_every: PositiveInt = 1000
    keep: PositiveInt = 2
    validate_every: PositiveInt | None = None
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], Words] = []
    max_skipped: NonNegativeInt = 100
    max_bad_steps: NonNegativeInt = 0

    @property
    def can_cache(self) -> bool:
        """Under ZeRO-3 a rank that passed over the ViT would leave the others waiting for its share of the weights."""
        return "vision" not in self.train and self.zero < 3

    @model_validator(mode="after")
    def cacheable(self) -> Self:
        if self.feature_cache and not self.can_cache:
            raise ValueError("feature_cache needs a frozen ViT, and zero=1 or 2")
        return self

    @model_validator(mode="after")
    def teachable(self) -> Self:
        if self.teacher and ("vision" in self.train or ("llm" in self.train and not self.lora)):
            raise ValueError("a teacher shares the ViT and the LM, so only the mergers and lora may train")
        return self

    @property
    def resolution(self) -> dict[str, Any]:
        """The fields of `Resolution` that this stage sets."""
        video = self.video.model_dump(exclude_none=True, exclude={"backend", "timeout"})
        return self.image.model_dump(exclude_none=True) | video


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> StageConfig:
    path = find_config(name)
    return validate(StageConfig, override(read_yaml(path), overrides), path.name)
