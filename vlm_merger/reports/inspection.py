"""An inspection as a picture and as a table."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from rich.table import Table
from torch import Tensor

from vlm_merger.data.encoding import to_raster
from vlm_merger.evaluation.inspection import Inspected
from vlm_merger.reports.drawing import figure, save
from vlm_merger.reports.tables import shown

STRONGEST = 3  # times the block's mean |α|
MOST_LINES = 32  # blocks along a side; beyond that their borders would hide the picture


def draw(seen: Inspected, title: str, size: int, path: Path) -> None:
    """One row for each merger."""
    height, width, _ = seen.picture.shape
    panel = min(max(height / width, 0.2), 1.5) * 4
    with figure(12.4, len(seen.mergers) * (panel + 0.1) + 1.5) as drawn:
        grid = drawn.subplots(len(seen.mergers), 3, squeeze=False)
        for (plain, left, right), (place, weights) in zip(grid, seen.mergers.items(), strict=True):
            plain.imshow(seen.picture.numpy(), extent=(0, width, height, 0))
            plain.set_ylabel(place.replace(" (", "\n("))
            alpha = overlay(left, seen, weights.relative, size, cmap="RdBu_r", vmin=-STRONGEST, vmax=STRONGEST)
            redundancy = weights.redundancy.unsqueeze(-1).expand_as(weights.alpha)
            alike = overlay(right, seen, redundancy, size, cmap="viridis", vmin=0, vmax=1)
        for axes, name in zip(
            grid[0], ["as the model sees it", "each patch's weight α", "each block's redundancy"], strict=True
        ):
            axes.set_title(name)
        below: dict[str, Any] = {"location": "bottom", "pad": 0.01, "panchor": False}  # leaves the rows in line
        drawn.colorbar(alpha, ax=grid[:, 1], extend="both", label="α over its block's mean |α|", **below)
        drawn.colorbar(alike, ax=grid[:, 2], label="mean cosine between its patches", **below)
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(True)
        drawn.suptitle(title)
        save(drawn, path)


def overlay(axes: Axes, seen: Inspected, values: Tensor, size: int, **colours: Any) -> Any:
    """values [B,T], over the picture in grey."""
    (height, width, _), (_, rows, columns) = seen.picture.shape, seen.grid
    extent = 0, width, height, 0
    axes.imshow(seen.picture.numpy().mean(-1), cmap="gray", vmin=0, vmax=255, extent=extent)
    cells = to_raster(values.reshape(-1, 1), seen.grid, size)[seen.frame, ..., 0].numpy()
    image = axes.imshow(cells, alpha=0.7, extent=extent, interpolation="nearest", **colours)
    if max(rows, columns) <= MOST_LINES * size:
        side = size * width / columns
        axes.vlines([side * n for n in range(1, columns // size)], 0, height, color="#222", linewidth=0.5)
        axes.hlines([side * n for n in range(1, rows // size)], 0, width, color="#222", linewidth=0.5)
    return image


def render(found: dict[str, Any]) -> Table:
    caption = (
        "Over {blocks:,} blocks, {mixed_blocks:,} of them partly blank. A correlation below 0 says that patches like "
        "their neighbours weigh less; so does a blank weight below 1. `alone` is without the solve."
    ).format(**found)
    table = Table("merger", box=None, pad_edge=False, padding=(0, 1, 0, 0), caption=caption, caption_justify="left")
    for title in ("redun-\ndancy", "kept", "against\ntarget", "corre-\nlation", "alone", "blank\nweight", "alone"):
        table.add_column(title, justify="right")
    for place, figures in found["mergers"].items():
        table.add_row(place, *(shown(value, ".2f") for value in figures.values()))
    return table
