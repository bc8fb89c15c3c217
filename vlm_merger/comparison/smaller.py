"""The settings under which a model sees a set's pictures at fewer tokens, with no training."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.comparison.equal_tokens import for_set
from vlm_merger.comparison.workload import Workload
from vlm_merger.model.sizing import Resolution

Changes = dict[str, Any]  # to the fields of a Resolution
SHARES = (0.8, 0.6, 0.4, 0.25, 0.1)  # of the full tokens
SHRINKS = [twentieths / 20 for twentieths in range(21, 161)]


@dataclass
class Smaller:
    source: ModelSource
    workload: Workload
    caps: Changes  # what counts as the full size

    @property
    def resolution(self) -> Resolution:
        return replace(self.source.pixels.resolution, **self.caps)

    def tokens(self, **changes: Any) -> float:
        """Of the mean sample."""
        cost = self.workload.measure(self.source.shapes, replace(self.resolution, **changes))
        return cost["visual_tokens"] / self.workload.samples.total()

    def cap(self, pixels: int) -> Changes:
        """It raises no cap, and leaves alone what the workload has none of."""
        kinds = {shape[0] for sample in self.workload.samples for shape in sample}
        keys = [key for kind, key in (("image", "max_pixels"), ("video", "max_frame_pixels")) if kind in kinds]
        return {key: pixels for key in keys if pixels < getattr(self.resolution, key)}

    def capped(self, tokens: float) -> Changes | None:
        """The largest pictures within `tokens`, by the lowest cap that yields them."""
        if not (found := for_set(self.workload, tokens, self.source.shapes, self.resolution)):
            return None
        most, vision = self.tokens(**self.cap(found["pixel_cap"])), self.source.shapes.vision
        step = self.least_cap if self.source.shapes.tiled else (vision.patch_size * vision.spatial_merge_size) ** 2
        caps = range(step, max(step, found["pixel_cap"]) + step, step)
        return self.cap(caps[bisect_left(caps, most, key=lambda cap: self.tokens(**self.cap(cap)))])

    @property
    def least_cap(self) -> int:
        """One tile, for a model that has them."""
        return self.resolution.max_frame_pixels

    def shrunk(self, tokens: float) -> Changes | None:
        """Below one whole tile, the tile itself must shrink."""
        if not self.source.shapes.tiled or self.source.preprocessing.elastic_sizes:
            return None
        tries = (self.cap(self.least_cap) | {"shrink": self.resolution.shrink * factor} for factor in SHRINKS)
        return next((changes for changes in tries if self.tokens(**changes) <= tokens), None)

    def ladder(self, budgets: Sequence[float] = ()) -> Iterator[Changes]:
        """The full size, and then each step down that gives other tokens. `budgets` are tokens a sample."""
        yield {}
        last = self.tokens()
        for budget in sorted(budgets or [share * last for share in SHARES], reverse=True):
            if budget < last and (changes := self.capped(budget) or self.shrunk(budget)):
                last = self.tokens(**changes)
                yield changes


def in_words(changes: Changes) -> str:
    return " ".join(f"{key}={value:.10g}" for key, value in changes.items()) or "as it is"
