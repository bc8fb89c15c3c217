"""YAML files with `key=value` overrides, checked against a schema. They mean what was typed."""

import os
import re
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

from vlm_merger.model.errors import UserError

PACKAGE = Path(__file__).parents[1]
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
FREE_TEXT = ("name", "baseline", "prompt")  # keys whose value may be the word none

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # with every alias written out
MAX_NESTING = 32
TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 0100 as 64, 1:30 as 90, no as false and 2026-01-01 as a date. Here they stay text, for the schema.
PLAIN = {
    "int": r"0|-?[1-9][0-9]{0,30}",
    "float": r"-?[0-9]+\.[0-9]*([eE][-+][0-9]+)?",
    "bool": r"true|false|True|False",
    "null": r"|~|null|Null|NULL",
    "merge": r"<<",
}


class TypedFloat(float):
    """As text it is what was typed: `out: 1.10` is not 1.1."""

    text: str

    def __str__(self) -> str:
        return self.text


class StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, and a file whose nesting or aliases are past the limits."""

    yaml_implicit_resolvers = {None: [(TAG + kind, re.compile(f"(?:{form})$")) for kind, form in PLAIN.items()]}

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self.depth = self.values = 0
        self.sizes: dict[int, int] = {}  # of the finished nodes

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        before = self.values
        if self.depth == MAX_NESTING:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {MAX_NESTING} deep", problem_mark=mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.values += self.sizes.get(id(node), MAX_VALUES) if is_alias else 1  # an unfinished one holds itself
        self.sizes[id(node)] = self.values - before
        if self.values > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it stands for over {MAX_VALUES:,} values", problem_mark=mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets a repeated key win silently."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if isinstance(key, yaml.ScalarNode) and key.tag != TAG + "merge":
                key.tag = TAG + "str"
        return node

    def construct_typed_float(self, node: yaml.ScalarNode) -> TypedFloat:
        number = TypedFloat(self.construct_yaml_float(node))
        number.text = node.value
        return number


StrictLoader.add_constructor(TAG + "float", StrictLoader.construct_typed_float)


def parse_yaml(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"it is over {MAX_BYTES:,} bytes")
    return yaml.load(text, StrictLoader)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def none_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """`none` turns off whatever can be off."""
        if not (isinstance(value, str) and value.lower() == "none") or info.field_name in FREE_TEXT:
            return value
        field = cls.model_fields[info.field_name or ""]
        if NoneType in get_args(field.annotation):
            return None
        return [] if field.default == [] else value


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
            content = parse_yaml(file.read(MAX_BYTES + 1))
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
            value = parse_yaml(text) if text.startswith(("[", "{")) or text == "null" else text
        except yaml.YAMLError as error:
            raise UserError(f"Cannot read the value of {key}: {error}") from None
        if key.count(".") >= MAX_NESTING:
            raise UserError(f"The key {key[:80]} is nested over {MAX_NESTING} deep.")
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
        typed = ".".join(part for part in parts if not part.isdigit())
        keys = all_keys(schema)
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
