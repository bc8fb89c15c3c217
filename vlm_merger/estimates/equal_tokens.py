"""The budget's reverse question: how much can each merger see under a number of visual tokens?"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NotRequired

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import View, view_of
from vlm_merger.data.sample import Media
from vlm_merger.estimates.workload import Cost, Workload
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution, fit

ENLARGED = 2**20  # so that a picture is always above its cap, and only its shape counts
Changes = dict[str, Any]  # to the fields of a Resolution
SHARES = (0.8, 0.6, 0.4, 0.25, 0.1)  # of the full tokens
SHRINKS = [twentieths / 20 for twentieths in range(21, 161)]


class Allowance(Cost):
    pixel_cap: int  # on one picture or frame
    frames_at_usual_size: NotRequired[int]


def largest(media: Media, tokens: int, block: int) -> tuple[int, tuple[int, int]]:
    """The largest height and width of this shape in `tokens` blocks, after the lowest pixel cap that yields them."""

    def size(cap: int) -> tuple[int, int]:
        return fit(media.height * ENLARGED, media.width * ENLARGED, block, 0, cap)

    def blocks(cap: int) -> int:
        return math.prod(size(cap)) // block**2

    caps = range(block**2, 4 * (tokens + 1) * block**2, block**2)  # both sides are rounded down, at worst to half
    most = blocks(caps[bisect_right(caps, tokens, key=blocks) - 1])
    cap = caps[bisect_left(caps, most, key=blocks)]
    return cap, size(cap)


def for_media(media: Media, tokens: int, shapes: Shapes, resolution: Resolution) -> Allowance | None:
    """A video may spend its tokens on larger frames, or on more of them."""
    patch = shapes.vision.patch_size
    block = patch * shapes.vision.spatial_merge_size
    usual = view_of(media, resolution, block)
    each = tokens // usual.grid(patch)[0]
    if not each:
        return None
    cap, size = largest(media, each, block)
    view = View(usual.frames, *size)
    used = shapes.visual_tokens([view.grid(patch)])
    found: Allowance = {
        "frames": view.frames,
        "height": view.height,
        "width": view.width,
        "pixel_cap": cap,
        "pixels": view.frames * view.height * view.width,
        "visual_tokens": used,
        "prefill_flops": shapes.flops([view.grid(patch)], used, logits=1).forward,
    }
    if media.kind == "video":
        found["frames_at_usual_size"] = FRAMES_PER_PATCH * (tokens * block**2 // (usual.height * usual.width))
    return found


def for_set(workload: Workload, tokens: float, shapes: Shapes, resolution: Resolution) -> Allowance | None:
    """The most that a sample can see in `tokens` on average, by a cap on pictures and frames. Nothing is enlarged."""

    def under(cap: int) -> Cost:
        return workload.measure(
            shapes, replace(resolution, max_pixels=cap, max_frame_pixels=min(cap, resolution.max_frame_pixels))
        )

    def total(cap: int) -> int:
        return under(cap)["visual_tokens"]

    caps = caps_to_try(shapes, resolution)
    fitting = bisect_right(caps, tokens * workload.samples.total(), key=total)
    if not fitting:
        return None
    cap = caps[fitting - 1]
    if shapes.tiled:  # further tiles along the longer side may add none to these pictures
        cap = caps[bisect_left(caps, total(cap), key=total)]
    return {"pixel_cap": cap, **under(cap)}


def caps_to_try(shapes: Shapes, resolution: Resolution) -> list[int]:
    """Whole blocks, or squares of whole tiles, since a cap just under one loses a row of them. Then the model's own."""
    if shapes.tiled:
        dot = Media("image", [], height=1, width=1)
        tile = shapes.view(dot, replace(resolution, max_pixels=1, shrink=1)).height
        most = resolution.max_pixels
        return [*(side**2 for side in range(tile, math.isqrt(most - 1) + 1, tile)), most]
    area = (shapes.vision.patch_size * shapes.vision.spatial_merge_size) ** 2
    most = max(resolution.max_pixels, resolution.max_frame_pixels)
    return [*range(area, most, area), most]


def for_tiled_video(media: Media, tokens: int, shapes: Shapes, resolution: Resolution) -> Allowance | None:
    """A frame is one tile, so only their number can change."""
    frame = shapes.view(media, replace(resolution, max_frames=1))
    frames = tokens // shapes.visual_tokens([frame.grid(shapes.vision.patch_size)])
    if not frames:
        return None
    found = Workload.of([[media]]).measure(shapes, replace(resolution, max_frames=min(frames, resolution.max_frames)))
    return {**found, "pixel_cap": frame.height * frame.width, "frames_at_usual_size": frames}


def allowance(workload: Workload, tokens: int, shapes: Shapes, resolution: Resolution) -> Allowance | None:
    """None where even the smallest pictures take more."""
    media = workload.single
    if media and not shapes.tiled:
        return for_media(media, tokens, shapes, resolution)
    if media and media.kind == "video":
        return for_tiled_video(media, tokens, shapes, resolution)
    return for_set(workload, tokens, shapes, resolution)


@dataclass
class Smaller:
    """The ways to show a model smaller pictures, and the tokens that each leaves."""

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
        kinds = {kind for sample in self.workload.samples for kind, *_ in sample}
        keys = [key for kind, key in (("image", "max_pixels"), ("video", "max_frame_pixels")) if kind in kinds]
        return {key: pixels for key in keys if pixels < getattr(self.resolution, key)}

    def capped(self, tokens: float) -> Changes | None:
        """The largest pictures within `tokens`, by the lowest cap that yields them."""
        found = for_set(self.workload, tokens, self.source.shapes, self.resolution)
        if not found:
            return None
        most = self.tokens(**self.cap(found["pixel_cap"]))
        vision = self.source.shapes.vision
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
            if budget >= last:
                continue
            changes = self.capped(budget) or self.shrunk(budget)
            if changes:
                last = self.tokens(**changes)
                yield changes


def in_words(changes: Changes) -> str:
    return " ".join(f"{key}={value:.10g}" for key, value in changes.items()) or "as it is"
