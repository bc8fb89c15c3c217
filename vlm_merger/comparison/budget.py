"""What each merger makes of the same pixels. No weights are read."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from vlm_merger.costs import Shapes
from vlm_merger.data import limits
from vlm_merger.data.grids import view_of
from vlm_merger.data.sample import Kind, Media
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import Resolution

PAPER_KINDS = ("mlp", "ttr", "ttr_conv")
Shape = tuple[Kind, int, int, int, float]  # kind, height, width, frames and rate: what a token count depends on


@dataclass(frozen=True)
class Workload:
    """How often each list of media stands in a sample."""

    samples: Counter[tuple[Shape, ...]]

    @classmethod
    def of(cls, samples: Iterable[Sequence[Media]]) -> "Workload":
        return cls(Counter(tuple((m.kind, m.height, m.width, m.frames, m.fps) for m in media) for media in samples))


def parse_size(text: str, kind: Kind, fps: float) -> Media:
    """WxH, or WxHxFRAMES for a video at `fps`."""
    form = "WxH, such as 1152x1152" if kind == "image" else "WxHxFRAMES, such as 1920x1080x64"
    numbers = [
        int(piece) if re.fullmatch(r"[0-9]{1,9}", piece) else 0 for piece in re.split(r"\s*[xX×]\s*", text.strip())
    ]
    if len(numbers) != (2 if kind == "image" else 3) or 0 in numbers:
        raise ValueError(f"--{kind} takes {form}, not {text!r}.")
    width, height, frames = [*numbers, 1][:3]
    if width * height > limits.MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {limits.MAX_PIXELS:,} pixels.")
    return Media(kind, [], height=height, width=width, frames=frames, fps=fps)


def arms(model: Shapes, sizes: Sequence[int]) -> list[Shapes]:
    """MLP 2×2, the paper's mergers at each size, and the model's own in the place of its namesake."""
    found = {(kind, size): model.with_merger(MergerSpec(kind), size) for size in sizes for kind in PAPER_KINDS}
    own = {(model.merger.kind, model.vision.spatial_merge_size): model}
    return list(({("mlp", 2): model.with_merger(MergerSpec("mlp"), 2)} | found | own).values())


def measure(workload: Workload, shapes: Shapes, resolution: Resolution) -> dict[str, Any]:
    """Totals over the workload. The prefill covers the ViT, the mergers and the LM on the visual tokens."""
    patch, size = shapes.vision.patch_size, shapes.vision.spatial_merge_size
    tokens, flops, views = 0, 0.0, []
    for sample, count in workload.samples.items():
        views = [view_of(Media(kind, [], False, *rest), resolution, patch * size) for kind, *rest in sample]  # type: ignore[arg-type]
        grids = [view.grid(patch) for view in views]
        tokens += count * shapes.visual_tokens(grids)
        flops += count * shapes.flops(grids, shapes.visual_tokens(grids), logits=bool(grids)).forward
    alone = workload.samples.total() == 1 and len(views) == 1
    return {
        "merger": shapes.merger.kind.rpartition(":")[2],
        "size": size,
        "visual_tokens": tokens,
        "samples": workload.samples.total(),
        **(vars(views[0]) if alone else {}),
        "merger_parameters": shapes.merger_parameters,
        "prefill_flops": flops,
        "kv_cache_bytes": tokens * shapes.kv_bytes_per_token,
    }


def budget(
    workload: Workload,
    model: Shapes,
    resolution: Resolution,
    sizes: Sequence[int] = (2, 3, 4),
) -> list[dict[str, Any]]:
    rows = [measure(workload, shapes, resolution) for shapes in arms(model, sizes)]
    if not rows[0]["visual_tokens"]:
        raise ValueError("There are no pictures or videos to count.")
    for row in rows:
        row["tokens_saved"] = 1 - row["visual_tokens"] / rows[0]["visual_tokens"]
        row["flops_saved"] = 1 - row["prefill_flops"] / rows[0]["prefill_flops"]
    return rows


def metric(value: float, unit: str = "", base: int = 1000) -> str:
    power = min(6, int(math.log(max(value, 1), base)))
    value, prefix = value / base**power, " KMGTPE"[power].strip()
    return f"{value:.{1 if prefix else 0}f} {prefix}{'i' * bool(prefix and base == 1024)}{unit}".strip()


def change(saved: float) -> str:
    return f"{-saved:+.1%}".replace("-", "−") if abs(saved) >= 0.0005 else ""


def render(rows: list[dict[str, Any]]) -> Table:
    """For a data set, the mean of a sample."""
    samples, sized = rows[0]["samples"], "width" in rows[0]
    caption = "Changes are against mlp 2×2, at equal pixels." + (f" Means over {samples:,} samples." * (samples > 1))
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), caption=caption, caption_justify="left")
    table.add_column("merger", no_wrap=True)
    for title in [*["seen as"] * sized, "visual\ntokens", "", "merger\nparams", "prefill\nFLOPs", "", "KV\ncache"]:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        seen = [f"{row['width']}×{row['height']}" + f"×{row['frames']}" * (row["frames"] > 1)] if sized else []
        table.add_row(
            f"{row['merger']} {row['size']}×{row['size']}",
            *seen,
            f"{row['visual_tokens'] / samples:,.{int(samples > 1)}f}",
            change(row["tokens_saved"]),
            metric(row["merger_parameters"]),
            metric(row["prefill_flops"] / samples),
            change(row["flops_saved"]),
            metric(row["kv_cache_bytes"] / samples, "B", 1024),
        )
    return table
