"""Finds a source's files: which of a folder's are its annotations, and which of its pictures they leave unnamed."""

import glob
import os
import re
import tarfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname
from typing import NamedTuple

from vlm_merger.data.reading import csv_rows, workbooks
from vlm_merger.data.reading.folders import (
    HIDDEN_PREFIXES,
    NOT_MEDIA,
    OURS,
    Listing,
    captions_in,
    is_exported,
    is_our_table,
    list_folder,
    media_in,
    read_folder_rows,
)
from vlm_merger.data.reading.json_rows import Rows
from vlm_merger.data.reading.keys import OTHER_SPLITS, ROLES, Reading, column_keys, files_in, plain
from vlm_merger.data.reading.media_entries import natural_order
from vlm_merger.data.reading.rows import JSON_SUFFIXES, resolved_rows, stored_rows
from vlm_merger.data.reading.shards import column_names
from vlm_merger.data.report import describe_left_out
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

HUB_ID = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/[\w.-]+)(?:/(.+))?")
# A folder often holds the same rows twice, so only the first of these kinds that it has is read.
Kinds = Sequence[tuple[str, ...]]
PREFERENCE: Kinds = [(".parquet",), (".arrow",), JSON_SUFFIXES, (".tar",), csv_rows.SUFFIXES + workbooks.SUFFIXES]
NOT_ROWS = re.compile(r"(_meta|dataset_infos?|dataset_dict|^state|^index|^manifest|^report)\.json$|^cache-.*\.arrow$")
ROW_KEYS = {*ROLES["messages"], *ROLES["question"], *ROLES["image"], *ROLES["video"], "instruction", "image_1"}
PEEKED_ROWS = 20

# Why a file is left out.
NO_ROWS = "a table without a question or a picture (--column ROLE=KEY names one)"
OTHER_KIND = "perhaps the same rows in another format (to read such a file too, give it by name)"
OTHER_SPLIT = "of a test or validation split"
UNNAMED = "a picture or video that no usable row names"
UNASKED = f"{UNNAMED} (--prompt TEXT makes it a row)"
LONE_TEXT = "a text file without a picture or video of its name"


@dataclass
class FolderContents:
    listing: Listing
    tables: list[str]  # the annotation files to read
    media: list[str]
    other_splits: list[str] = field(default_factory=list)  # their annotation files

    def media_to_ask_about(self, named: Iterable[str] | None, has_prompt: bool) -> list[str]:
        """Its pictures and videos whose paths are not in `named`. Every other file is accounted for.

        `named` is None for a set that holds its own media. Those beside it only illustrate it.
        """
        unnamed = self._unnamed_media(named or [])
        self.leave_out_the_rest()
        if self.tables and (named is None or not has_prompt):
            self.listing.leave_out(unnamed, UNNAMED if named is None else UNASKED)
            return []
        return unnamed

    def _unnamed_media(self, named: Iterable[str]) -> list[str]:
        """Less those of a test split."""
        listing = self.listing
        real_folder = cache(os.path.realpath)

        def real(path: str) -> tuple[str, str]:
            return real_folder(dirname(path)), basename(path)

        taken = set(map(real, named))
        unnamed = [name for name in self.media if real(os.path.join(listing.folder, name)) not in taken]
        if not self.tables or not unnamed:
            return unnamed
        tested = names_mentioned(listing.folder / name for name in self.other_splits)
        apart = {name for name in unnamed if OTHER_SPLITS.search(dirname(name)) or basename(name) in tested}
        listing.leave_out(apart, OTHER_SPLIT)
        return listing.leave_out_figures([name for name in unnamed if name not in apart])

    def leave_out_the_rest(self) -> None:
        """The files that are neither annotations, media nor captions."""
        read = [*self.tables, *self.media, *captions_in(self.listing, self.media)]
        rest = set(self.listing.files).difference(read)
        texts = {name for name in rest if name.lower().endswith(".txt")}
        self.listing.leave_out(texts, LONE_TEXT)
        self.listing.leave_out(rest - texts, NOT_MEDIA)


class Found(NamedTuple):
    files: list[tuple[Path, Path]]  # annotation files, each with the folder that its media paths start from by default
    folders: list[FolderContents]


