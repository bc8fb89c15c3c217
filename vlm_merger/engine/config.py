"""The settings that every kind of training has. docs/training.md describes each key."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json
from vlm_merger.support.settings import CONFIGS, Location, Settings, Words, merge

CHECKPOINT_BYTES = 12  # a parameter in float32, with Adam's two moments

# These replace whatever a DeepSpeed config says.
FIXED_DEEPSPEED = {
    "train_batch_size": None,
    "train_micro_batch_size_per_gpu": 1,  # the loop says where a step ends
    "gradient_accumulation_steps": 1,
    "fp16": {"enabled": False},
    "zero_force_ds_cpu_optimizer": False,  # offload steps the recipe's own AdamW, which is fused on a CPU too
    # Or the weights after one of odd size would not start at 16 bytes: products are then slow, and grouped_mm raises.
    "zero_optimization": {"parameter_alignment": True},
}


class Schedule(Settings):
    """These decide the result. A run resumes only under the same ones."""

    epochs: PositiveFloat = 1
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 128
    lr: PositiveFloat = 1e-3
    min_lr: float = Field(0, ge=0)
    warmup: float = Field(0.03, ge=0, le=1)
    weight_decay: float = Field(0, ge=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.95)
    max_grad_norm: float = Field(1, ge=0)
    seed: int = Field(0, ge=0, lt=2**32)
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        BeforeValidator(lambda name: {"bf16": "bfloat16", "fp32": "float32"}.get(str(name), name)),
    ] = "auto"  # `run_folder.settled` replaces it before a run starts

    @model_validator(mode="after")
    def descending(self) -> Self:
        if self.min_lr > self.lr:
            raise UserError(f"min_lr ({self.min_lr:g}) is above lr ({self.lr:g})")
        return self

    def step_count(self, steps_per_epoch: int) -> int:
        return self.steps or math.ceil(round(self.epochs * steps_per_epoch, 6))

    def lr_factor(self, step: int, steps: int) -> float:
        """A linear warm-up, then a cosine from 1 towards min_lr / lr. Steps count from 0."""
        warmup = math.ceil(round(self.warmup * steps, 6))
        if step < warmup:
            return (step + 1) / warmup
        floor = self.min_lr / self.lr
        return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2


class RunConfig(Schedule):
    """The keys that this adds may change between starts."""

    out: Location
    zero: int = Field(1, ge=1, le=3)
    deepspeed: Location | None = None
    pack_tokens: PositiveInt = 16_384
    workers: NonNegativeInt | None = None
    save_every: PositiveInt = 1000
    keep: PositiveInt = 2
    validate_every: PositiveInt | None = None
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], Words] = []
    max_bad_steps: NonNegativeInt = 0

    def as_begun(self, began: dict[str, Any]) -> Self:
        """What is left to `auto` stays as in `began`, the settings that a run has stored."""
        return self.with_dtype(began["dtype"])

    def with_dtype(self, dtype: str) -> Self:
        """Unless it has one."""
        return self.model_copy(update={"dtype": dtype}) if self.dtype == "auto" else self

    def needs_deepspeed(self, ranks: int) -> bool:
        """Settings of the user's own may offload, which helps one rank too."""
        return ranks > 1 or self.zero > 1 or self.deepspeed is not None

    def deepspeed_settings(self) -> dict[str, Any]:
        path = Path(self.deepspeed or CONFIGS / "deepspeed" / f"zero{self.zero}.json")
        settings = read_json(path)
        stage = settings.get("zero_optimization", {}).get("stage")
        if stage != self.zero:
            raise UserError(f"{path} is for ZeRO stage {stage}, and zero is {self.zero}.")
        # The first two would replace the recipe's; the third picks an optimizer that applies non-finite gradients.
        for key in ("optimizer", "scheduler", "data_types"):
            if key in settings:
                raise UserError(f"{path} sets {key}, which the stage's config decides. Remove it.")
        bf16 = {"enabled": self.dtype == "bfloat16", "check_grad_overflow": True}
        return merge(settings, FIXED_DEEPSPEED | {"gradient_clipping": self.max_grad_norm, "bf16": bf16})

    def offloads(self, what: Literal["optimizer", "param"]) -> bool:
        """Whether the user's DeepSpeed settings keep that off the GPU."""
        if not self.deepspeed:
            return False
        offload = self.deepspeed_settings()["zero_optimization"].get(f"offload_{what}") or {}
        return offload.get("device", "none") != "none"

    def checkpoint_disk(self, steps: int, trained_parameters: int) -> float:
        """The most bytes at any time. A new checkpoint is whole before an old one goes; the last has no optimizer."""
        with_optimizer = (steps - 1) // self.save_every
        return CHECKPOINT_BYTES * trained_parameters * min(self.keep + 1, with_optimizer + 1 / 3)
