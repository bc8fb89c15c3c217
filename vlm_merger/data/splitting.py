"""Which of the usable rows are trained on, and which are held out. docs/data.md states the rule."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlm_merger.data.hashes import Hashes
from vlm_merger.data.mixture import Mixture, Source
from vlm_merger.data.sample import Split
from vlm_merger.data.store import Indices, ScannedPart, Store, hashes_in, positions_of, row_hashes, row_name
from vlm_merger.model.errors import UserError


def uniform(hashes: np.ndarray, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each, by SplitMix64's mixing."""
    x = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return (x ^ x >> np.uint64(31)) / 2.0**64


def hold_out(
    groups: np.ndarray, amount: float, seed: int, free: np.ndarray, held: np.ndarray, label: str
) -> np.ndarray:
    """The groups of a source [rows] to add to its `held` rows, from among its `free` ones."""
    candidates, sizes = np.unique(groups[free], return_counts=True)
    draws = uniform(candidates, seed)
    order = np.argsort(draws)
    if amount < 1:
        taken = max(int((draws < amount).sum()), 0 if held.any() else 1)
    else:
        rows_before = held.sum() + np.cumsum(sizes[order]) - sizes[order]
        taken = int((rows_before < math.ceil(amount)).sum())
    if amount >= len(groups) or held.sum() + sizes[order[:taken]].sum() == len(groups):
        raise UserError(
            f"{label} has {len(groups):,} usable rows about {len(np.unique(groups)):,} different pictures or texts, "
            f"too few to hold out {amount:g}. With --overlap allow, rows about one picture may fall on both sides."
        )
    return candidates[order[:taken]]


def rows_in(share: float, rows: int) -> int:
    return math.ceil(round(share * rows, 6))


def shuffled(rows: np.ndarray, seed: int, source: int) -> np.ndarray:
    return rows[np.random.RandomState([seed, source]).permutation(len(rows))]


def picked(source: Source, rows: np.ndarray) -> np.ndarray:
    """Its `count` or `share` of some rows, which are in random order."""
    wanted = rows_in(source.share or 1, len(rows)) if source.count is None else source.count
    if wanted > len(rows) and source.exact:
        raise UserError(
            f"{source.label} has {len(rows):,} usable rows, and its count is {wanted:,}. To take the rows that there "
            "are, give the source `exact: false`. For a part of the paper's data, run data_prep/rehearsal.sh."
        )
    ranked = {"random": rows, "first": np.sort(rows), "end": np.sort(rows)[::-1]}[source.pick]
    return np.sort(ranked[:wanted])


def settings_of(mixture: Mixture) -> dict[str, Any]:
    """While these stay, preparing a folder again keeps each row on its side."""
    amounts = {source.label: mixture.amount_held_out(source) for source in mixture.sources}
    return {"seed": mixture.seed, "amounts": amounts}


@dataclass
class EarlierSplit:
    """The whole-row hashes of the set that a folder holds already."""

    held: np.ndarray
    others: np.ndarray

    @classmethod
    def of(cls, folder: Path, mixture: Mixture) -> "EarlierSplit | None":
        """None where there is no such set, or where the user now asks for another split."""
        with suppress(UserError):
            store = Store(folder, "held_out")
            if has_settings(store, mixture):
                hashes = row_hashes(store.tables)
                held = positions_of(store.index, store.tables)
                return cls(hashes[held], np.delete(hashes, held))
        return None


def has_settings(held_out: Store, mixture: Mixture) -> bool:
    """Sources are known by their label, or by their position, since a path can be typed in many ways."""
    if "split_by" not in held_out.manifest:
        return was_drawn_in_format_1(held_out, mixture)
    if held_out.manifest["split_by"]["seed"] != mixture.seed:
        return False
    before = held_out.manifest["split_by"]["amounts"]
    now = settings_of(mixture)["amounts"]
    shared = before.keys() & now.keys()
    if shared:
        return all(before[label] == now[label] for label in shared)
    return list(before.values()) == list(now.values())


def was_drawn_in_format_1(held_out: Store, mixture: Mixture) -> bool:
    """That format did not record the settings, so its draw is made again."""
    labels = [held_out.files[part["file"]]["source"] for part in held_out.parts]
    owners = np.repeat(labels, list(map(len, held_out.tables)))
    usable = pa.concat_tables(held_out.tables)["reason"].is_null().to_numpy()
    held = positions_of(held_out.index, held_out.tables)
    for number, (source, label) in enumerate(zip(mixture.sources, dict.fromkeys(labels), strict=False)):
        amount = mixture.amount_held_out(source)
        rows = shuffled(np.flatnonzero(usable & (owners == label)), mixture.seed, number)
        drawn = rows[: rows_in(amount, len(rows)) if amount < 1 else math.ceil(amount)]
        if amount and not np.array_equal(np.sort(drawn), held[owners[held] == label]):
            return False
    return True


