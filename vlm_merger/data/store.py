"""A prepared data set: memory-mapped, so that any number of workers share one copy."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from vlm_merger import moved
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Sample
from vlm_merger.errors import UserError
from vlm_merger.files import atomic_file, read_versioned, recall

FORMAT_VERSION = 1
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


class Store:
    def __init__(self, folder: str | Path, split: Split = "train", media_root: str | Path | None = None) -> None:
        self.folder, self.split = Path(folder), split
        if not (self.folder / "manifest.json").is_file():
            raise UserError(f"{folder} is not a prepared data set. Make one with `vlm-merger data prepare`.")
        manifest = read_versioned(self.folder / "manifest.json", FORMAT_VERSION)
        self.files, self.parts = manifest["files"], manifest["parts"]
        self.unanswered: int = manifest.get("unanswered", 0)  # rows, in either split
        self.fingerprint: str = manifest["splits"][split]["fingerprint"]
        self.index = np.load(self.folder / "parts" / manifest["splits"][split]["index"], mmap_mode="r")  # part, offset
        # Mapped now, so that preparing the folder again cannot change a run that is under way.
        self.tables = [read_part(self.folder / "parts" / part["name"]) for part in self.parts]
        self.roots = [self.roots_of(file, media_root) for file in self.files]

    def roots_of(self, file: dict[str, Any], media_root: str | Path | None) -> Roots:
        media, rows = recall(file["media_root"], self.folder), recall(file["path"], self.folder).parent
        if media_root is not None:  # it stands for the folder that held all the media roots
            shared = os.path.commonpath([other["media_root"]["absolute"] for other in self.files])
            media = Path(media_root) / os.path.relpath(file["media_root"]["absolute"], shared)
            if not rows.exists():
                rows = Path(media_root) / os.path.relpath(os.path.dirname(file["path"]["absolute"]), shared)
        return Roots(media, rows, self.folder / "downloads")

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Row:
        part, offset = self.index[position].tolist()
        table, number = self.tables[part], self.parts[part]["file"]
        text, row, line = (table[column][offset].as_py() for column in ("sample", "row", "line"))
        file = self.files[number]
        return Row(Sample.from_json(text), self.roots[number], file["source"], row_name(file["name"], row, line))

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
        owners = np.array([part["file"] for part in self.parts])[self.index[:, 0]]
        order = np.argsort(owners, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            rows = [self[position] for position in positions[:: len(positions) // 16 + 1]]
            places = [(row.roots.file_of(m.places[0]), m.places[0]) for row in rows for m in row.sample.media]
            found = [(Path(file), place) for file, place in places if file and os.path.exists(file)]
            if not found and (gone := next((file for file, _ in places if file), None)):
                raise UserError(
                    f"{gone} is gone. If the media of {self.folder} have moved, give the new media root "
                    "(media_root=DIR, or --media-root DIR), or prepare the data again."
                )
            for file, place in found:  # a position in a changed container would give another row's picture
                if (
                    place.keys() & {"cell", "offset"}
                    and file.stat().st_size != self.files[owners[positions[0]]]["sizes"][file.name]
                ):
                    raise UserError(f"{file} has changed since {self.folder} was prepared. Prepare it again.")


if not TYPE_CHECKING:
    __getattr__ = moved.names_of(__name__)
