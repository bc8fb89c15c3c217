"""A comparison's charts. An arm has the same colour in all of them."""

from itertools import cycle
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from vlm_merger.reports.arms import Arm
from vlm_merger.reports.drawing import colour, encoded, figure, marker, short
from vlm_merger.reports.statistics import pareto_front
from vlm_merger.reports.summary import ArmSummary, Comparison, is_undecided

CostKey = Literal["visual_tokens", "prefill_ms"]
LossKey = Literal["losses", "held_out_losses"]
COSTS: dict[CostKey, str] = {"visual_tokens": "visual tokens a question", "prefill_ms": "measured prefill time, ms"}
LOSSES: dict[LossKey, str] = {"losses": "training loss", "held_out_losses": "held-out loss"}
WIDTH, LEGEND_LINE = 8.6, 0.26  # inches


def chart_files(summary: Comparison, arms: list[Arm]) -> dict[str, bytes]:
    """By file name: those that these results can make. The page holds the SVGs."""
    charts = {
        "accuracy": (accuracy(summary), [".svg", ".png", ".pdf"]),
        "prefill": (against_cost(summary, "prefill_ms"), [".svg", ".pdf"]),
        "differences": (intervals(summary), [".svg", ".pdf"]),
        "losses": (losses(arms, "losses"), [".svg", ".pdf"]),
        "held_out_losses": (losses(arms, "held_out_losses"), [".svg"]),
    }
    return {
        name + suffix: encoded(chart, suffix)
        for name, (chart, suffixes) in charts.items()
        if chart
        for suffix in suffixes
    }


def accuracy(summary: Comparison) -> Figure | None:
    return against_length(summary) if "lengths" in summary else against_cost(summary, "visual_tokens")


def label_of(arm: ArmSummary) -> str:
    """A chart travels without the report's warnings, so it says itself where an arm has no verdict."""
    if arm["difference"] and is_undecided(arm):
        return f"{short(arm['name'])} ({arm['difference']['verdict']})"
    return short(arm["name"])


def side_by_side(costs: dict[str, float], gap: float) -> dict[str, float]:
    """Moves arms of one cost apart, so that their seeds can be told apart."""
    moved = {}
    for name, cost in costs.items():
        tied = [other for other in costs if costs[other] == cost]
        moved[name] = cost + gap * (tied.index(name) - (len(tied) - 1) / 2)
    return moved


def against_cost(summary: Comparison, key: CostKey) -> Figure | None:
    costs = {arm["name"]: arm[key] or 0 for arm in summary["arms"] if arm[key]}
    if not costs:
        return None
    scores = {arm["name"]: arm["score"] for arm in summary["arms"]}
    curves = summary.get("smaller_pictures", [])
    widest = max([*costs.values(), *(point[key] or 0 for curve in curves for point in curve["points"])])
    xs = side_by_side(costs, widest * 0.016)
    with figure(WIDTH, max(4.4, LEGEND_LINE * len(scores))) as drawn:
        axes = drawn.subplots()
        for number, arm in enumerate(summary["arms"]):
            if arm[key]:
                x = xs[arm["name"]]
                seeds = [run["score"] for run in arm["runs"]]
                axes.plot([x] * len(seeds), seeds, "_-", linewidth=1, color=colour(number))
                axes.plot(x, arm["score"], marker(number), ms=7, label=label_of(arm), color=colour(number))
            else:  # as for a server
                axes.axhline(arm["score"], linewidth=1, label=f"{label_of(arm)}, cost unknown", color=colour(number))
        for curve, dashes in zip(curves, cycle(["-", ":", "-."])):
            line = [(point[key], point["score"]) for point in curve["points"] if point[key]]
            if not line:  # a sweep's is not timed as the arms are
                continue
            label = " smaller pictures, no training"
            if len(curves) > 1:
                label += f":\n{short(curve['model'])}"
            axes.plot(*zip(*line, strict=True), marker=".", linestyle=dashes, color="#999", zorder=1, label=label)
        if costs.keys() == scores.keys() and not any(map(is_undecided, summary["arms"])):
            front = pareto_front({name: (costs[name], scores[name]) for name in costs})
            corners = np.transpose(sorted((xs[name], scores[name]) for name in front))
            axes.plot(*corners, "o--", color="#444", mfc="none", ms=15, linewidth=1, zorder=1, label=" Pareto front")
        axes.set_xlabel(COSTS[key] if xs == costs else f"{COSTS[key]} (arms that tie stand side by side)")
        has_seeds = any(len(arm["runs"]) > 1 for arm in summary["arms"])
        axes.set(xlim=(0, widest * 1.12), ylabel="score (ticks mark the seeds)" if has_seeds else "score", ymargin=0.08)
        axes.grid()
        drawn.legend(loc="outside right upper")
    return drawn