def find_source(
    source: str, start: Path, kinds: Kinds = PREFERENCE, fetch: bool = True, reading: Reading | None = None
) -> Found:
    """What a path, folder, glob or hub id holds."""
    pattern = os.path.expanduser(source)
    path = start / pattern
    matches = [path] if path.exists() else matching(pattern, start)
    if matches:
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
        contents.leave_out_the_rest()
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
    """Of a folder, the rows are its pictures and videos, or only those in `files`."""
    if path.is_dir():
        return ((None, row) for row in read_folder_rows(path, files))
    return resolved_rows(path)


def contents_of(folder: Path, kinds: Kinds = PREFERENCE, reading: Reading | None = None) -> FolderContents:
    """With other `kinds` than the usual, it is a folder of texts, whose tables may have any keys."""
    listing = list_folder(folder)
    suffixes = sum(kinds, ())
    candidates = [name for name in listing.files if name.lower().endswith(suffixes) and (folder / name).is_file()]
    media = media_in(listing, candidates) if kinds is PREFERENCE else []
    ours = {name for name in candidates if is_our_table(folder / name)}
    tables = [name for name in candidates if name not in ours and not NOT_ROWS.search(basename(name))]
    if not tables and not media:  # then the rows of `data export` are what the user means
        tables = [name for name in candidates if name in ours and is_exported(folder / name)]
    listing.leave_out(ours.difference(tables), OURS)
    if kinds is PREFERENCE and (media or len(tables) > 1):
        keys = ROW_KEYS.union(*map(column_keys, reading.columns.values() if reading else []))
        with_rows = [name for name in tables if holds_rows(folder / name, keys)]
        if with_rows or (media and (reading is None or reading.prompt)):  # otherwise their rows say what they lack
            listing.leave_out(set(tables).difference(with_rows), NO_ROWS)
            tables = with_rows
    if not tables and not media:
        listing.keep_only([], NOT_MEDIA)
        wanted = "pictures, videos or " if kinds is PREFERENCE else ""
        lacks = f"{folder} holds no {wanted}files that end in {', '.join(suffixes)}."
        raise UserError("\n".join([lacks, *map(describe_left_out, listing.account())]))
    training = [name for name in tables if not OTHER_SPLITS.search(name)] or tables
    other_splits = sorted(set(tables).difference(training))
    chosen = of_one_kind(training, kinds)
    listing.leave_out(other_splits, OTHER_SPLIT)
    listing.leave_out(set(training).difference(chosen), OTHER_KIND)
    return FolderContents(listing, chosen, media, other_splits)


def of_one_kind(tables: list[str], kinds: Kinds) -> list[str]:
    """A workbook gives way only to the CSV that was saved from it."""
    of_each_kind = ([name for name in tables if name.lower().endswith(kind)] for kind in kinds)
    chosen = next(filter(None, of_each_kind), [])
    saved = {os.path.splitext(name)[0] for name in chosen if name.lower().endswith(csv_rows.SUFFIXES)}
    return [n for n in chosen if not (n.lower().endswith(workbooks.SUFFIXES) and os.path.splitext(n)[0] in saved)]


def holds_rows(file: Path, keys: Collection[str]) -> bool:
    """Whether its first rows have one of the keys. One that cannot be read counts, so that its fault is reported."""
    try:
        if file.suffix.lower() == ".tar":  # a WebDataset shard has texts, and an archive of media has none
            with tarfile.open(file, "r:") as shard:
                return any(member.name.endswith((".json", ".txt", ".cls")) for member in islice(shard, 2**10))
        if file.suffix.lower() == ".parquet":
            return any(plain(key) in keys for key in column_names(file))
        with log.capture():  # the reader will speak of titles and sheets when the file is read
            rows = [row for _, row in islice(stored_rows(file), PEEKED_ROWS)]
    except (UserError, tarfile.TarError):
        return True
    if rows and all(isinstance(row, UserError) for row in rows):
        return True
    return any(plain(key) in keys for row in rows if isinstance(row, dict) for key in row)


def names_mentioned(tables: Iterable[Path]) -> set[str]:
    """The last parts of the media's paths in their rows."""
    with log.capture():
        files = (file for table in tables for _, row in stored_rows(table) for file in files_in(row))
        return {basename(file.replace("\\", "/")) for file in files if isinstance(file, str)}
