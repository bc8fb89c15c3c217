"""YAML that means what was typed, and is refused quickly past its limits."""

import re
from typing import Any

import yaml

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


class Decimal(float):
    """As text it is what was typed: `out: 1.10` is not 1.1."""

    text: str

    def __str__(self) -> str:
        return self.text


class UniqueKeyLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: [(TAG + kind, re.compile(f"(?:{form})$")) for kind, form in PLAIN.items()]}

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self.depth = self.values = 0
        self.sizes: dict[int, int] = {}  # of the finished nodes

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, before, alias = self.peek_event().start_mark, self.values, self.check_event(yaml.AliasEvent)
        if self.depth == MAX_NESTING:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {MAX_NESTING} deep", problem_mark=mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.values += self.sizes.get(id(node), MAX_VALUES) if alias else 1  # an unfinished one holds itself
        self.sizes[id(node)] = self.values - before
        if self.values > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it stands for over {MAX_VALUES:,} values", problem_mark=mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets a repeated key win silently."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if isinstance(key, yaml.ScalarNode) and key.tag != TAG + "merge":
                key.tag = TAG + "str"
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> Decimal:
        number = Decimal(self.construct_yaml_float(node))
        number.text = node.value
        return number


UniqueKeyLoader.add_constructor(TAG + "float", UniqueKeyLoader.construct_decimal)


def load(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"it is over {MAX_BYTES:,} bytes")
    return yaml.load(text, UniqueKeyLoader)
