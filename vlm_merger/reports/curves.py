"""A model's score at ever smaller pictures. These are the `curves` of sweep.json, and all that its format 1 needs."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.results import leave_out_unreadable, read_result
from vlm_merger.reports.statistics import paired
from vlm_merger.reports.summary import Curve, Point
from vlm_merger.support.files import read_versioned

FILE, FORMAT_VERSION = "sweep.json", 2


def curve_of(model: str, steps: Sequence[tuple[dict[str, Any], str]], folder: Path, metric: str) -> Curve:
    """`steps` are settings, each with its result's file in `folder`. The full size comes first."""
    arms = [Arm(file, [read_result(folder / file, metric)]) for _, file in steps]
    leave_out_unreadable([arm.results[0] for arm in arms])
    tasks = list(arms[0].results[0].tasks)
    if not paired(arms[0], arms[0], tasks):
        raise UserError("No question's media could be read at every size. Restore them, and run this again.")
    points = [
        Point(
            settings=settings,
            visual_tokens=arm.visual_tokens or 0,
            prefill_ms=arm.prefill_ms,
            score=mean(arm.scores(tasks)),
            file=file,
        )
        for (settings, file), arm in zip(steps, arms, strict=True)
    ]
    return Curve(model=model, points=points)


def read_curves(folder: Path, metric: str) -> list[Curve]:
    """Of a sweep, scored again by this metric."""
    sweep = read_versioned(folder / FILE, FORMAT_VERSION, "curves")
    return [
        curve_of(curve["model"], [(point["settings"], point["file"]) for point in curve["points"]], folder, metric)
        for curve in sweep["curves"]
    ]


def score_at(curve: Curve, tokens: float) -> float | None:
    """On the line between its two nearest points. None outside them."""
    xs, ys = zip(*sorted((point["visual_tokens"], point["score"]) for point in curve["points"]), strict=True)
    return float(np.interp(tokens, xs, ys)) if xs[0] <= tokens <= xs[-1] else None
