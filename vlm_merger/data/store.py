"""A prepared data set: a manifest, parts that hold the rows, and an index for each split.

A part is an Arrow file, and an index has (part, offset) pairs [rows,2]. Both are memory-mapped, so that any number of
workers share one copy.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vlm_merger.data.hashes import Hashes, hash_of, text_hash
from vlm_merger.data.media_files import Roots, blaming
from vlm_merger.data.sample import BadRow, Media, Sample, Split
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import (
    atomic_file,
    atomic_folder,
    candidates,
    digest,
    is_own,
    link_or_copy,
    read_versioned,
    write_json,
)

FORMAT_VERSION = 3
PART_NAME = re.compile(r"[0-9a-f]{24}(-[0-9]+-[0-9a-f]{24})?\.(arrow|npy)")
SAMPLED_ROWS = 16  # of each file, whose media are looked at before any work
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "line": pa.int64(),
        "sample": pa.large_string(),  # JSON; null in a rejected row
        "reason": pa.string(),
        "modality": pa.string(),
        "characters": pa.int64(),
        "untagged": pa.bool_(),
        "unanswered": pa.bool_(),
        "watched": pa.large_string(),  # JSON: the places whose change makes the part stale
        "marks": pa.list_(pa.uint64()),  # the hashes of its media, or of its text if it has none. Not in format 1
        # New in format 3:
        "pixel_marks": pa.list_(pa.uint64()),  # a pixel hash for each of those, if rows were held out
        "source": pa.string(),  # this and `split` only where the row states them, as those of `data export` do
        "split": pa.string(),
    }
)

Indices = Mapping[Split, np.ndarray]


@dataclass(frozen=True)
class Row:
    sample: Sample
    roots: Roots
    source: str
    name: str  # file and row, for messages
    pixel_hashes: Sequence[int] = ()  # of its media, where the set holds them


@dataclass
class ScannedPart:
    """Of a set that is being prepared."""

    name: str
    table: pa.Table
    file: int  # the position among the manifest's files
    file_name: str
    source: int  # the position in the mixture
    label: str


def row_name(file: object, row: int, line: int | None) -> str:
    return f"{file}, row {row}" + (f" (line {line})" if line else "")


def read_part(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def write_table(table: pa.Table, path: Path) -> None:
    with atomic_file(path) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
        writer.write_table(table)


def cell(table: pa.Table, column: str, offset: int) -> Any:
    """None also where the part's format lacks the column."""
    return table[column][offset].as_py() if column in table.schema.names else None


def sample_at(table: pa.Table, offset: int) -> Sample:
    sample = Sample.from_json(table["sample"][offset].as_py())
    for media, content_hash in zip(sample.media, cell(table, "marks", offset) or (), strict=False):
        media.content_hash = content_hash
    return sample


def positions_of(index: np.ndarray, tables: Sequence[pa.Table]) -> np.ndarray:
    """An index as positions in the tables joined."""
    return np.cumsum([0, *map(len, tables)])[index[:, 0]] + index[:, 1]


def row_hashes(tables: Sequence[pa.Table]) -> np.ndarray:
    """[rows]: of each whole sample."""
    texts = (text for table in tables for text in table["sample"].cast(pa.large_binary()).to_pylist())
    return np.array([hash_of(text or b"") for text in texts], np.uint64)


def hashes_in(tables: Sequence[pa.Table], column: str = "marks") -> Hashes:
    """In format 1 only the rows themselves can be told apart."""
    if column not in tables[0].schema.names:
        return Hashes(row_hashes(tables), np.ones(sum(map(len, tables)), int))
    lists = pa.concat_tables(tables)[column].combine_chunks()
    return Hashes(lists.flatten().to_numpy(), lists.value_lengths().fill_null(0).to_numpy())


def write_indices(tables: list[pa.Table], splits: Indices, out: Path) -> dict[str, Any]:
    """Returns the keys of a manifest that follow from them."""
    contents = [table.schema.metadata[b"content"].decode() for table in tables]
    media_digests = [table.schema.metadata.get(b"marks") for table in tables]
    described = {}
    for name, index in splits.items():
        fingerprint = digest(contents, index.tobytes().hex())
        path = out / "parts" / f"{fingerprint}.npy"
        described[name] = {"rows": len(index), "fingerprint": fingerprint, "index": path.name}
        if all(media_digests):
            described[name]["media"] = digest(media_digests)
        if not path.exists() or path.stat().st_size <= index.nbytes:
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                np.save(file, index)
    used = np.unique(positions_of(np.concatenate(list(splits.values())), tables))
    is_unanswered = pa.concat_tables(tables)["unanswered"].fill_null(False).to_numpy()
    return {"format_version": FORMAT_VERSION, "splits": described, "unanswered": int(is_unanswered[used].sum())}


