"""Deals the usable rows of all sources to training and held-out. docs/data.md states the rule."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vlm_merger.data.mixture import Mixture
from vlm_merger.data.sides import Hashes, hold_out
from vlm_merger.data.store import Store, hashes_in, positions_of, row_hashes, row_name
from vlm_merger.model.errors import UserError


def settings_of(mixture: Mixture) -> dict[str, Any]:
    """While these stay, preparing a folder again keeps each row on its side."""
    return {"seed": mixture.seed, "amounts": {s.label: s.amount(mixture.held_out) for s in mixture.sources}}


def holds_out(mixture: Mixture) -> bool:
    """Whether some rows must be kept apart from the others' pictures."""
    wanted = any(source.split == "held_out" or source.amount(mixture.held_out) for source in mixture.sources)
    return wanted and mixture.overlap != "allow"


@dataclass
class Earlier:
    """The whole-row hashes of the set that a folder holds already."""

    held: np.ndarray
    others: np.ndarray

    @classmethod
    def of(cls, folder: Path, mixture: Mixture) -> "Earlier | None":
        """None where there is no such set, or where the user now asks for another split."""
        with suppress(UserError):
            store = Store(folder, "held_out")
            if any(settings_of(mixture)["amounts"].values()) and has_settings(store, mixture):
                hashes = np.concatenate(list(map(row_hashes, store.tables)))
                held = positions_of(store.index, store.tables)
                return cls(hashes[held], np.delete(hashes, held))
        return None


def has_settings(held_out: Store, mixture: Mixture) -> bool:
    """Sources are known by their label, or by their position, since a path can be typed in many ways."""
    if before := held_out.manifest.get("split_by"):
        now = settings_of(mixture)
        shared = before["amounts"].keys() & now["amounts"].keys()
        alike = all(before["amounts"][label] == now["amounts"][label] for label in shared)
        same = alike if shared else [*before["amounts"].values()] == [*now["amounts"].values()]
        return same and before["seed"] == now["seed"]
    # Format 1 did not record them, so its draw is made again.
    owners = np.repeat([held_out.files[p["file"]]["source"] for p in held_out.parts], list(map(len, held_out.tables)))
    usable = np.concatenate([table["reason"].is_null().to_numpy() for table in held_out.tables])
    held = positions_of(held_out.index, held_out.tables)
    for number, (source, label) in enumerate(zip(mixture.sources, dict.fromkeys(owners), strict=False)):
        if source.amount(mixture.held_out):
            rows = np.flatnonzero(usable & (owners == label))
            drawn = source.draw(len(rows), mixture.held_out, np.random.RandomState([mixture.seed, number]))[1]
            if not np.array_equal(rows[drawn], held[owners[held] == label]):
                return False
    return True


@dataclass
class Splitter:
    """Rows are known by their position in `index`, which has the usable ones as (part, offset) pairs [rows,2]."""

    mixture: Mixture
    tables: list[pa.Table]
    files: list[str]  # of each part
    index: np.ndarray
    owners: np.ndarray  # [rows]: the source's number
    earlier: Earlier | None = None
    remarks: list[str] = field(default_factory=list)

    @cached_property
    def hashes(self) -> Hashes:
        every = Hashes.joined(list(map(hashes_in, self.tables)))
        pixel_hashes = np.concatenate([t["pixel_marks"].combine_chunks().flatten().to_numpy() for t in self.tables])
        if len(pixel_hashes) == len(every.values):
            every = every.with_copies_alike(pixel_hashes)
        return Hashes(every.values, every.counts[every.counts > 0])  # a rejected row has none

    @cached_property
    def whole_rows(self) -> np.ndarray:
        return np.concatenate(list(map(row_hashes, self.tables)))[positions_of(self.index, self.tables)]

    @cached_property
    def given(self) -> np.ndarray:
        """[rows]: whether the user holds it out, with `split: held_out`."""
        return np.array([source.split == "held_out" for source in self.mixture.sources])[self.owners]

    def held(self) -> np.ndarray:
        """[rows]: whether we hold it out."""
        mixture, held = self.mixture, np.zeros(len(self.index), bool)
        amounts = [source.amount(mixture.held_out) for source in mixture.sources]
        if not any(amounts):
            return held
        groups = self.whole_rows if mixture.overlap == "allow" else self.hashes.groups()
        trained = held.copy()
        if self.earlier:
            held = np.isin(self.whole_rows, self.earlier.held) & ~self.given
            trained = np.isin(self.whole_rows, self.earlier.others) & ~held & ~self.given
        free = ~np.isin(groups, groups[trained]) & ~self.given
        for number, (source, amount) in enumerate(zip(mixture.sources, amounts, strict=True)):
            held |= free & np.isin(groups, groups[held])
            if amount and (own := self.owners == number).any():
                added = hold_out(groups[own], amount, mixture.seed, (free & ~held)[own], held[own], source.label)
                held |= free & np.isin(groups, added)
        if self.earlier and (count := (self.hashes.among(self.hashes.of(held)) & trained).sum()):
            self.remarks.append(
                f"The earlier split is kept, in which {count:,} training rows are about a held-out picture or text. "
                "Prepared into a new folder, none would be."
            )
        return held

    def split(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each source's training rows and held-out rows."""
        held = self.held()
        left = self.overlapping(held)
        drawn = []
        for number, source in enumerate(self.mixture.sources):
            rows = np.flatnonzero(self.owners == number)
            rows = rows[np.random.RandomState([self.mixture.seed, number]).permutation(len(rows))]
            drawn.append(source.take(rows[held[rows]], rows[~(held | left)[rows]]))
        return drawn

    def overlapping(self, held: np.ndarray) -> np.ndarray:
        """[rows]: the training rows to leave out, for being about the same as a row that the user holds out."""
        if not self.given.any():
            return self.given
        rows = self.hashes.among(self.hashes.of(self.given)) & ~self.given & ~held
        if rows.any():
            first = int(np.argmax(rows))
            other = int(np.argmax(self.hashes.among(self.hashes.of(np.array([first]))) & self.given))
            fact = (
                f"{rows.sum():,} training rows have the picture or text of a held-out row, such as "
                f"{self.name(first)} and {self.name(other)}."
            )
            if self.mixture.overlap == "refuse":
                raise UserError(f"{fact} --overlap drop leaves them out of training, and --overlap allow keeps them.")
            self.remarks.append(f"{fact} They are {'left out' if self.mixture.overlap == 'drop' else 'kept'}.")
        return rows & (self.mixture.overlap == "drop")

    def name(self, position: int) -> str:
        part, offset = self.index[position].tolist()
        return row_name(self.files[part], self.tables[part]["row"][offset].as_py(), None)
