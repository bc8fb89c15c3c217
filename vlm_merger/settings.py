"""YAML files with `key=value` overrides, checked against a schema."""

import os
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from vlm_merger import yaml_reading
from vlm_merger.errors import UserError

PACKAGE = Path(__file__).parent
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"  # wheel or checkout
# What other trainers call our keys.
SYNONYMS = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "dataset": "data",
    "save_steps": "save_every",
    "save_total_limit": "keep",
    "gradient_accumulation_steps": "pack_tokens",
    "gradient_checkpointing": "checkpoint_layers",
}
FREE_TEXT = ("name", "baseline", "prompt")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def none_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """`none` turns off whatever can be off."""
        if not (isinstance(value, str) and value.lower() == "none") or info.field_name in FREE_TEXT:
            return value
        field = cls.model_fields[info.field_name or ""]
        return None if NoneType in get_args(field.annotation) else [] if field.default == [] else value


def in_home(path: str) -> str:
    if path.startswith("~/") and os.path.exists(path):  # as the first release made them
        raise UserError(f"there is a folder named ~ here. Write ./{path} for it, or move it away")
    return os.path.expanduser(path)


Location = Annotated[str, AfterValidator(in_home)]

Words = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)  # a list, as a,b,c
Schema = TypeVar("Schema", bound=Settings)


def find_config(name: str | Path, folder: str = "") -> Path:
    """A path, or the name of a shipped config."""
    shipped = CONFIGS / folder
    for path in (Path(name).expanduser(), shipped / f"{name}.yaml", CONFIGS / f"{name}.yaml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob("*.yaml")))
    raise UserError(f"{name} is neither a file nor a shipped config ({names}).")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = yaml_reading.load(file.read(yaml_reading.MAX_BYTES + 1))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return content


def override(content: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Applies `a.b=value`. Values stay text for the schema to read, except lists, mappings and `null`."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"Expected key=value, got {assignment!r}.")
        try:
            value = yaml_reading.load(text) if text.startswith(("[", "{")) or text == "null" else text
        except yaml.YAMLError as error:
            raise UserError(f"Cannot read the value of {key}: {error}") from None
        if key.count(".") >= yaml_reading.MAX_NESTING:
            raise UserError(f"The key {key[:80]} is nested over {yaml_reading.MAX_NESTING} deep.")
        for part in reversed(key.split(".")):
            value = {part: value}
        content = merge(content, value)
    return content


def merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merge(base.get(key), value) for key, value in changes.items()}


def validate(schema: type[Schema], content: dict[str, Any], source: object) -> Schema:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{source}: " + "; ".join(explain(schema, fault) for fault in error.errors())) from None


def nearest(word: str, choices: Sequence[str]) -> str:
    return get_close_matches(word, choices, n=1, cutoff=0)[0]


def explain(schema: type[Settings], fault: Any) -> str:
    parts = [str(part) for part in fault["loc"] if not str(part).startswith("<")]  # "<...>" tags a union's branch
    key = ".".join(parts)
    if fault["type"] == "extra_forbidden":
        typed, keys = ".".join(part for part in parts if not part.isdigit()), all_keys(schema)
        if typed in keys and "." in parts[-1]:
            outer, inner = parts[-1].split(".", 1)
            return f"{key} has a dot only on the command line. In a file, write `{outer}: {{{inner}: ...}}`"
        same_leaf = [known for known in keys if known.rpartition(".")[2] == parts[-1]]
        return f"unknown key {key!r}. Did you mean {SYNONYMS.get(typed) or nearest(typed, same_leaf or keys)!r}?"
    if fault["type"] == "missing":
        return f"{key} is not set"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
    return f"{key}: {fault['msg']}, got {fault['input']!r:.80}"


def all_keys(annotation: Any) -> list[str]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        fields = annotation.model_fields.items()
        return [key for name, info in fields for key in (name, *(f"{name}.{k}" for k in all_keys(info.annotation)))]
    return [key for inner in get_args(annotation) for key in all_keys(inner)]
