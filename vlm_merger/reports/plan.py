"""A plan, drawn over its picture or frames."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from torch import Tensor

from vlm_merger.data.encoding import Encoded, View, to_raster
from vlm_merger.families.encoder import Encoder
from vlm_merger.model.sizing import spread
from vlm_merger.reports.drawing import figure, save

MOST_PANELS, COLUMNS = 12, 4
TINTS = {"skipped: a patch nearby stands for it": "#0072b277", "skipped: as in an earlier frame": "#e69f0088"}
CROSS = {"marker": "x", "color": "#b0003a", "linestyle": "none", "markersize": 4}


@dataclass
class Panel:
    """Frames or tiles, each with a leading axis T, or one picture, without it."""

    pixels: Tensor  # [H,W,3]
    fates: Tensor  # [h,w] for each patch: 0 computed, 1 stood for in its frame, 2 in an earlier one
    kept: Tensor  # for each block

    def __getitem__(self, frame: int) -> "Panel":
        return Panel(self.pixels[frame], self.fates[frame], self.kept[frame])

    def stitched(self, rows: int, columns: int) -> "Panel":
        """The first tiles as one picture."""
        parts = (part[: rows * columns] for part in (self.pixels, self.fates, self.kept))
        return Panel(*(rearrange(part, "(r c) h w ... -> (r h) (c w) ...", r=rows) for part in parts))


def panels_of(sample: Encoded, views: list[View], encoder: Encoder) -> list[tuple[str, Panel]]:
    """With their titles."""
    found = []
    items = zip(sample.patches, sample.grids, sample.kinds, sample.plans, views, strict=True)
    for patches, grid, kind, plan, view in items:
        frames, height, width = grid
        order, size, patch = encoder.patch_order(kind), encoder.size_of[kind], encoder.patch
        pixels = rearrange(
            to_raster(patches, grid, order), "t h w (c f p q) -> f t (h p) (w q) c", c=3, p=patch, q=patch
        )
        is_earlier = torch.arange(len(patches)) % (height * width) + plan.offsets < 0
        fates = to_raster(((plan.offsets != 0).int() + is_earlier)[:, None], grid, order)[..., 0]
        whole = Panel(pixels[0], fates, plan.kept.view(frames, height // size, width // size))
        if kind == "video":
            shown = spread(frames, min(frames, MOST_PANELS))
            found += [(f"frame {frame * len(pixels) + 1} of {frames * len(pixels)}", whole[frame]) for frame in shown]
        elif frames == 1:
            found.append(("the picture", whole[0]))
        else:
            tiles = whole.stitched(view.height // (height * patch), view.width // (width * patch))
            found += [("the tiles", tiles), ("the whole picture, as one more tile", whole[-1])]
    return found[:MOST_PANELS]


def draw_panel(axes: Axes, panel: Panel) -> None:
    height, width, _ = panel.pixels.shape
    extent = (0, width, height, 0)
    axes.imshow(panel.pixels.numpy(), extent=extent)
    tints = ListedColormap(["none", *TINTS.values()])
    axes.imshow(panel.fates.numpy(), extent=extent, cmap=tints, vmin=0, vmax=2, interpolation="nearest")
    rows, columns = ((~panel.kept).nonzero() + 0.5).T
    axes.plot(columns * width / panel.kept.shape[1], rows * height / panel.kept.shape[0], **CROSS)  # type: ignore[arg-type]


def draw(panels: list[tuple[str, Panel]], title: str, path: Path) -> None:
    columns = min(len(panels), COLUMNS)
    rows = math.ceil(len(panels) / columns)
    side = min(8, 14 / columns)
    slope = max(min(max(len(panel.pixels) / panel.pixels.shape[1], 0.2), 1.5) for _, panel in panels)
    with figure(columns * side + 0.4, rows * (side * slope + 0.35) + 1) as drawn:
        for number, (name, panel) in enumerate(panels, 1):
            axes = drawn.add_subplot(rows, columns, number, xticks=[], yticks=[], title=name)
            axes.spines[:].set_visible(True)
            draw_panel(axes, panel)
        tints = [Patch(color=colour, label=label) for label, colour in TINTS.items()]
        cross = Line2D([], [], label="left out of the LM", **CROSS)  # type: ignore[arg-type]
        drawn.legend(handles=[*tints, cross], loc="outside lower center", ncols=3)
        drawn.suptitle(title, fontsize="medium")
    save(drawn, path)
