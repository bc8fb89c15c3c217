"""Media by their sizes alone, and what they cost a model."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from vlm_merger.data import limits
from vlm_merger.data.sample import Kind, Media
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution

MediaSize = tuple[Kind, int, int, int, float, float | None]  # the fields of Media that a token count depends on


class Cost(TypedDict):
    """Totals over a workload. One picture or video also has the size at which the model sees it."""

    visual_tokens: int
    frames: NotRequired[int]
    height: NotRequired[int]
    width: NotRequired[int]
    pixels: int
    prefill_flops: float


def media_of(size: MediaSize) -> Media:
    kind, height, width, frames, fps, rate = size
    return Media(kind, [], height=height, width=width, frames=frames, fps=fps, rate=rate)


@dataclass(frozen=True)
class Workload:
    """How often each list of media stands in a sample."""

    samples: Counter[tuple[MediaSize, ...]]

    @classmethod
    def of(cls, samples: Iterable[Sequence[Media]]) -> "Workload":
        return cls(
            Counter(tuple((m.kind, m.height, m.width, m.frames, m.fps, m.rate) for m in media) for media in samples)
        )

    @property
    def single(self) -> Media | None:
        """The picture or video, if it is all there is."""
        first = next(iter(self.samples), ())
        return media_of(first[0]) if self.samples.total() == len(first) == 1 else None

    @property
    def media(self) -> list[Media]:
        """Of each different sample."""
        return [media_of(size) for sample in self.samples for size in sample]

    @property
    def has_media(self) -> bool:
        return any(self.samples)

    def measure(self, shapes: Shapes, resolution: Resolution) -> Cost:
        """Totals. The prefill covers the ViT, the mergers and the LM on the visual tokens."""
        patch = shapes.vision.patch_size
        tokens, pixels, flops = 0, 0, 0.0
        for sample, count in self.samples.items():
            views = [shapes.view(media_of(size), resolution) for size in sample]
            grids = [view.grid(patch) for view in views]
            tokens += count * shapes.visual_tokens(grids)
            pixels += count * sum(view.frames * view.height * view.width for view in views)
            flops += count * shapes.flops(grids, shapes.visual_tokens(grids), logits=bool(grids)).forward
        cost = Cost(visual_tokens=tokens, pixels=pixels, prefill_flops=flops)
        if self.single:
            view = shapes.view(self.single, resolution)
            cost["frames"], cost["height"], cost["width"] = view.frames, view.height, view.width
        return cost


def parse_size(text: str, kind: Kind, fps: float) -> Media:
    """WxH, or WxHxFRAMES for a video at `fps`."""
    form = "WxH, such as 1152x1152" if kind == "image" else "WxHxFRAMES, such as 1920x1080x64"
    pieces = re.split(r"\s*[xX×]\s*", text.strip())
    numbers = [int(piece) if re.fullmatch(r"[0-9]{1,9}", piece) else 0 for piece in pieces]
    if len(numbers) != (2 if kind == "image" else 3) or 0 in numbers:
        raise UserError(f"--{kind} takes {form}, not {text!r}.")
    width, height, frames = [*numbers, 1][:3]
    if width * height > limits.MAX_PIXELS:
        raise UserError(f"{width}×{height} is over the limit of {limits.MAX_PIXELS:,} pixels.")
    return Media(kind, [], height=height, width=width, frames=frames, fps=fps)
