"""A study's settings: a base, and each arm's difference from it. docs/comparing.md describes every key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.tiny import RANDOM_MODELS
from vlm_merger.data.synthetic.sets import KINDS
from vlm_merger.evaluation.metrics import Metric
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import Location, Settings, Words, find_config, merge, read_yaml, validate
from vlm_merger.support.terminal import log
from vlm_merger.training.config import StageConfig
from vlm_merger.workflows.arms import chosen, misnaming, overridden

NAME = r"[A-Za-z0-9][A-Za-z0-9._+×-]{0,63}"  # arms and stages become folders
OWN_KEYS = ("model", "out", "seed", "feature_cache")  # of a stage, which the study sets
StageChanges = Annotated[dict[str, Any], BeforeValidator(lambda changes: changes or {})]


class Search(Settings):
    lr: Annotated[list[PositiveFloat], Words, Field(min_length=2)]
    steps: PositiveInt | None = None


class EvalSettings(Settings):
    data: Location | None = None
    tasks: str | None = None
    include_path: Location | None = None
    media_root: Location | None = None
    limit: PositiveInt | None = None
    batch_size: PositiveInt = 16
    max_new_tokens: PositiveInt | None = None

    @model_validator(mode="after")
    def one_source(self) -> Self:
        if self.data and self.tasks:
            raise UserError("give data or tasks, not both")
        return self


class ArmSettings(Settings):
    model: Assembly
    stages: dict[str, StageChanges | None] = Field(min_length=1)
    eval: EvalSettings = EvalSettings()
    search: Search | None = None
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Words, Field(min_length=1)] = [0]


class Synthetic(Settings):
    rows: dict[str, PositiveInt]  # by kind
    held_out: PositiveInt = 100  # of each kind
    seed: int = 0

    @field_validator("rows")
    @classmethod
    def known(cls, rows: dict[str, int]) -> dict[str, int]:
        for kind in rows:
            if kind not in KINDS:
                raise UserError(f"unknown kind {kind!r}. Choose from {', '.join(KINDS)}")
        return rows


class Study(Settings):
    base: dict[str, Any]
    arms: dict[str, dict[str, Any] | None] = {}  # None drops one
    vary: dict[str, Any] = {}  # keys of an arm, each with a list of values: every arm runs at every combination
    only: Annotated[list[str], Words] = []  # the names of the arms to run; empty, all
    pictures: bool = True  # whether the report's examples show them
    synthetic: Synthetic | None = None
    cache_gb: float = Field(0, ge=0)
    keep: Literal["all", "exports"] = "all"
    baseline: str | None = None
    metric: Metric = "exact_match"
    paper: bool = False
    sweep: bool = True  # draws the baseline's score at smaller pictures, where it is scored on a prepared set

    @model_validator(mode="after")
    def baseline_is_an_arm(self) -> Self:
        self.arms = chosen(self.arms, self.vary, self.only)
        self.vary, self.only = {}, []  # both are applied
        if self.baseline and not {self.baseline, re.sub(r"-\dx\d$", "", self.baseline)} & self.arms.keys():
            raise UserError(
                f"the baseline {self.baseline!r} is not among the arms: {', '.join(self.arms)}. "
                "Keep it, or name another with baseline=NAME"
            )
        return self


@dataclass(frozen=True)
class StudyArm:
    """Whole: the stages lack only what differs between seeds."""

    name: str
    model: Assembly
    stages: dict[str, StageConfig]
    eval: EvalSettings
    search: Search | None
    seeds: list[int]


def load_study(name: str | Path, overrides: Sequence[str], out: Path) -> tuple[Study, list[StudyArm]]:
    """Every arm is checked here, so that a slip in the last does not wait for the others."""
    path = find_config(name, "study")
    study = validate(Study, overridden(read_yaml(path), overrides), path.name)
    arms = [resolve(study, arm, out, f"{path.name}, arm {arm}") for arm in study.arms]
    baseline_of(study, arms)
    kinds = {arm.model.merger for arm in arms if arm.name.startswith(arm.model.merger)}
    for arm in arms:
        fault = misnaming(arm.name, arm.model, kinds)
        if fault and has_trained(out / "arms" / arm.name):
            log.print(f"Warning: {fault}")  # another name would lose its work
        elif fault:
            raise UserError(f"{path.name}: {fault} Change its model, or its name.")
    return study, arms


def has_trained(home: Path) -> bool:
    """`home` is an arm's folder."""
    return any(home.glob("seed-*/*/checkpoint-*")) or any(home.glob("seed-*/export"))


def baseline_of(study: Study, arms: list[StudyArm]) -> str | None:
    """As the report names it. An elastic arm is reported at each size, and its own name stands for its default size."""
    names: dict[str | None, str | None] = {None: None}
    for arm in arms:
        sized = {size: f"{arm.name}-{size}x{size}" for size in arm.model.spec().elastic_sizes}
        names.update({name: name for name in sized.values()})
        names[arm.name] = sized.get(arm.model.size, arm.name)
    if study.baseline not in names:
        raise UserError(f"The baseline {study.baseline!r} is not among the arms: {', '.join(filter(None, names))}.")
    return names[study.baseline]


def resolve(study: Study, name: str, out: Path, where: str) -> StudyArm:
    arm = validate(ArmSettings, merge(study.base, study.arms[name] or {}), where)
    for folder in (name, *arm.stages):
        if not re.fullmatch(NAME, folder) or folder in ("model", "export"):
            raise UserError(f"{where}: {folder!r} cannot name a folder here. Use letters, digits and . _ + -")
    if "seed" in arm.model.model_fields_set:
        raise UserError(f"{where}: the study sets model.seed. Use seeds.")
    for tower in ("vision", "llm"):
        source = getattr(arm.model, tower)
        if source in RANDOM_MODELS:
            setattr(arm.model, tower, str(out / source))
    try:
        arm.model.check()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None

    defaults = {"data": str(out / "data" / "all")} if study.synthetic else {}
    cache = FeatureCache(folder=str(out / "features"), max_gb=study.cache_gb) if study.cache_gb else None
    stages = {}
    for stage, changes in arm.stages.items():
        if changes is not None:
            config = stage_config(stage, defaults | changes, f"{where}, {stage}")
            stages[stage] = config.model_copy(update={"feature_cache": cache if config.can_cache else None})
    if not stages:
        raise UserError(f"{where} has no stage.")
    if not arm.eval.tasks:
        arm.eval.data = arm.eval.data or list(stages.values())[-1].data
    return StudyArm(name, arm.model, stages, arm.eval, arm.search, list(dict.fromkeys(arm.seeds)))


def stage_config(stage: str, changes: dict[str, Any], where: str) -> StageConfig:
    """The changes are to the config that `config` names, or else to the one with the stage's name."""
    for key in OWN_KEYS:
        if key in changes:
            raise UserError(f"{where}: the study sets {key} itself.")
    start = read_yaml(find_config(changes.pop("config", stage)))
    return validate(StageConfig, merge(start, changes) | {"model": "", "out": ""}, where)