def against_length(summary: Comparison) -> Figure:
    """A panel for each needle task. The tasks of a summary are named "TASK LENGTH"."""
    arms, lengths = summary["arms"], summary["lengths"]
    tasks = list(dict.fromkeys(name.rpartition(" ")[0] for name in summary["tasks"]))
    with figure(WIDTH, max(3.2, LEGEND_LINE * len(arms))) as drawn:
        panels = drawn.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
        for task, axes in zip(tasks, panels, strict=True):
            for number, arm in enumerate(arms):
                xs = np.arange(len(lengths)) + 0.4 * ((number + 0.5) / len(arms) - 0.5)  # or ties would hide each other
                ys = [arm["tasks"][f"{task} {length}"] for length in lengths]
                axes.plot(xs, ys, marker=marker(number), ms=4, lw=1, label=label_of(arm), color=colour(number))
            axes.set_xticks(range(len(lengths)), [str(n) if n % 1024 else f"{n // 1024}K" for n in lengths])
            axes.set(title=task, xlabel="tokens", ylim=(-4, 104))
            axes.grid(axis="y")
        panels[0].set_ylabel("score (mean over seeds)")
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return drawn


def intervals(summary: Comparison) -> Figure | None:
    rows = [(number, arm, arm["difference"]) for number, arm in enumerate(summary["arms"]) if arm["difference"]]
    if not rows:
        return None
    with figure(WIDTH, 1.1 + 0.32 * len(rows)) as drawn:
        axes = drawn.subplots()
        for y, (number, arm, difference) in enumerate(rows):
            color = "#999" if is_undecided(arm) else colour(number)
            axes.plot(difference["over_questions"], [y, y], lw=6, solid_capstyle="butt", alpha=0.45, color=color)
            if difference["with_seeds"]:
                axes.plot(difference["with_seeds"], [y, y], lw=1.2, color=color)
            axes.plot(difference["points"], y, "o", color=color)
        axes.axvline(0, color="#444", linewidth=1)
        axes.set_yticks(range(len(rows)), [label_of(arm) for _, arm, _ in rows])
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_xlabel(f"points against{short(summary['baseline'])} (thick: over pictures; thin: with seeds)")
        axes.grid(axis="x")
    return drawn


def losses(arms: list[Arm], key: LossKey) -> Figure | None:
    """A panel for each stage."""
    results = [result for arm in arms for result in arm.results]
    stages = sorted({n for result in results for n, stage in enumerate(result.training) if stage.get(key)})
    if not stages:
        return None
    with figure(WIDTH, max(4, LEGEND_LINE * len(arms))) as drawn:
        panels = drawn.subplots(1, len(stages), squeeze=False)[0]
        for stage, axes in zip(stages, panels, strict=True):
            draw_stage(axes, arms, stage, key)
            if stages != [0]:
                axes.set_title(f"stage {stage + 1}")
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return drawn


def draw_stage(axes: Axes, arms: list[Arm], stage: int, key: LossKey) -> None:
    for number, arm in enumerate(arms):
        curves = [result.training[stage].get(key) for result in arm.results if len(result.training) > stage]
        for seed, curve in enumerate(filter(None, curves)):
            label = None if seed else short(arm.name)
            dots = "." if len(curve) < 12 else ""
            axes.plot(*np.transpose(curve), linewidth=1, marker=dots, label=label, color=colour(number))
    axes.set(xlabel="step", ylabel=LOSSES[key], yscale="log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
    axes.grid()
