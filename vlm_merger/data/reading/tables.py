"""Rows of parquet and Arrow files. Pictures stay in their cells, and are read from there."""

import json
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlm_merger.data.reading.keys import Located
from vlm_merger.model.errors import UserError

BATCH = 32  # rows held at a time


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def is_table(head: bytes) -> bool:
    return is_parquet(head) or head.startswith((b"ARROW1", b"\xff\xff\xff\xff"))


@lru_cache(maxsize=4)
def arrow_batches(path: Path, modified: int) -> list[Any]:
    """Memory-mapped, so this reads no pictures."""
    source = pa.memory_map(str(path))
    opener = pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    return opener(source).read_all().to_batches()


def groups(path: Path, columns: list[str] | None = None, only: int | None = None) -> Iterator[Iterator[Any]]:
    """The file's row groups, or only one, each as small record batches."""
    with path.open("rb") as file:
        head = file.read(4)
    if is_parquet(head):
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet:
            for group in range(parquet.num_row_groups) if only is None else [only]:
                yield parquet.iter_batches(BATCH, [group], columns, use_threads=False)
    else:
        batches = arrow_batches(path, path.stat().st_mtime_ns)
        for batch in batches if only is None else [batches[only]]:
            yield iter([batch.slice(start, BATCH) for start in range(0, len(batch), BATCH)])


def column_names(path: Path) -> list[str]:
    """Of a parquet file, without reading a row."""
    try:
        return pq.read_schema(path).names
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read: {error}. Was its download cut short?") from None


def read_table_rows(path: Path) -> Iterator[Any]:
    """Each binary value becomes its place in the file; `data` carries the bytes until they are measured."""
    try:
        for group, batches in enumerate(groups(path)):
            rows = (row for batch in batches for row in named_rows(batch))
            for offset, row in enumerate(rows):
                yield with_places(row, path.name, [group, offset])
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read: {error}. Was its download cut short?") from None


def named_rows(batch: Any) -> list[dict[str, Any]]:
    """`datasets` stores a class as its number, and the names in the schema."""
    rows = batch.to_pylist()
    for column, names in class_names((batch.schema.metadata or {}).get(b"huggingface", b"{}")).items():
        for row in rows:
            if type(number := row.get(column)) is int:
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


def read_cell(path: Path, cell: list[Any]) -> bytes:
    group, offset, column, *keys = cell
    return reduce(getitem, keys, read_column(path, path.stat().st_mtime_ns, group, offset, column))


@lru_cache(maxsize=1)  # a row's pictures are read one after another
def read_column(path: Path, modified: int, group: int, offset: int, column: str) -> Any:
    for batches in groups(path, [column], only=group):
        cells = (cell for batch in batches for cell in batch.column(column))
        for cell in islice(cells, offset, None):
            return cell.as_py()
    raise UserError(f"{path} has changed since it was prepared")
