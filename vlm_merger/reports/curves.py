"""A model's score at ever smaller pictures, and the smallest that keep enough of it. This is sweep.json."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, TypedDict

import numpy as np

from vlm_merger.evaluation.statistics import interval, ratio_draws, too_few
from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.results import leave_out_unreadable, read_result
from vlm_merger.reports.statistics import paired
from vlm_merger.reports.summary import Curve, Point
from vlm_merger.support.files import read_versioned

FILE, FORMAT_VERSION = "sweep.json", 1


class SweepResult(TypedDict):
    format_version: int
    metric: str
    keep: float
    agreement: bool  # whether the first model wrote references
    machines: list[str]
    warnings: list[str]
    curves: list[Curve]


def curve_of(model: str, steps: Sequence[tuple[dict[str, Any], str]], folder: Path, metric: str, keep: float) -> Curve:
    """`steps` are settings, each with its result's file in `folder`. The full size comes first."""
    arms = [Arm(file, [read_result(folder / file, metric)]) for _, file in steps]
    leave_out_unreadable([arm.results[0] for arm in arms])
    tasks = list(arms[0].results[0].tasks)
    asked = paired(arms[0], arms[0], tasks)
    if not asked:
        raise UserError("No question's media could be read at every size. Restore them, and run this again.")
    full = mean(arms[0].scores(tasks))
    points = []
    for (settings, file), arm in zip(steps, arms, strict=True):
        pair = paired(arm, arms[0], tasks) if full and arm is not arms[0] else None
        ends = interval(ratio_draws(pair.pictures, pair.weights, pair.ours[0], pair.theirs[0])) if pair else None
        score = mean(arm.scores(tasks))
        point = Point(
            settings=settings,
            visual_tokens=arm.visual_tokens or 0,
            prefill_ms=arm.prefill_ms,
            score=score,
            share=score / full if full else None,
            share_interval=ends,
            kl=arm.facts.get("kl"),
            file=file,
        )
        points.append(point)
    reason = too_few(asked.pictures, asked.weights, keep)
    if reason:
        return Curve(model=model, points=points, smallest=None, too_few=reason)
    return Curve(model=model, points=points, smallest=smallest(points, keep))


def smallest(points: Sequence[Point], keep: float) -> int | None:
    """The last point before the first whose interval reaches below `keep`. A lucky one further down does not count."""
    if not points[0]["share"]:
        return None
    for number, point in enumerate(points[1:]):
        if not point["share_interval"] or point["share_interval"][0] < keep:
            return number
    return len(points) - 1


def read_curves(folder: Path, metric: str) -> list[Curve]:
    """Of a sweep, scored again by this metric."""
    sweep = read_versioned(folder / FILE, FORMAT_VERSION, "curves", "keep")
    return [
        curve_of(curve["model"], [(p["settings"], p["file"]) for p in curve["points"]], folder, metric, sweep["keep"])
        for curve in sweep["curves"]
    ]


def score_at(curve: Curve, tokens: float) -> float | None:
    """On the line between its two nearest points. None outside them."""
    xs, ys = zip(*sorted((point["visual_tokens"], point["score"]) for point in curve["points"]), strict=True)
    return float(np.interp(tokens, xs, ys)) if xs[0] <= tokens <= xs[-1] else None
