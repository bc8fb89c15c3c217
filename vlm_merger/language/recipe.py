"""A language model's training settings. docs/language.md describes every key."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, Tag, model_validator

from vlm_merger.engine.config import RunConfig, Schedule
from vlm_merger.model.errors import UserError
from vlm_merger.model.lm_modeling import SparseLMConfig
from vlm_merger.model.lm_summaries import AttentionSpec as Paper
from vlm_merger.model.ridge import initial_rho
from vlm_merger.support.settings import Settings, Words, find_config, override, read_yaml, validate

VOCABULARY_MULTIPLE = 64


class LMShape(Settings):
    layers: PositiveInt = 16
    width: PositiveInt = Paper.width
    mlp_width: PositiveInt = 4096
    heads: PositiveInt = Paper.heads
    kv_heads: PositiveInt = Paper.kv_heads
    head_width: PositiveInt = Paper.head_width
    tied: bool = True
    norm_eps: PositiveFloat = 1e-6
    init_std: PositiveFloat = 0.02


class AttentionSettings(Settings):
    kind: str = Paper.kind
    block: int = Paper.block
    window: int = Paper.window
    top_k: int = Paper.top_k
    sink: bool = Paper.sink
    calibration_rank: PositiveInt = Paper.calibration_rank
    rotate_summaries: bool = Paper.rotate_summaries
    ridge_floor: float = Paper.ridge_floor
    ridge_init: float = Paper.ridge_init
    rope_theta: PositiveFloat = Paper.rope_theta


class Mixing(Settings):
    share: Annotated[float, Field(ge=0, le=1)] = 0
    answers_only: bool = False


class Ramp(Settings):
    start: PositiveInt | None = None
    share: Annotated[float, Field(gt=0, le=1)] = 0.5


class LMRecipe(Schedule):
    """The settings that decide the result. A run resumes only under the same ones."""

    model: LMShape = LMShape()
    attention: AttentionSettings = AttentionSettings()
    length: PositiveInt = Paper.train_length
    held_out: NonNegativeInt = 0
    needles: Mixing = Mixing()
    ramp: Ramp = Ramp()

    @model_validator(mode="after")
    def buildable(self) -> Self:
        self.architecture(VOCABULARY_MULTIPLE).attention_spec()
        initial_rho(self.attention.ridge_floor, self.attention.ridge_init)
        if (self.ramp.start or 0) > self.length:
            raise UserError(f"ramp.start ({self.ramp.start}) is above length ({self.length})")
        return self

    def architecture(self, vocabulary: int, eos: int | None = None) -> SparseLMConfig:
        shape = self.model
        return SparseLMConfig(
            vocab_size=math.ceil(vocabulary / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE,
            num_hidden_layers=shape.layers,
            hidden_size=shape.width,
            intermediate_size=shape.mlp_width,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_width,
            tie_word_embeddings=shape.tied,
            rms_norm_eps=shape.norm_eps,
            initializer_range=shape.init_std,
            max_position_embeddings=4 * self.length,  # no limit of the model's, but harnesses cut prompts to it
            eos_token_id=eos,
            sparse_attention=self.attention.model_dump() | {"train_length": self.length},
        )

    def length_at(self, progress: float) -> int:
        """Of the sequences that a row is cut into, when this share of the steps is done."""
        shorter = (self.ramp.start or self.length) / self.length
        return round(self.length * shorter ** max(0, 1 - progress / self.ramp.share))


class LMConfig(LMRecipe, RunConfig):
    data: Annotated[list[str], Words, Field(min_length=1)]
    column: str = "text"
    tokenizer: str | None = None
    prepared: str | None = None
    checkpoint_layers: Annotated[Literal["all"], Tag("<word>")] | Annotated[NonNegativeInt, Tag("<number>")] = 0

    @model_validator(mode="after")
    def validatable(self) -> Self:
        if self.validate_every and not self.held_out:
            raise UserError("validate_every needs held_out rows")
        return self


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> LMConfig:
    path = find_config(name, "lm")
    return validate(LMConfig, override(read_yaml(path), overrides), path.name)
