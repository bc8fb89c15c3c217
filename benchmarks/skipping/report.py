"""The tables and the figure for what `measure` wrote. Intervals are 95%, paired, from resampling the items."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from benchmarks.common import table
from vlm_merger.reports.drawing import colour, figure, marker, save

DRAWS = 4000
Item = dict[str, dict[str, Any]]  # by way
Figures = tuple[float, float, float]  # a value, and the ends of its interval


def share(items: list[Item], way: str, value: Callable[[dict[str, Any]], float]) -> Figures:
    """The way's total over that of the stock model."""
    ours, theirs = (np.array([value(item[name]) for item in items]) for name in (way, "stock"))
    draws = np.random.default_rng(0).integers(len(items), size=(DRAWS, len(items)))
    low, high = np.quantile(ours[draws].sum(1) / theirs[draws].sum(1).clip(1e-9), [0.025, 0.975])
    return ours.sum() / theirs.sum(), low, high


def seconds(row: dict[str, Any]) -> float:
    return row["seconds"]


def quality(row: dict[str, Any]) -> float:
    """The score. Where there is a description: the share of its tokens that are the stock model's choice."""
    return row["agreement"] if "agreement" in row else sum(row["scores"])


def shown(figures: Figures) -> str:
    value, low, high = (100 * figure for figure in figures)
    return f"{value:.0f}% ({low:.0f}–{high:.0f})" if low < high else f"{value:.0f}%"


def row_of(items: list[Item], way: str) -> dict[str, str]:
    own = [item[way] for item in items]
    row = {"way": way, "time": shown(share(items, way, seconds))}
    row |= {key: f"{share(items, way, lambda row, key=key: row[key])[0]:.0%}" for key in ("patches", "tokens")}
    if "kl" in own[0]:
        row |= {"same tokens": shown(share(items, way, quality)), "KL": f"{np.mean([one['kl'] for one in own]):.3f}"}
    if own[0]["scores"]:
        row["score"] = f"{100 * np.mean([score for one in own for score in one['scores']]):.1f}"
        if "kl" not in own[0]:
            row["of the stock score"] = shown(share(items, way, quality))
        pairs = [pair for item in items for pair in zip(item[way]["answers"], item["stock"]["answers"], strict=True)]
        row["same answers"] = f"{np.mean([ours == theirs for ours, theirs in pairs]):.0%}"
    return row


def draw(axes: Axes, name: str, items: list[Item]) -> None:
    for number, way in enumerate(items[0]):
        time = 100 * share(items, way, seconds)[0]
        value, low, high = (100 * figure for figure in share(items, way, quality))
        style = {"color": colour(number), "marker": marker(number), "mfc": None if "boldness" in way else "white"}
        axes.errorbar(
            time, value, [[value - low], [high - value]], label=way, linestyle="none", elinewidth=0.6, **style
        )
    axes.axhline(97, color="grey", linestyle=":", linewidth=1)
    measure = "description tokens as stock, %" if "kl" in items[0]["stock"] else "score, % of stock"
    axes.set(title=f"{len(items)} {name}", xlabel="time to the first token, % of stock", ylabel=measure, xlim=(0, 110))
    axes.legend(fontsize="x-small", loc="lower right", frameon=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/skipping"))
    folder = parser.parse_args().folder
    sets = {
        file.stem: [json.loads(line)["ways"] for line in file.read_text().splitlines()]
        for file in sorted(folder.glob("*.jsonl"))
    }
    for name, items in sets.items():
        print(f"\n{len(items)} {name}. The stock model takes {np.mean([seconds(i['stock']) for i in items]):.1f} s.")
        table([row_of(items, way) for way in items[0]])
    plotted = [name for name in ("charts", "receipts", "clips") if name in sets]
    with figure(4.2 * len(plotted), 4) as drawn:
        for axes, name in zip(drawn.subplots(1, len(plotted), squeeze=False)[0], plotted, strict=True):
            draw(axes, name, sets[name])
    save(drawn, folder / "skipping.png")


if __name__ == "__main__":
    main()