class Splitter:
    """Its arrays have an entry for each usable row."""

    def __init__(self, mixture: Mixture, parts: list[ScannedPart], out: Path) -> None:
        self.mixture, self.parts, self.out = mixture, parts, out
        self.remarks: list[str] = []
        self.tables = [part.table for part in parts]
        joined = pa.concat_tables(self.tables)
        self.is_usable = joined["reason"].is_null().to_numpy()  # of all rows
        lengths = list(map(len, self.tables))
        every_row = np.repeat(np.arange(len(parts)), lengths), np.concatenate(list(map(np.arange, lengths)))
        self.index = np.stack(every_row, axis=1)[self.is_usable].astype(np.int32)
        self.owners = np.array([part.source for part in parts])[self.index[:, 0]]  # each row's source
        self.states_split = joined["split"].is_valid().to_numpy()[self.is_usable]
        self.states_held_out = pc.equal(joined["split"], "held_out").fill_null(False).to_numpy()[self.is_usable]
        in_held_out_source = np.array([source.split == "held_out" for source in mixture.sources])[self.owners]
        self.given = in_held_out_source | self.states_held_out  # held out by the user, and not by us

    @cached_property
    def hashes(self) -> Hashes:
        hashes = hashes_in(self.tables)
        pixel_hashes = hashes_in(self.tables, "pixel_marks").values
        if len(pixel_hashes) == len(hashes.values):
            hashes = hashes.merged_by(pixel_hashes)
        return Hashes(hashes.values, hashes.counts[self.is_usable])  # a rejected row has none

    @cached_property
    def whole_rows(self) -> np.ndarray:
        return row_hashes(self.tables)[self.is_usable]

    def split(self) -> Indices:
        held = self.held()
        dropped = self.overlapping(held)
        sides: dict[Split, list[np.ndarray]] = {"train": [], "held_out": []}
        for number, source in enumerate(self.mixture.sources):
            rows = shuffled(np.flatnonzero(self.owners == number), self.mixture.seed, number)
            if source.split == "held_out":
                sides["held_out"] += [picked(source, rows)]
            else:
                sides["held_out"] += [np.sort(rows[(held | self.given)[rows]])]
                sides["train"] += [picked(source, rows[~(held | self.given | dropped)[rows]])]
        splits = {name: self.index[np.concatenate([np.arange(0), *rows])] for name, rows in sides.items()}
        if self.mixture.shuffle:
            order = np.random.RandomState(self.mixture.seed).permutation(len(splits["train"]))
            splits["train"] = splits["train"][order]
        return splits

    def held(self) -> np.ndarray:
        """Whether we hold it out."""
        mixture = self.mixture
        amounts = list(map(mixture.amount_held_out, mixture.sources))
        held = np.zeros(len(self.index), bool)
        if not any(amounts):
            return held
        trained = np.zeros_like(held)
        earlier = EarlierSplit.of(self.out, mixture)
        if earlier:
            held = np.isin(self.whole_rows, earlier.held) & ~self.given
            trained = np.isin(self.whole_rows, earlier.others) & ~held & ~self.given
        groups = self.whole_rows if mixture.overlap == "allow" else self.hashes.groups()
        free = ~np.isin(groups, groups[trained]) & ~self.given
        for number, (source, amount) in enumerate(zip(mixture.sources, amounts, strict=True)):
            held |= free & np.isin(groups, groups[held])
            own = self.owners == number
            if amount and own.any():
                so_far = held | self.given
                added = hold_out(groups[own], amount, mixture.seed, (free & ~held)[own], so_far[own], source.label)
                held |= free & np.isin(groups, added)
        count = (self.about_the_same_as(held) & trained).sum() if earlier else 0
        if count:
            self.remarks.append(
                f"The earlier split is kept, in which {count:,} training rows are about a held-out picture or text. "
                "Prepared into a new folder, none would be."
            )
        return held

    def overlapping(self, held: np.ndarray) -> np.ndarray:
        """The training rows to leave out, for being about the same as a row that the user holds out."""
        if not self.given.any():
            return self.given
        rows = self.about_the_same_as(self.given) & ~self.given & ~held
        if not rows.any():
            return rows
        first = np.flatnonzero(rows)[:1]
        other = np.flatnonzero(self.about_the_same_as(first) & self.given)
        fact = (
            f"{rows.sum():,} training rows have the picture or text of a held-out row, such as "
            f"{self.name(first[0])} and {self.name(other[0])}."
        )
        if self.mixture.overlap == "drop":
            self.remarks.append(f"{fact} They are left out.")
            return rows
        if self.mixture.overlap == "refuse" and not self.were_exported_together(rows):
            raise UserError(f"{fact} --overlap drop leaves them out of training, and --overlap allow keeps them.")
        self.remarks.append(f"{fact} They are kept.")
        return np.zeros_like(rows)

    def were_exported_together(self, overlapping: np.ndarray) -> bool:
        """With the held-out rows that they overlap. The user then allowed it for the set that they came from."""
        for number in np.unique(self.owners[overlapping]):
            own = self.owners == number
            if (overlapping & own & self.about_the_same_as(self.given & ~own)).any():
                return False
        return bool(self.states_split[overlapping].all())

    def about_the_same_as(self, rows: np.ndarray) -> np.ndarray:
        return self.hashes.among(self.hashes.of(rows))

    def name(self, position: int) -> str:
        part, offset = self.index[position].tolist()
        return row_name(self.parts[part].file_name, self.tables[part]["row"][offset].as_py(), None)
