"""`sweep --dry-run`: the rows, the sizes to search and the time, with no weights loaded and nothing left on disk."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from vlm_merger.estimates.equal_tokens import in_words
from vlm_merger.evaluation.answering import LazyModel
from vlm_merger.search.asking import duration
from vlm_merger.search.candidates import boldness_levels, sizes_of
from vlm_merger.support.tables import Table
from vlm_merger.workflows.sweep import Inputs, Sweep

PASSES = 3
EFFICIENCY = 0.5  # an assumption: the model's rate, against that of one large product of matrices


def flops_a_second(lazy: LazyModel) -> float:
    side = 1024 if lazy.device == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=lazy.dtype, device=lazy.device)

    def seconds() -> float:
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # it waits for the device
        return time.perf_counter() - began

    return EFFICIENCY * 2 * side**3 / min(seconds() for _ in range(3))


def forecast(settings: Sweep) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(settings, Path(scratch))
        lines, workload = inputs.describe_rows(), inputs.workload
    rows, totals = workload.samples.total(), []
    for model in inputs.models:
        sizes = sizes_of(model, workload, settings.visual_tokens)
        costs = [workload.measure(model.source.shapes, replace(model.encoder.resolution, **size)) for size in sizes]
        totals.append(costs[0]["prefill_flops"])
        table = Table()
        table.add(model.source.name, map(in_words, sizes))
        table.add("visual tokens", (f"{cost['visual_tokens'] / rows:,.0f}" for cost in costs))
        table.add("FLOPs", (f"{cost['prefill_flops'] / totals[0]:.0%}" for cost in costs))
        lines += ["", table.plain()]
        if len(boldness_levels(model)) > 1:
            lines.append("Each of these may also skip repeats. What that saves depends on the pixels.")
    seconds = totals[0] / flops_a_second(inputs.models[0].lazy)
    return [
        *lines,
        "",
        f"One pass of the full model over the {rows:,} rows takes {totals[0] / 1e12:,.3g} TFLOPs to the first tokens. "
        f"A sweep takes up to about {PASSES} passes, which we estimate at {duration(PASSES * seconds)} on "
        f"{inputs.machine}. Reading the files and writing the answers come on top.",
    ]
