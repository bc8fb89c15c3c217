"""Finds a source's annotation files, and reads the rows of each by its content."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlm_merger.data import csv_rows
from vlm_merger.data.archives import unpack_advice
from vlm_merger.data.folders import is_media, names_in, read_folder_rows
from vlm_merger.data.json_rows import read_json_rows
from vlm_merger.data.tables import is_table, read_table_rows
from vlm_merger.data.webdataset import natural_order, read_shard_rows
from vlm_merger.errors import UserError
from vlm_merger.terminal import log

# A folder often holds the same rows twice, so only the first of these kinds that it has is read.
Kinds = Sequence[tuple[str, ...]]
PREFERENCE: Kinds = [(".parquet",), (".arrow",), (".json", ".jsonl"), (".tar",), csv_rows.SUFFIXES]
NOT_ROWS = re.compile(r"(_meta|dataset_infos?|dataset_dict|^state|^index|^manifest|^report)\.json$|^cache-.*\.arrow$")
OTHER_SPLITS = re.compile(r"(^|[/_.-])(test|val|valid|validation|dev|held_out)([/_.-]|$)")
HUB_ID = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/[\w.-]+)(?:/(.+))?")


def find_files(source: str, start: Path, kinds: Kinds = PREFERENCE, fetch: bool = True) -> list[tuple[Path, Path]]:
    """The files of a path, folder, glob or hub id, each with the folder that its media paths start from by default."""
    pattern = os.path.expanduser(source)
    path = start / pattern
    matches = [path] if path.exists() else [start / name for name in glob.glob(pattern, root_dir=start, recursive=True)]
    if matches:
        found = [(match, files_in(match, kinds)) if match.is_dir() else (match.parent, [match]) for match in matches]
        return sorted(
            # An imagefolder has a metadata file in each split's folder.
            ((file, file.parent if file.stem == "metadata" else root) for root, files in found for file in files),
            key=lambda pair: natural_order(str(pair[0])),
        )
    hub = HUB_ID.fullmatch(source)
    beside = (start / source.partition("/")[0]).exists()
    if hub and (source.startswith("hf://") or not (beside or source.endswith(sum(kinds, ())))):
        if not fetch:
            raise UserError(f"{source} is not a local path, so its size is unknown. Prepare it first.")
        folder = download(hub[1], hub[2])
        return [(file, folder) for file, _ in find_files(f"./{hub[2] or ''}", folder, kinds)]
    raise UserError(f"{path} does not exist." + f" For the hub's, write hf://datasets/{source}" * bool(hub and beside))


def download(repository: str, pattern: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        patterns = [pattern, f"{pattern}/*"] if pattern else None
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise UserError(f"{repository} is not a local path, and the hub does not serve it: {error}") from None


def files_in(folder: Path, kinds: Kinds = PREFERENCE) -> list[Path]:
    """A folder of media with no annotations stands for itself."""
    every = names_in(folder)
    names = [name for name in every if name.lower().endswith(sum(kinds, ())) and not NOT_ROWS.search(Path(name).name)]
    names.sort(key=natural_order)
    chosen = next((found for kind in kinds if (found := [name for name in names if name.lower().endswith(kind)])), [])
    if not chosen and kinds is PREFERENCE and any(map(is_media, every)):
        return [folder]
    if not chosen:
        raise UserError(f"{folder} holds no files that end in {', '.join(sum(kinds, ()))}.")
    chosen = [name for name in chosen if not OTHER_SPLITS.search(name)] or chosen
    if others := sorted(set(names) - set(chosen)):
        log.print(f"{folder}: reading {len(chosen)} files and not {len(others)} others, such as {others[0]}.")
    return [folder / name for name in chosen]


def read_rows(path: Path) -> Iterator[tuple[int | None, Any]]:
    """(line, row), where only text files have lines. A row that cannot be read is a `BadRow`."""
    if path.is_dir():
        yield from ((None, row) for row in read_folder_rows(path))
        return
    with path.open("rb") as file:
        head = file.read(512)
    if is_table(head):
        yield from ((None, row) for row in read_table_rows(path))
    elif head[257:262] == b"ustar":
        yield from ((None, row) for row in read_shard_rows(path))
    elif head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh")):
        is_workbook = path.suffix.lower() in (".xlsx", ".ods", ".numbers")
        raise UserError(f"{path} is a workbook. Save it as CSV UTF-8." if is_workbook else unpack_advice(path))
    elif is_media(path.name):
        raise UserError(f"{path} holds no rows. To ask about pictures or videos, give their folder and --prompt TEXT.")
    elif path.suffix.lower() in csv_rows.SUFFIXES and not head.startswith((b"{", b"[")):
        yield from csv_rows.read_csv_rows(path)
    else:
        for line, row in read_json_rows(path):
            # qwen-vl-finetune's packed files hold lists of rows.
            yield from ((line, item) for item in (row if isinstance(row, list) and row else [row]))
