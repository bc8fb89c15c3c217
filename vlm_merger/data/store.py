"""A prepared data set: memory-mapped, so that any number of workers share one copy."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from vlm_merger.data.hashes import hash_of, text_hash
from vlm_merger.data.media import blaming
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import BadRow, Media, Sample
from vlm_merger.data.sides import Hashes
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import (
    atomic_file,
    atomic_folder,
    candidates,
    is_own,
    link_or_copy,
    read_versioned,
    write_json,
)

FORMAT_VERSION = 3
PART_NAME = re.compile(r"[0-9a-f]{24}(-[0-9]+-[0-9a-f]{24})?\.(arrow|npy)")
SAMPLED_ROWS = 16  # of each file, whose media are looked at before any work
Split = Literal["train", "held_out"]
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
        "watched": pa.large_string(),
        "marks": pa.list_(pa.uint64()),  # of its media, or of its text if it has none. Format 1 lacks them
        "pixel_marks": pa.list_(pa.uint64()),  # one for each of those, if rows were held out. New in format 3
    }
)


def read_part(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def write_table(table: pa.Table, path: Path) -> None:
    with atomic_file(path) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
        writer.write_table(table)


def row_name(file: object, row: int, line: int | None) -> str:
    return f"{file}, row {row}" + (f" (line {line})" if line else "")


@dataclass(frozen=True)
class Row:
    sample: Sample
    roots: Roots
    source: str
    name: str  # file and row, for messages
    pixel_hashes: Sequence[int] = ()  # of its media, where the set holds them


def sample_at(table: pa.Table, offset: int) -> Sample:
    sample = Sample.from_json(table["sample"][offset].as_py())
    if "marks" in table.schema.names:
        for media, content_hash in zip(sample.media, table["marks"][offset].as_py(), strict=False):
            media.content_hash = content_hash
    return sample


def row_hashes(table: pa.Table) -> np.ndarray:
    """[rows]: of each whole sample."""
    return np.array([hash_of(text or b"") for text in table["sample"].cast(pa.large_binary()).to_pylist()], np.uint64)


def hashes_in(table: pa.Table) -> Hashes:
    """In format 1 only the rows themselves can be told apart."""
    if "marks" not in table.schema.names:
        return Hashes(row_hashes(table), np.ones(len(table), int))
    hashes = table["marks"].combine_chunks()
    return Hashes(hashes.flatten().to_numpy(), hashes.value_lengths().fill_null(0).to_numpy())


def positions_of(index: np.ndarray, tables: Sequence[pa.Table]) -> np.ndarray:
    """(part, offset) pairs [rows,2] as positions in the tables joined."""
    return np.cumsum([0, *map(len, tables)])[index[:, 0]] + index[:, 1]


class Store:
    def __init__(
        self,
        folder: str | Path,
        split: Split = "train",
        media_root: str | Path | None = None,
        copy: Path | None = None,
    ) -> None:
        """The rows are read from `copy` if it is given, which `copy_to` made."""
        self.folder, self.split = Path(folder).expanduser(), split
        self.rows_folder = copy or self.folder
        if not (self.rows_folder / "manifest.json").is_file():
            raise UserError(f"{folder} is not a prepared data set. Make one with `vlm-merger data prepare`.")
        manifest = read_versioned(self.rows_folder / "manifest.json", FORMAT_VERSION, "splits", "files", "parts")
        self.manifest, self.files, self.parts = manifest, manifest["files"], manifest["parts"]
        self.unanswered: int = manifest.get("unanswered", 0)  # rows, in either split
        self.fingerprint: str = manifest["splits"][split]["fingerprint"]
        # What decides a result. Format 1 does not know its media's content.
        self.identity = {"data": self.fingerprint}
        if media := manifest["splits"][split].get("media"):
            self.identity["media"] = media
        try:
            self.index = np.load(self.rows_folder / "parts" / manifest["splits"][split]["index"], mmap_mode="r")
            # Mapped now, so that preparing the folder again cannot change a run that is under way.
            self.tables = [read_part(self.rows_folder / "parts" / part["name"]) for part in self.parts]
        except (ValueError, EOFError, OSError) as error:
            raise UserError(f"{self.rows_folder} is damaged: {error}. Prepare it again.") from None
        self.media_root = None if media_root is None else Path(media_root).expanduser()

    @cached_property
    def roots(self) -> list[Roots]:
        return [self.roots_of(file, self.media_root) for file in self.files]

    def roots_of(self, file: dict[str, Any], media_root: str | Path | None) -> Roots:
        downloads, tables = self.folder / "downloads", candidates(file["path"], self.folder)
        if media_root is not None:  # it stands for the folder that held all the media roots
            shared = os.path.commonpath([other["media_root"]["absolute"] for other in self.files])
            media = Path(media_root) / os.path.relpath(file["media_root"]["absolute"], shared)
            rows = Path(media_root) / os.path.relpath(file["path"]["absolute"], shared)
            return Roots(media, (rows if rows.is_file() or not tables[0].exists() else tables[0]).parent, downloads)
        folders = candidates(file["media_root"], self.folder)
        choices = [Roots(media, rows.parent, downloads) for media in folders for rows in tables]
        return choices[0] if len(choices) == 1 or is_own(file["media_root"]) else self.chosen(choices, file)

    def chosen(self, choices: list[Roots], file: dict[str, Any]) -> Roots:
        """The set has moved, and there are media both beside it and where it was. Their content decides."""
        media = self.sampled_media(self.files.index(file))
        if "media" in self.identity:
            return max(choices, key=lambda roots: sum(is_unchanged(roots, item) for item in media))
        found = [[hash_or_none(roots, item) for item in media] for roots in choices]
        if len({tuple(hashes) for hashes in found if any(hashes)}) > 1:
            raise UserError(
                f"The media of {self.folder} may be those in {choices[0].media} or in {choices[-1].media}, which "
                "differ. Say which, with media_root=DIR or --media-root DIR."
            )
        return max(zip(choices, found, strict=True), key=lambda pair: any(pair[1]))[0]

    def sampled_media(self, file: int) -> list[Media]:
        parts = [number for number, part in enumerate(self.parts) if part["file"] == file]
        rows = self.index[np.isin(self.index[:, 0], parts)]
        return [
            m for part, offset in rows[:: len(rows) // SAMPLED_ROWS + 1] for m in self.sample(part, offset).media[:2]
        ]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Row:
        part, offset = self.index[position].tolist()
        table, number = self.tables[part], self.parts[part]["file"]
        name = row_name(self.files[number]["name"], table["row"][offset].as_py(), table["line"][offset].as_py())
        pixel_hashes = table["pixel_marks"][offset].as_py() if "pixel_marks" in table.schema.names else None
        return Row(
            self.sample(part, offset), self.roots[number], self.files[number]["source"], name, pixel_hashes or ()
        )

    def sample(self, part: int, offset: int) -> Sample:
        return sample_at(self.tables[part], offset)

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of everything that its rows are about, each once."""
        return np.unique(Hashes.joined(list(map(hashes_in, self.tables))).of(positions_of(self.index, self.tables)))

    def hashes_of(self, position: int) -> list[int]:
        """All by which a set of any format could know this row."""
        row, (part, offset) = self[position], self.index[position].tolist()
        table = self.tables[part]
        if "marks" in table.schema.names:
            hashes = table["marks"][offset].as_py()
        else:
            hashes = [hash_or_none(row.roots, media) for media in row.sample.media] or [text_hash(row.sample)]
        return [
            content_hash
            for content_hash in (*hashes, hash_of(table["sample"][offset].as_py().encode()))
            if content_hash is not None
        ]

    def among(self, hashes: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """[positions]: whether a row is about something with one of those hashes."""
        found = [self.hashes_of(position) + hashes_in_any_format(self[position]) for position in positions]
        return Hashes(np.array([m for row in found for m in row], np.uint64), np.array(list(map(len, found)))).among(
            hashes
        )

    def copy_to(self, folder: Path) -> None:
        """Its rows, as links where the file system has them."""
        names = {part["name"] for part in self.parts} | {split["index"] for split in self.manifest["splits"].values()}
        with atomic_folder(folder) as scratch:
            (scratch / "parts").mkdir()
            for name in names:
                link_or_copy(self.rows_folder / "parts" / name, scratch / "parts" / name)
            write_json(scratch / "manifest.json", self.manifest)

    def by_source(self) -> dict[str, list[int]]:
        sources = np.array([self.files[part["file"]]["source"] for part in self.parts], dtype=object)[self.index[:, 0]]
        return {source: np.flatnonzero(sources == source).tolist() for source in dict.fromkeys(sources)}

    def require_answers(self) -> None:
        if self.unanswered:
            raise UserError(
                f"{self.unanswered:,} rows of {self.folder} have no answer yet. Have a model write them: "
                f"vlm-merger data answer {self.folder} --model MODEL --out DIR"
            )

    def require_media(self) -> None:
        """Looks for the media of a few rows from every file, so that a move or a change is noticed at once."""
        advice = "give the media root (media_root=DIR, or --media-root DIR), or prepare the data again."
        for number, (file, roots) in enumerate(zip(self.files, self.roots, strict=True)):
            paths = [(Path(name), m) for m in self.sampled_media(number) if (name := roots.file_of(m.places[0]))]
            found = [(path, media) for path, media in paths if os.path.exists(path)]
            if paths and not found:
                raise UserError(f"{paths[0][0]} is gone. If the media of {self.folder} have moved, {advice}")
            for path, media in found:  # a position in a changed container would give another row's picture
                if media.places[0].keys() & {"cell", "offset"} and path.stat().st_size != file["sizes"][path.name]:
                    raise UserError(f"{path} has changed since {self.folder} was prepared. Prepare it again.")
            # Three are enough to tell another folder from a few changed files, whose rows are left out later.
            marked = [(path, media) for path, media in dict(found).items() if media.content_hash is not None][:3]
            if marked and not any(is_unchanged(roots, media) for _, media in marked):
                raise UserError(f"{marked[0][0]} has changed since {self.folder} was prepared. Restore it, {advice}")


def hashes_in_any_format(row: Row) -> list[int]:
    """Formats 2 and 3 hash a large picture differently, and a run may have been trained on a set of either."""
    hashes = []
    for media in row.sample.media:
        with suppress(BadRow), blaming(media.places[0]):
            hashes += [row.roots.content_hash(media), row.roots.format_2_hash(media)]
    return hashes


def is_unchanged(roots: Roots, media: Media) -> bool:
    with suppress(BadRow), blaming(media.places[0]):
        return roots.is_unchanged(media)
    return False


def hash_or_none(roots: Roots, media: Media) -> int | None:
    with suppress(BadRow), blaming(media.places[0]):
        return roots.content_hash(media)
    return None
