"""The budget as tables and as a plot."""

import math
from pathlib import Path

from rich.table import Table

from vlm_merger.estimates.budget import BudgetRow
from vlm_merger.estimates.workload import Cost


def metric(value: float, unit: str = "", base: int = 1000) -> str:
    power = min(6, int(math.log(max(value, 1), base)))
    value, prefix = value / base**power, " KMGTPE"[power].strip()
    return f"{value:.{1 if prefix else 0}f} {prefix}{'i' * bool(prefix and base == 1024)}{unit}".strip()


def change(saved: float) -> str:
    return f"{-saved:+.1%}".replace("-", "−") if abs(saved) >= 0.0005 else ""


def label(row: BudgetRow) -> str:
    return f"{row['merger']} {row['size']}×{row['size']}" + " shrunk" * (row["shrink"] != 1)


def extent(view: Cost) -> str:
    return f"{view['width']}×{view['height']}" + f"×{view['frames']}" * (view["frames"] > 1)


def new_table(titles: list[str], caption: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), caption=caption, caption_justify="left")
    table.add_column("merger", no_wrap=True)
    for title in titles:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def render(rows: list[BudgetRow]) -> Table:
    """For a data set, the mean of a sample."""
    samples, sized = rows[0]["samples"], "width" in rows[0]
    caption = f"Changes are against {label(rows[0])}, at equal pixels." + f" Means over {samples:,} samples." * (
        samples > 1
    )
    if state := rows[0].get("state_bytes"):
        caption += f" Linear attention also keeps {metric(state / samples, 'B', 1024)} a prompt, whatever its length."
    titles = [*["seen as"] * sized, "visual\ntokens", "", "merger\nparams", "prefill\nFLOPs", "", "KV\ncache"]
    table = new_table(titles, caption)
    for row in rows:
        table.add_row(
            label(row),
            *([extent(row)] if sized else []),
            f"{row['visual_tokens'] / samples:,.{int(samples > 1)}f}",
            change(row["tokens_saved"]),
            metric(row["merger_parameters"]),
            metric(row["prefill_flops"] / samples),
            change(row["flops_saved"]),
            metric(row["kv_cache_bytes"] / samples, "B", 1024),
        )
    return table


def render_equal_tokens(rows: list[BudgetRow]) -> Table:
    samples, sized, limit = rows[0]["samples"], "width" in rows[0], rows[0]["max_tokens"]
    video = any("frames_at_usual_size" in (row["equal_tokens"] or {}) for row in rows)
    caption = f"The most that fits {limit:,} tokens" + " in the mean sample" * (not sized)
    caption += ". The cap is on one picture or frame." + " The frames are of the size in the first table." * video
    titles = [*["largest"] * sized, "pixel\ncap", "visual\ntokens", "pixels", "prefill\nFLOPs", *["or\nframes"] * video]
    table = new_table(titles, caption)
    for row in rows:
        if not (found := row["equal_tokens"]):
            table.add_row(label(row), "nothing fits")
        elif row["shrink"] == 1:
            table.add_row(
                label(row),
                *([extent(found)] if sized else []),
                f"{found['pixel_cap']:,}",
                f"{found['visual_tokens'] / samples:,.{int(samples > 1)}f}",
                metric(found["pixels"] / samples),
                metric(found["prefill_flops"] / samples),
                *([f"{found['frames_at_usual_size']:,}"] if video else []),
            )
    return table


def plot(rows: list[BudgetRow], title: str, path: Path) -> None:
    from vlm_merger.reports.drawing import COLOURS, figure, save

    panels: dict[str, list[float]] = {
        "visual tokens, at equal pixels": [row["visual_tokens"] for row in rows],
        "prefill FLOPs, at equal pixels": [row["prefill_flops"] for row in rows],
    }
    if limit := rows[0]["max_tokens"]:
        fitting = [row["equal_tokens"] or Cost(visual_tokens=0, pixels=0, prefill_flops=0) for row in rows]
        panels[f"pixels seen, under {limit:,} tokens"] = [cost["pixels"] for cost in fitting]
        panels[f"prefill FLOPs, under {limit:,} tokens"] = [cost["prefill_flops"] for cost in fitting]
    with figure(9, (0.9 + 0.24 * len(rows)) * len(panels) / 2 + 0.4) as drawn:
        grid = drawn.subplots(len(panels) // 2, 2, sharey=True, squeeze=False)
        for axes, (name, totals) in zip(grid.flat, panels.items(), strict=True):
            values = [total / rows[0]["samples"] for total in totals]
            colours = [COLOURS[row["size"] - 2] for row in rows]
            bars = axes.barh(range(len(rows)), values, color=colours, tick_label=[label(row) for row in rows])
            axes.bar_label(bars, [f"{value:,.0f}" if value < 1e5 else metric(value) for value in values], padding=3)
            axes.set(title=name, xticks=[], xmargin=0.2, ylim=(len(rows) - 0.4, -0.6))
            axes.spines["bottom"].set_visible(False)
        drawn.suptitle(title)
        save(drawn, path)
