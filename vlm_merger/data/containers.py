"""Finds a source's annotation files, and reads the rows of each by its content."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from vlm_merger.data import csv_rows, workbooks
from vlm_merger.data.across_rows import Rows, resolved
from vlm_merger.data.archives import unpack_advice
from vlm_merger.data.folders import is_media, names_in, read_folder_rows
from vlm_merger.data.json_rows import read_json_rows
from vlm_merger.data.keys import OTHER_SPLITS
from vlm_merger.data.tables import is_table, read_table_rows
from vlm_merger.data.webdataset import natural_order, read_shard_rows
from vlm_merger.errors import UserError
from vlm_merger.terminal import log

# A folder often holds the same rows twice, so only the first of these kinds that it has is read.
Kinds = Sequence[tuple[str, ...]]
PREFERENCE: Kinds = [(".parquet",), (".arrow",), (".json", ".jsonl"), (".tar",), csv_rows.SUFFIXES]
NOT_ROWS = re.compile(r"(_meta|dataset_infos?|dataset_dict|^state|^index|^manifest|^report)\.json$|^cache-.*\.arrow$")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*["}]')  # an object, alone or in arrays. A title may begin with [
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


def read_rows(path: Path, files: Sequence[str] | None = None) -> Rows:
    """(line, row), where only text and workbooks have lines. A row that cannot be read is a `BadRow`.

    Of a folder, the rows are its pictures and videos, or only those in `files`.
    """
    if path.is_dir():
        return ((None, row) for row in read_folder_rows(path))
    return resolved(lambda: stored_rows(path))


def stored_rows(path: Path) -> Rows:
    with path.open("rb") as file:
        head = file.read(2**12)
    if is_table(head):
        yield from ((None, row) for row in read_table_rows(path))
    elif head[257:262] == b"ustar":
        yield from ((None, row) for row in read_shard_rows(path))
    elif workbooks.is_workbook(path, head):
        yield from workbooks.read_workbook_rows(path)
    elif path.suffix.lower() == ".numbers":
        raise UserError(f"{path} is a file of Apple's Numbers. Export it to Excel or CSV.")
    elif head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh")):
        raise UserError(unpack_advice(path))
    elif is_media(path.name):
        raise UserError(f"{path} holds no rows. To ask about pictures or videos, give their folder and --prompt TEXT.")
    elif JSON_START.match(head) or path.suffix.lower() in JSON_SUFFIXES:
        for line, row in read_json_rows(path):
            # qwen-vl-finetune's packed files hold lists of rows.
            yield from ((line, item) for item in (row if isinstance(row, list) and row else [row]))
    else:
        yield from csv_rows.read_csv_rows(path)