def is_unchanged(roots: Roots, media: Media) -> bool:
    with suppress(BadRow), blaming(media.places[0]):
        return roots.is_unchanged(media)
    return False


def hash_or_none(roots: Roots, media: Media) -> int | None:
    with suppress(BadRow), blaming(media.places[0]):
        return roots.content_hash(media)
    return None


class Store:
    """One split of a prepared set."""

    def __init__(
        self, folder: str | Path, split: Split = "train", media_root: str | Path | None = None, copy: Path | None = None
    ) -> None:
        """The rows are read from `copy` if it is given, which `copy_to` made."""
        self.folder = Path(folder).expanduser()
        self.split = split
        self.media_root = None if media_root is None else Path(media_root).expanduser()
        self.rows_folder = copy or self.folder
        if not (self.rows_folder / "manifest.json").is_file():
            raise UserError(f"{folder} is not a prepared data set. Make one with `vlm-merger data prepare`.")
        self.manifest = read_versioned(self.rows_folder / "manifest.json", FORMAT_VERSION, "splits", "files", "parts")
        self.files, self.parts = self.manifest["files"], self.manifest["parts"]
        self.unanswered: int = self.manifest.get("unanswered", 0)  # rows, in either split
        described = self.manifest["splits"][split]
        self.fingerprint: str = described["fingerprint"]
        self.identity = {"data": self.fingerprint}  # what decides a result
        if "media" in described:  # format 1 does not know its media's content
            self.identity["media"] = described["media"]
        try:
            self.index = np.load(self.rows_folder / "parts" / described["index"], mmap_mode="r")
            # Mapped now, so that preparing the folder again cannot change a run that is under way.
            self.tables = [read_part(self.rows_folder / "parts" / part["name"]) for part in self.parts]
        except (ValueError, EOFError, OSError) as error:
            raise UserError(f"{self.rows_folder} is damaged: {error}. Prepare it again.") from None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Row:
        part, offset = self.index[position].tolist()
        table = self.tables[part]
        file = self.parts[part]["file"]
        return Row(
            self.sample(part, offset),
            self.roots[file],
            cell(table, "source", offset) or self.files[file]["source"],
            row_name(self.files[file]["name"], cell(table, "row", offset), cell(table, "line", offset)),
            cell(table, "pixel_marks", offset) or (),
        )

    def sample(self, part: int, offset: int) -> Sample:
        sample = sample_at(self.tables[part], offset)
        if "answered_by" in self.manifest and "turns_marked" not in self.manifest:  # format 1 did not say which
            for position in sample.answers:
                sample.turns[position].by_model = True
        return sample

    def by_source(self) -> dict[str, list[int]]:
        """The positions of each source's rows."""
        labels = []
        for part, table in zip(self.parts, self.tables, strict=True):
            stated = table["source"].to_pylist() if "source" in table.schema.names else [None] * len(table)
            labels += [source or self.files[part["file"]]["source"] for source in stated]
        found: dict[str, list[int]] = {}
        for position, row in enumerate(positions_of(self.index, self.tables).tolist()):
            found.setdefault(labels[row], []).append(position)
        return found

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of everything that its rows are about, each once."""
        return np.unique(hashes_in(self.tables).of(positions_of(self.index, self.tables)))

    def hashes_of(self, position: int) -> list[int]:
        """Of a row's media or its text, and last that of the whole row. A file of format 1 that is gone has none."""
        part, offset = self.index[position].tolist()
        hashes = cell(self.tables[part], "marks", offset)
        if hashes is None:
            row = self[position]
            hashes = [hash_or_none(row.roots, media) for media in row.sample.media] or [text_hash(row.sample)]
        whole_row = hash_of(cell(self.tables[part], "sample", offset).encode())
        return [value for value in hashes if value is not None] + [whole_row]

    def among(self, hashes: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """[positions]: whether a row is about something with one of those hashes, which may be of any format."""
        found = [self.hashes_of(position) for position in positions]
        for own, position in zip(found, positions, strict=True):
            row = self[position]
            for media in row.sample.media:  # formats 2 and 3 hash a large picture differently
                with suppress(BadRow), blaming(media.places[0]):
                    own += [row.roots.content_hash(media), row.roots.format_2_hash(media)]
        return Hashes.of_rows(found).among(hashes)

    def copy_to(self, folder: Path) -> None:
        """Its rows, as links where the file system has them."""
        with atomic_folder(folder) as scratch:
            (scratch / "parts").mkdir()
            for name in part_names(self.manifest):
                link_or_copy(self.rows_folder / "parts" / name, scratch / "parts" / name)
            write_json(scratch / "manifest.json", self.manifest)

    def require_answers(self) -> None:
        if self.unanswered:
            raise UserError(
                f"{self.unanswered:,} rows of {self.folder} have no answer yet. Have a model write them: "
                f"vlm-merger data answer {self.folder} --model MODEL --out DIR"
            )

    @cached_property
    def roots(self) -> list[Roots]:
        """Where each file's media are now. The set may have moved, with them or without them."""
        return [self._roots_of(number, file) for number, file in enumerate(self.files)]

    def _roots_of(self, number: int, file: dict[str, Any]) -> Roots:
        downloads = self.folder / "downloads"
        tables = candidates(file["path"], self.folder)
        if self.media_root is not None:  # it stands for the folder that held all the media roots
            shared = os.path.commonpath([other["media_root"]["absolute"] for other in self.files])
            media = self.media_root / os.path.relpath(file["media_root"]["absolute"], shared)
            moved = self.media_root / os.path.relpath(file["path"]["absolute"], shared)
            table = moved if moved.is_file() or not tables[0].exists() else tables[0]
            return Roots(media, table.parent, downloads)
        folders = candidates(file["media_root"], self.folder)
        choices = [Roots(media, table.parent, downloads) for media in folders for table in tables]
        if len(choices) == 1 or is_own(file["media_root"]):
            return choices[0]
        return self._choose_by_content(choices, self._sampled_media(number))

    def _choose_by_content(self, choices: list[Roots], media: list[Media]) -> Roots:
        """There are media both beside the set and where it was."""
        if "media" in self.identity:
            return max(choices, key=lambda roots: sum(is_unchanged(roots, item) for item in media))
        found = {roots: tuple(hash_or_none(roots, item) for item in media) for roots in choices}
        if len(set(filter(any, found.values()))) > 1:
            raise UserError(
                f"The media of {self.folder} may be those in {choices[0].media} or in {choices[-1].media}, which "
                "differ. Say which, with media_root=DIR or --media-root DIR."
            )
        return max(choices, key=lambda roots: any(found[roots]))

    def _sampled_media(self, file: int) -> list[Media]:
        parts = [number for number, part in enumerate(self.parts) if part["file"] == file]
        rows = self.index[np.isin(self.index[:, 0], parts)]
        sampled = rows[:: len(rows) // SAMPLED_ROWS + 1]
        return [media for part, offset in sampled for media in self.sample(part, offset).media[:2]]

    def require_media(self) -> None:
        """Looks for the media of a few rows from every file, so that a move or a change is noticed at once."""
        advice = "give the media root (media_root=DIR, or --media-root DIR), or prepare the data again."
        for number, (file, roots) in enumerate(zip(self.files, self.roots, strict=True)):
            sampled = {roots.file_of(media.places[0]): media for media in self._sampled_media(number)}
            on_disk = {Path(name): media for name, media in sampled.items() if name}
            found = {path: media for path, media in on_disk.items() if os.path.exists(path)}
            if on_disk and not found:
                raise UserError(f"{next(iter(on_disk))} is gone. If the media of {self.folder} have moved, {advice}")
            for path, media in found.items():  # a position in a changed container would give another row's picture
                if media.places[0].keys() & {"cell", "offset"} and path.stat().st_size != file["sizes"][path.name]:
                    raise UserError(f"{path} has changed since {self.folder} was prepared. Prepare it again.")
            # Three are enough to tell another folder from a few changed files, whose rows are left out later.
            hashed = [path for path, media in found.items() if media.content_hash is not None][:3]
            if hashed and not any(is_unchanged(roots, found[path]) for path in hashed):
                raise UserError(f"{hashed[0]} has changed since {self.folder} was prepared. Restore it, {advice}")


def part_names(manifest: dict[str, Any]) -> set[str]:
    """The files in `parts` that a set uses."""
    return {part["name"] for part in manifest["parts"]} | {split["index"] for split in manifest["splits"].values()}
