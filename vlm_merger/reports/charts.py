"""A comparison's charts. An arm has the same colour in all of them."""

from itertools import cycle
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from vlm_merger.reports.arms import Arm
from vlm_merger.reports.drawing import COLOURS, encoded, figure
from vlm_merger.reports.statistics import pareto_front
from vlm_merger.reports.summary import Comparison, is_undecidable

Cost = Literal["visual_tokens", "prefill_ms"]
COSTS: dict[Cost, str] = {"visual_tokens": "visual tokens a question", "prefill_ms": "measured prefill time, ms"}
Losses = Literal["losses", "held_out_losses"]
LOSSES: dict[Losses, str] = {"losses": "training loss", "held_out_losses": "held-out loss"}
MARKERS = "osD^vP"


def style(place: int) -> dict[str, Any]:
    return {"color": COLOURS[place % len(COLOURS)]}


def short(name: str) -> str:
    """Also keeps a leading underscore from hiding a legend's entry."""
    return " " + (name if len(name) <= 36 else f"{name[:17]}…{name[-18:]}")


def side_by_side(costs: dict[str, float], gap: float) -> dict[str, float]:
    """Moves arms of one cost apart, so that their seeds can be told apart."""
    ties = {cost: [name for name in costs if costs[name] == cost] for cost in costs.values()}
    return {name: cost + gap * (ties[cost].index(name) - (len(ties[cost]) - 1) / 2) for name, cost in costs.items()}


def against_cost(summary: Comparison, cost: Cost, suffix: str = ".svg") -> bytes | None:
    arms = [(place, arm) for place, arm in enumerate(summary["arms"]) if arm[cost]]
    if not arms:
        return None
    points = {arm["name"]: (arm[cost] or 0, arm["score"]) for _, arm in arms}
    curves = summary.get("smaller_pictures", [])
    front = pareto_front(points)
    widest = max([x for x, _ in points.values()] + [p[cost] or 0 for curve in curves for p in curve["points"]])
    with figure(8.6, max(4.4, 0.26 * len(arms))) as drawn:
        axes, drawn_at = drawn.subplots(), side_by_side({name: x for name, (x, _) in points.items()}, widest * 0.016)
        nudged = any(drawn_at[name] != x for name, (x, _) in points.items())
        for place, arm in arms:
            x, seeds = drawn_at[arm["name"]], [run["score"] for run in arm["runs"]]
            axes.plot([x] * len(seeds), seeds, "_-", linewidth=1, **style(place))
            axes.plot(x, arm["score"], MARKERS[place % len(MARKERS)], ms=7, label=short(arm["name"]), **style(place))
        for curve, dashes in zip(curves, cycle(["-", ":", "-."])):
            line = [(point[cost], point["score"]) for point in curve["points"] if point[cost]]
            label = " smaller pictures, no training" + f":\n{short(curve['model'])}" * (len(curves) > 1)
            axes.plot(*zip(*line, strict=True), marker=".", linestyle=dashes, color="#999", zorder=1, label=label)
        xs, ys = zip(*sorted((drawn_at[name], points[name][1]) for name in front), strict=True)
        if not is_undecidable(summary["arms"]):
            axes.plot(xs, ys, "o--", color="#444", mfc="none", ms=15, linewidth=1, zorder=1, label=" Pareto front")
        axes.set(xlabel=COSTS[cost] + " (arms that tie stand side by side)" * nudged, xlim=(0, widest * 1.12))
        axes.set(ylabel="score (ticks mark the seeds)")
        axes.margins(y=0.08)
        axes.grid()
        drawn.legend(loc="outside right upper")
        return encoded(drawn, suffix)


def against_length(summary: Comparison, suffix: str = ".svg") -> bytes | None:
    """A panel for each needle task. The tasks of a summary are named "TASK LENGTH"."""
    if not (lengths := summary.get("lengths")):
        return None
    tasks = list(dict.fromkeys(name.rpartition(" ")[0] for name in summary["tasks"]))
    with figure(8.6, max(3.2, 0.26 * len(summary["arms"]))) as drawn:
        panels = drawn.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
        for task, axes in zip(tasks, panels, strict=True):
            for place, arm in enumerate(summary["arms"]):
                nudged = np.arange(len(lengths)) + 0.4 * ((place + 0.5) / len(summary["arms"]) - 0.5)  # or ties hide
                scores, marker = [arm["tasks"][f"{task} {n}"] for n in lengths], MARKERS[place % len(MARKERS)]
                axes.plot(nudged, scores, marker + "-", ms=4, linewidth=1, label=short(arm["name"]), **style(place))
            axes.set_xticks(range(len(lengths)), [str(n) if n % 1024 else f"{n // 1024}K" for n in lengths])
            axes.set(title=task, xlabel="tokens", ylim=(-4, 104))
            axes.grid(axis="y")
        panels[0].set_ylabel("score (mean over seeds)")
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        return encoded(drawn, suffix)


def intervals(summary: Comparison, suffix: str = ".svg") -> bytes | None:
    arms = [(place, arm["name"], arm["difference"]) for place, arm in enumerate(summary["arms"]) if arm["difference"]]
    if not arms:
        return None
    with figure(8.6, 1.1 + 0.32 * len(arms)) as drawn:
        axes = drawn.subplots()
        for row, (place, _, found) in enumerate(arms):
            axes.hlines(
                row, found["over_questions"][0], found["over_questions"][1], linewidth=6, alpha=0.45, **style(place)
            )
            if found["with_seeds"]:
                axes.hlines(row, found["with_seeds"][0], found["with_seeds"][1], linewidth=1.2, **style(place))
            axes.plot(found["points"], row, "o", **style(place))
        axes.axvline(0, color="#444", linewidth=1)
        axes.set_yticks(range(len(arms)), [short(name) for _, name, _ in arms])
        axes.set(ylim=(len(arms) - 0.4, -0.6))
        axes.set(xlabel=f"points against{short(summary['baseline'])} (thick: over pictures; thin: with seeds)")
        axes.grid(axis="x")
        return encoded(drawn, suffix)


def losses(arms: list[Arm], kind: Losses = "losses", suffix: str = ".svg") -> bytes | None:
    results = [result for arm in arms for result in arm.results]
    numbers = sorted({n for result in results for n, stage in enumerate(result.training) if stage.get(kind)})
    if not numbers:
        return None
    with figure(8.6, max(4, 0.26 * len(arms))) as drawn:
        panels = drawn.subplots(1, len(numbers), squeeze=False)[0]
        for number, axes in zip(numbers, panels, strict=True):
            draw_stage(axes, arms, number, kind)
            axes.set_title(f"stage {number + 1}" * (numbers != [0]))
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        return encoded(drawn, suffix)


def draw_stage(axes: Axes, arms: list[Arm], number: int, kind: Losses = "losses") -> None:
    for place, arm in enumerate(arms):
        curves = [result.training[number].get(kind) for result in arm.results if len(result.training) > number]
        for seed, curve in enumerate(filter(None, curves)):
            label, marker = None if seed else short(arm.name), "." if len(curve) < 12 else ""
            axes.plot(*np.transpose(curve), linewidth=1, marker=marker, label=label, **style(place))
    axes.set(xlabel="step", ylabel=LOSSES[kind], yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
    axes.grid()
