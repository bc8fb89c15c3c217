"""An inspection as a picture and as a table."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from torch import Tensor

from vlm_merger.data.encoding import to_raster
from vlm_merger.evaluation.inspection import Inspected
from vlm_merger.reports.drawing import figure, save
from vlm_merger.reports.tables import shown
from vlm_merger.support.tables import Table

STRONGEST = 3  # times the block's mean |α|
MOST_LINES = 32  # blocks along a side; beyond that their borders would hide the picture
PANELS = "as the model sees it", "each patch's weight α", "each block's redundancy"
COLUMNS = {
    "redundancy": "redundancy", "kept": "kept", "against_target": "against\ntarget", "correlation": "corre-\nlation",
    "correlation_alone": "alone", "blank_weight": "blank\nweight", "blank_weight_alone": "alone",
}  # fmt: skip


def draw(inspected: Inspected, title: str, size: int, path: Path) -> None:
    """One row for each merger."""
    height, width, _ = inspected.picture.shape
    panel = min(max(height / width, 0.2), 1.5) * 4
    with figure(12.4, len(inspected.mergers) * (panel + 0.1) + 1.5) as drawn:
        grid = drawn.subplots(len(inspected.mergers), 3, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for (left, middle, right), (name, weights) in zip(grid, inspected.mergers.items(), strict=True):
            left.imshow(inspected.picture.numpy(), extent=(0, width, height, 0))
            left.set_ylabel(name.replace(" (", "\n("))
            alpha = overlay(middle, inspected, weights.relative, size, cmap="RdBu_r", vmin=-STRONGEST, vmax=STRONGEST)
            redundancy = weights.redundancy.unsqueeze(-1).expand_as(weights.alpha)
            likeness = overlay(right, inspected, redundancy, size, cmap="viridis", vmin=0, vmax=1)
        for axes, name in zip(grid[0], PANELS, strict=True):
            axes.set_title(name)
        for axes in grid.flat:
            axes.spines[:].set_visible(True)
        below: dict[str, Any] = {"location": "bottom", "pad": 0.01, "panchor": False}  # leaves the rows in line
        drawn.colorbar(alpha, ax=grid[:, 1], extend="both", label="α over its block's mean |α|", **below)
        drawn.colorbar(likeness, ax=grid[:, 2], label="mean cosine between its patches", **below)
        drawn.suptitle(title)
    save(drawn, path)


def overlay(axes: Axes, inspected: Inspected, values: Tensor, size: int, **colours: Any) -> Any:
    """values [B,T], over the picture in grey."""
    height, width, _ = inspected.picture.shape
    _, rows, columns = inspected.grid
    extent = 0, width, height, 0
    axes.imshow(inspected.picture.numpy().mean(-1), cmap="gray", vmin=0, vmax=255, extent=extent)
    cells = to_raster(values.reshape(-1, 1), inspected.grid, size)[inspected.frame, ..., 0].numpy()
    image = axes.imshow(cells, alpha=0.7, extent=extent, interpolation="nearest", **colours)
    if max(rows, columns) <= MOST_LINES * size:
        side = size * width / columns
        axes.vlines([side * n for n in range(1, columns // size)], 0, height, color="#222", linewidth=0.5)
        axes.hlines([side * n for n in range(1, rows // size)], 0, width, color="#222", linewidth=0.5)
    return image


def render(measured: dict[str, Any]) -> Table:
    note = (
        "Over {blocks:,} blocks, {mixed_blocks:,} of them partly blank. A correlation below 0 says that patches like "
        "their neighbours weigh less; so does a blank weight below 1. `alone` is without the solve."
    )
    table = Table(note=note.format(**measured))
    table.add("merger", measured["mergers"])
    for key, title in COLUMNS.items():
        table.add(title, (shown(figures[key], ".2f") for figures in measured["mergers"].values()))
    return table
