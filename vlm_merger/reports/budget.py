"""The budget as tables and as a plot. For a data set, each figure is the mean of a sample."""

import math
from pathlib import Path

from vlm_merger.estimates.budget import BudgetRow
from vlm_merger.estimates.workload import Cost
from vlm_merger.support.tables import Table


def with_prefix(value: float) -> str:
    """Such as 1.5 G."""
    power = min(6, int(math.log(max(value, 1), 1000)))
    return f"{value / 1000**power:.1f} {'KMGTPE'[power - 1]}" if power else f"{value:.0f}"


def in_bytes(value: float) -> str:
    power = min(6, int(math.log(max(value, 1), 1024)))
    return f"{value / 1024**power:.1f} {'KMGTPE'[power - 1]}iB" if power else f"{value:.0f} B"


def mean_tokens(total: int, samples: int) -> str:
    return f"{total / samples:,.1f}" if samples > 1 else f"{total:,}"


def change(saved: float) -> str:
    return f"{-saved:+.1%}".replace("-", "−") if abs(saved) >= 0.0005 else ""


def label(row: BudgetRow) -> str:
    name = f"{row['merger']} {row['size']}×{row['size']}"
    return name + " shrunk" * (row["shrink"] != 1) + " skipping" * bool(row["boldness"])


def extent(cost: Cost) -> str:
    sides = f"{cost['width']}×{cost['height']}"
    return f"{sides}×{cost['frames']}" if cost["frames"] > 1 else sides


def render(rows: list[BudgetRow]) -> Table:
    first = rows[0]
    samples = first["samples"]
    table = Table(note=f"Changes are against {label(first)}, at equal pixels.")
    if samples > 1:
        table.note += f" Means over {samples:,} samples."
    if rows[-1]["boldness"]:
        read = rows[-1]["planned_samples"]
        table.note += f" Skipping is at boldness {rows[-1]['boldness']}"
        table.note += f", and is estimated from {read:,} of the samples." if read < samples else "."
    if first.get("state_bytes"):
        state = in_bytes(first["state_bytes"] / samples)
        table.note += f" Linear attention also keeps {state} a prompt, whatever its length."
    table.add("merger", map(label, rows))
    if "width" in first:
        table.add("seen as", map(extent, rows))
    table.add("visual\ntokens", (mean_tokens(row["visual_tokens"], samples) for row in rows))
    table.add("", (change(row["tokens_saved"]) for row in rows))
    table.add("merger\nparams", (with_prefix(row["merger_parameters"]) for row in rows))
    table.add("prefill\nFLOPs", (with_prefix(row["prefill_flops"] / samples) for row in rows))
    table.add("", (change(row["flops_saved"]) for row in rows))
    table.add("KV\ncache", (in_bytes(row["kv_cache_bytes"] / samples) for row in rows))
    return table


def render_equal_tokens(rows: list[BudgetRow]) -> Table:
    first = rows[0]
    samples = first["samples"]
    rows = [row for row in rows if not row["boldness"] and (row["shrink"] == 1 or not row["equal_tokens"])]
    costs = [row["equal_tokens"] for row in rows]
    where = "" if "width" in first else " in the mean sample"
    table = Table(note=f"The most that fits {first['max_tokens']:,} tokens{where}. The cap is on one picture or frame.")
    table.add("merger", map(label, rows))
    if "width" in first:
        table.add("largest", (extent(cost) if cost else "" for cost in costs))
    table.add("pixel\ncap", (f"{cost['pixel_cap']:,}" if cost else "nothing fits" for cost in costs))
    table.add("visual\ntokens", (mean_tokens(cost["visual_tokens"], samples) if cost else "" for cost in costs))
    table.add("pixels", (with_prefix(cost["pixels"] / samples) if cost else "" for cost in costs))
    table.add("prefill\nFLOPs", (with_prefix(cost["prefill_flops"] / samples) if cost else "" for cost in costs))
    if any("frames_at_usual_size" in cost for cost in costs if cost):
        table.note += " The frames are of the size in the first table."
        table.add("or\nframes", (f"{cost['frames_at_usual_size']:,}" if cost else "" for cost in costs))
    return table


def plot(rows: list[BudgetRow], title: str, path: Path) -> None:
    from vlm_merger.reports.drawing import colour, figure, save  # the tables need no matplotlib

    panels: dict[str, list[float]] = {
        "visual tokens, at equal pixels": [row["visual_tokens"] for row in rows],
        "prefill FLOPs, at equal pixels": [row["prefill_flops"] for row in rows],
    }
    limit = rows[0]["max_tokens"]
    if limit:
        costs = [row["equal_tokens"] for row in rows]
        panels[f"pixels seen, under {limit:,} tokens"] = [cost["pixels"] if cost else 0 for cost in costs]
        panels[f"prefill FLOPs, under {limit:,} tokens"] = [cost["prefill_flops"] if cost else 0 for cost in costs]
    colours = [colour(row["size"] - 2) for row in rows]
    with figure(9, (0.9 + 0.24 * len(rows)) * len(panels) / 2 + 0.4) as drawn:
        grid = drawn.subplots(len(panels) // 2, 2, sharey=True, squeeze=False)
        for axes, (name, totals) in zip(grid.flat, panels.items(), strict=True):
            values = [total / rows[0]["samples"] for total in totals]
            bars = axes.barh(range(len(rows)), values, color=colours, tick_label=[label(row) for row in rows])
            axes.bar_label(bars, fmt=lambda value: f"{value:,.0f}" if value < 1e5 else with_prefix(value), padding=3)
            axes.set(title=name, xticks=[], xmargin=0.2, ylim=(len(rows) - 0.4, -0.6))
            axes.spines["bottom"].set_visible(False)
        drawn.suptitle(title)
    save(drawn, path)
