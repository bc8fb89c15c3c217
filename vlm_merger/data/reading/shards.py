"""Rows of parquet, Arrow and WebDataset files. Pictures stay where they lie, and a row gets their places."""

import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlm_merger.data import limits
from vlm_merger.data.archives import row_groups
from vlm_merger.data.reading.keys import Located
from vlm_merger.data.reading.media_entries import PICTURE, VIDEO, natural_order
from vlm_merger.data.sample import BadRow
from vlm_merger.model.errors import UserError


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, tarfile.TarError, OSError) as error:
        raise UserError(f"{path} cannot be read: {error}. Was its download cut short?") from None


def column_names(path: Path) -> list[str]:
    """Of a parquet file, without reading a row."""
    with naming_damage(path):
        return pq.read_schema(path).names


def read_table_rows(path: Path) -> Iterator[Any]:
    """Each binary value becomes its place in the file; `data` carries the bytes until they are measured."""
    with naming_damage(path):
        for group, batches in enumerate(row_groups(path)):
            rows = (row for batch in batches for row in named_rows(batch))
            for offset, row in enumerate(rows):
                yield with_places(row, path.name, [group, offset])


def named_rows(batch: Any) -> list[dict[str, Any]]:
    """`datasets` stores a class as its number, and the names in the schema."""
    rows = batch.to_pylist()
    for column, names in class_names((batch.schema.metadata or {}).get(b"huggingface", b"{}")).items():
        for row in rows:
            number = row.get(column)
            if type(number) is int:
                row[column] = names[number] if 0 <= number < len(names) else None
    return rows


@lru_cache(maxsize=4)
def class_names(metadata: bytes) -> dict[str, list[str]]:
    features = json.loads(metadata).get("info", {}).get("features") or {}
    return {key: f["names"] for key, f in features.items() if isinstance(f, dict) and f.get("_type") == "ClassLabel"}


def with_places(value: Any, table: str, cell: list[Any]) -> Any:
    if isinstance(value, bytes) and value:
        return Located(table=table, cell=cell, data=value)
    if isinstance(value, dict):
        return {key: with_places(item, table, [*cell, key]) for key, item in value.items()}
    if isinstance(value, list):
        return [with_places(item, table, [*cell, position]) for position, item in enumerate(value)]
    return value


def read_webdataset_rows(path: Path) -> Iterator[Any]:
    """`<key>.json` lies beside `<key>.jpg`, or beside `<key>.img0.jpg`, `<key>.img1.jpg`, ..."""
    with naming_damage(path), tarfile.open(path, "r:") as shard:
        by_key = defaultdict(list)
        for member in shard:
            folder, _, name = member.name.rpartition("/")
            if member.isfile() and not name.startswith("."):
                by_key[folder, name.partition(".")[0]].append(member)
        for members in by_key.values():
            try:
                yield from rows_of(shard, path.name, sorted(members, key=lambda member: natural_order(member.name)))
            except BadRow as fault:
                yield fault


def rows_of(shard: tarfile.TarFile, name: str, members: list[tarfile.TarInfo]) -> list[Any]:
    def places(pattern: re.Pattern[str]) -> list[Located]:
        chosen = [member for member in members if pattern.search(member.name)]
        return [Located(shard=name, offset=member.offset_data, size=member.size) for member in chosen]

    def text_of(member: tarfile.TarInfo) -> str:
        if member.size > limits.MAX_ROW_CHARACTERS:
            raise BadRow("row too large", member.name)
        return shard.extractfile(member).read().decode("utf-8-sig", "surrogateescape")  # type: ignore[union-attr]

    annotation = next((member for member in members if member.name.endswith(".json")), None)
    try:
        content = json.loads(text_of(annotation)) if annotation else {}
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadRow("invalid JSON", f"{annotation and annotation.name}: {error}") from None
    if not isinstance(content, dict):
        content = {"conversations": content}
    for member in members:  # any other member is a key, named by its ending
        if member is not annotation and not (PICTURE.search(member.name) or VIDEO.search(member.name)):
            ending = member.name.rpartition("/")[2].partition(".")[2]
            value = text_of(member).strip() if ending in ("txt", "cls") else member.name
            content.setdefault("caption" if ending == "txt" else ending, value)

    images, videos = places(PICTURE), places(VIDEO)
    if "prompts" not in content:
        return [content | {key: found for key, found in [("images", images), ("videos", videos)] if found}]
    prompts, captions = content.pop("prompts"), content.pop("captions", None)
    if not (isinstance(prompts, list) and isinstance(captions, list) and len(prompts) == len(captions) == len(images)):
        lack = f"{members[0].name} needs a prompt and a caption for {len(images)} pictures"
        raise BadRow("tags and media differ", lack)
    rounds = zip(prompts, captions, images, strict=True)
    return [content | {"query": q, "response": a, "images": [image], "videos": videos} for q, a, image in rounds]
