"""Finds a source's files, and reads the rows of each."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vlm_merger.data.reading.across_rows import Rows, resolved
from vlm_merger.data.reading.annotations import PREFERENCE as PREFERENCE
from vlm_merger.data.reading.annotations import Contents, Kinds, contents_of
from vlm_merger.data.reading.folders import HIDDEN_PREFIXES, read_folder_rows
from vlm_merger.data.reading.keys import Reading
from vlm_merger.data.reading.outputs import is_exported, is_our_table
from vlm_merger.data.reading.sources import stored_rows
from vlm_merger.data.reading.webdataset import natural_order
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

HUB_ID = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/[\w.-]+)(?:/(.+))?")


class Found(NamedTuple):
    files: list[tuple[Path, Path]]  # annotation files, each with the folder that its media paths start from by default
    folders: list[Contents]


def find_source(
    source: str, start: Path, kinds: Kinds = PREFERENCE, fetch: bool = True, reading: Reading | None = None
) -> Found:
    """What a path, folder, glob or hub id holds."""
    pattern = os.path.expanduser(source)
    path = start / pattern
    if matches := [path] if path.exists() else matching(pattern, start):
        folders = [contents_of(match, kinds, reading) for match in matches if match.is_dir()]
        files = [(match, match.parent) for match in matches if not match.is_dir()]
        files += [(found.listing.folder / name, found.listing.folder) for found in folders for name in found.tables]
        # An imagefolder has a metadata file in each split's folder.
        files = [(file, file.parent if file.stem == "metadata" else root) for file, root in files]
        return Found(sorted(files, key=lambda pair: natural_order(str(pair[0]))), folders)
    hub = HUB_ID.fullmatch(source)
    beside = (start / source.partition("/")[0]).exists()
    if hub and (source.startswith("hf://") or not (beside or source.endswith(sum(kinds, ())))):
        if not fetch:
            raise UserError(f"{source} is not a local path, so its size is unknown. Prepare it first.")
        folder = download(hub[1], hub[2])
        files, folders = find_source(f"./{hub[2] or ''}", folder, kinds, reading=reading)
        return Found([(file, folder) for file, _ in files], folders)
    advice = f" For the hub's, write hf://datasets/{source}" if hub and beside else ""
    raise UserError(f"{path} does not exist.{advice}")


def matching(pattern: str, start: Path) -> list[Path]:
    matches = []
    for name in sorted(glob.glob(pattern, root_dir=start, recursive=True), key=natural_order):
        path = start / name
        if path.name.startswith(HIDDEN_PREFIXES) or (path.is_file() and is_our_table(path) and not is_exported(path)):
            log.print(f"{path} is left out: it is a temporary file, or was written by vlm-merger.")
        else:
            matches.append(path)
    return matches


def find_files(source: str, start: Path, kinds: Kinds = PREFERENCE, fetch: bool = True) -> list[tuple[Path, Path]]:
    """As `Found.files`, where a folder of media with no annotations stands for itself. It says what it leaves out."""
    files, folders = find_source(source, start, kinds, fetch)
    for contents in folders:
        contents.settle()
        contents.listing.tell()
    return files + [(found.listing.folder, found.listing.folder) for found in folders if not found.tables]


def download(repository: str, pattern: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        patterns = [pattern, f"{pattern}/*"] if pattern else None
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise UserError(f"{repository} is not a local path, and the hub does not serve it: {error}") from None


def read_rows(path: Path, files: Sequence[str] | None = None) -> Rows:
    """(line, row), where only text and workbooks have lines. A row that cannot be read is a `BadRow`.

    Of a folder, the rows are its pictures and videos, or only those in `files`.
    """
    if path.is_dir():
        return ((None, row) for row in read_folder_rows(path, files))
    return resolved(lambda: stored_rows(path))
