"""What a run will need: for `train --dry-run`, and for the checks before step 1. These are estimates."""

from collections import Counter
from statistics import mean
from typing import TypedDict

from vlm_merger.checkpoints.loading import merger_name
from vlm_merger.engine.devices import GIB, GPUS, find_gpu
from vlm_merger.errors import UserError
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE

ASSUMED_UTILISATION = 0.35  # the middle of the published 30 to 40% for this model family


class Forecast(TypedDict):
    merger: str
    parameters: int
    trainable_parameters: int
    steps: int
    samples: int
    surveyed_rows: int
    tokens: int
    visual_tokens: int
    supervised_tokens: int
    shortened_share: dict[str, float]  # by what the samples lose
    too_long_share: float
    gpu: str
    gpus: int
    gpu_memory_gib: float
    memory_gib: float
    recomputed_layers: int
    disk_gib: float
    assumed_utilisation: float
    hours: float


def forecast(job: Job, gpu_name: str) -> Forecast:
    if (gpu := find_gpu(gpu_name)) is None:
        raise UserError(f"Unknown GPU {gpu_name!r}. Choose from {', '.join(GPUS)}.")
    epochs, steps = divmod(job.steps, job.plan.steps_per_epoch)
    samples = epochs * len(job.store) + steps * job.config.batch_size
    surveyed = sum(len(scale.survey) for scale in job.scales)
    layouts = [layout for scale in job.scales for _, layout in scale.survey if layout]
    kept = samples * len(layouts) / surveyed
    flops = kept * mean(scale.flops(layout) for scale in job.scales for _, layout in scale.survey if layout)
    memory, recomputed = max(scale.needs(gpu.memory) for scale in job.scales)
    shortened = Counter(loss for layout in layouts for loss in layout.shortened)
    return {
        "merger": merger_name(job.source.config),
        "parameters": job.memory.parameters,
        "trainable_parameters": job.memory.trainable,
        "steps": job.steps,
        "samples": samples,
        "surveyed_rows": len(job.scales[0].survey),
        "tokens": round(kept * mean(layout.tokens for layout in layouts)),
        "visual_tokens": round(kept * mean(layout.visual for layout in layouts)),
        "supervised_tokens": round(kept * mean(layout.supervised for layout in layouts)),
        "shortened_share": {loss: rows / surveyed for loss, rows in shortened.items()},
        "too_long_share": 1 - len(layouts) / surveyed,
        "gpu": gpu_name,
        "gpus": job.ranks,
        "gpu_memory_gib": gpu.memory / GIB,
        "memory_gib": memory / GIB,
        "recomputed_layers": recomputed,
        "disk_gib": disk_needed(job) / GIB,
        "assumed_utilisation": ASSUMED_UTILISATION,
        "hours": flops / (job.ranks * gpu.flops * ASSUMED_UTILISATION) / 3600,
    }


def describe(found: Forecast) -> str:
    lost = [f"{share:.1%} lose {loss}" for loss, share in found["shortened_share"].items()]
    fits = found["memory_gib"] <= found["gpu_memory_gib"]
    time = "{hours:.2f} hours" if found["hours"] >= 1 / 60 else "under a minute"
    lines = [
        "Model     {merger}: {trainable_parameters:,} of {parameters:,} parameters train",
        "Steps     {steps:,} ({samples:,} samples)",
        "Estimates, from {surveyed_rows:,} rows:",
        "Tokens    {tokens:,}: {visual_tokens:,} visual, {supervised_tokens:,} supervised",
        "Too long  " + ", ".join([*lost, "{too_long_share:.1%} are left out"]),
        "Memory    {memory_gib:.1f} of {gpu_memory_gib:.0f} GiB per GPU, with {recomputed_layers} layers recomputed",
        *([] if fits else [f"          That does not fit. {MEMORY_ADVICE}"]),
        "Disk      {disk_gib:.1f} GiB for checkpoints",
        "Time      " + time + " on {gpus} × {gpu}, assuming {assumed_utilisation:.0%} utilisation",
    ]
    return "\n".join(lines).format(**found)


def disk_needed(job: Job) -> float:
    return job.disk_needed(job.memory.trainable)


def require_room(job: Job, capacity: int) -> None:
    job.require_disk(disk_needed(job))
    needed, _ = max(scale.needs(capacity) for scale in job.scales)
    if job.config.check_memory and needed > capacity:
        raise UserError(
            f"A rank would need about {needed / GIB:.0f} GiB of memory and has {capacity / GIB:.0f}. {MEMORY_ADVICE} "
            "To try all the same, set check_memory=false."
        )
