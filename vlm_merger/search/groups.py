"""A set's rows in groups that share a picture or a source: some to choose a setting on, and the rest to confirm it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

import numpy as np

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import pixel_hash
from vlm_merger.data.store import Row, Store
from vlm_merger.evaluation.scoring import asked_rows, trained_rows
from vlm_merger.evaluation.statistics import hashes_of_row, pictures_needed, pictures_of
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import digest
from vlm_merger.support.reuse import Kept, key_of

Unit = Literal["picture", "source"]
MANY_SOURCES = 10  # fewer are taken for kinds of task, and more for cameras, shops or films
LEAST_TO_CHOOSE, MOST_TO_CHOOSE = 8, 100
TIMED_TO_CHOOSE, TIMED_TO_CONFIRM = 4, 8


@dataclass(frozen=True)
class Group:
    rows: list[Row]
    is_trained_on: bool
    is_held_out: bool
    draw: str  # its place in a shuffle that follows from the content alone

    @property
    def questions(self) -> int:
        return sum(len(row.sample.answers) for row in self.rows)


def to_choose(groups: int) -> int:
    """How many of them. The confirmation needs most."""
    return min(MOST_TO_CHOOSE, max(groups // 5, min(LEAST_TO_CHOOSE, (groups + 1) // 2)))


@dataclass(frozen=True)
class Split:
    choosing: list[Group]
    confirming: list[Group]
    unit: Unit
    notes: list[str]  # on the rows that are not asked

    @property
    def groups(self) -> list[Group]:
        return self.choosing + self.confirming

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    def needed_to_confirm(self, keep: float) -> int:
        """Even if every answer stays the same. To keep it all, a setting must be shown to lead."""
        sizes = np.array([group.questions for group in self.confirming] or [1])
        return pictures_needed(sizes, max(keep, 0.5) if keep < 1 else 0.5)

    def too_few(self, keep: float) -> str | None:
        needed = self.needed_to_confirm(keep)
        if len(self.confirming) >= needed:
            return None
        total = next(groups for groups in count(needed) if groups - to_choose(groups) >= needed)
        text = (
            f"Showing that {100 * keep:g}% is kept needs at least {total:,} different {self.unit}s, of which "
            f"{needed:,} confirm the choice. Here {len(self.confirming):,} of {len(self.groups):,} do."
        )
        percents = range(99, 49, -1)
        most = next((own for own in percents if self.needed_to_confirm(own / 100) <= len(self.confirming)), None)
        if most:
            text += f" They can show at most --keep {most / 100:g}."
        if self.unit == "source":
            text += " If you will serve only these same sources, give --split-by picture."
        return text


def typical_first(groups: list[Group], count: int) -> list[Group]:
    """The first groups are timed, so they come from the middles of `count` equal ranges of size."""

    def pixels(number: int) -> int:
        return sum(media.height * media.width * media.frames for media in groups[number].rows[0].sample.media)

    by_size = sorted(range(len(groups)), key=pixels)
    typical = {by_size[(2 * part + 1) * len(groups) // (2 * count)] for part in range(count) if groups}
    return [groups[number] for number in sorted(by_size, key=lambda number: (number not in typical, number))]


def pixel_hashes(rows: Sequence[Row], kept: Kept) -> list[list[int]]:
    """So that a picture that was saved twice counts once."""
    keys = {media.content_hash: key_of("pixels", media.content_hash) for row in rows for media in row.sample.media}
    known = {content: kept[key] for content, key in keys.items() if key in kept}
    hashes = [[pixel_hash(media, row.roots, known) for media in row.sample.media] for row in rows]
    decoded = {keys[content]: pixels for content, pixels in known.items() if content not in (None, pixels)}
    kept.add({key: pixels for key, pixels in decoded.items() if key not in kept})
    return [[pixels for pixels in own if pixels] for own in hashes]


def split_of(
    stores: Sequence[Store], models: Sequence[ModelSource], limit: int, unit: Unit | None, kept: Kept
) -> Split:
    """Takes up to `limit` rows, from the first store first. No row that a model was trained on confirms anything."""
    rows: list[Row] = []
    trained, held_out, asked = [], [], 0
    for store in stores:
        found = asked_rows(store, limit - asked) if asked < limit else {}
        asked += len(found)
        found = {position: row for position, row in found.items() if row.sample.media}
        if found:
            store.require_media()
            rows += found.values()
            trained += np.any([trained_rows(model, store, list(found)) for model in models], axis=0).tolist()
            held_out += [store.split == "held_out"] * len(found)
    if not rows:
        raise UserError(f"The rows of {stores[0].folder} have no pictures or videos to make smaller.")

    unit = unit or ("source" if len({row.source for row in rows}) >= MANY_SOURCES else "picture")
    links: list[list[object]] = [
        [*hashes_of_row(row), *pixels, *([("source", row.source)] if unit == "source" else [])]
        for row, pixels in zip(rows, pixel_hashes(rows, kept), strict=True)
    ]
    members = defaultdict(list)
    for number, group in enumerate(pictures_of(links).tolist()):
        members[group].append(number)
    groups = [
        Group(
            rows=[rows[number] for number in own],
            is_trained_on=any(trained[number] for number in own),
            is_held_out=all(held_out[number] for number in own),
            draw=digest(min(str(links[number][0]) for number in own)),
        )
        for own in members.values()
    ]
    groups.sort(key=lambda group: (not group.is_trained_on, group.is_held_out, group.draw))
    first = to_choose(len(groups))
    confirming = [group for group in groups[first:] if not group.is_trained_on]

    counts = {
        f"rows are beyond --limit {limit}": sum(map(len, stores)) - asked,
        "rows have no picture or video": asked - len(rows),
        f"{unit}s have trained one of the models": len(groups) - first - len(confirming),
    }
    notes = [f"{number:,} {text}, and are not asked." for text, number in counts.items() if number]
    return Split(
        typical_first(groups[:first], TIMED_TO_CHOOSE), typical_first(confirming, TIMED_TO_CONFIRM), unit, notes
    )
