"""What a run will need: for `train --dry-run`, and for the checks before step 1. These are estimates."""

import shutil
from collections import Counter
from math import ceil, prod
from pathlib import Path
from statistics import mean

from vlm_merger.checkpoints.loading import merger_name
from vlm_merger.engine.devices import GIB
from vlm_merger.engine.ranks import Ranks
from vlm_merger.errors import UserError
from vlm_merger.planning.bill import Estimate, Unknowns, estimate_of, gpu_hours, gpu_named, lines_of
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE

SHARED_MEMORY = Path("/dev/shm")
PREFETCHED_STEPS = 2  # by each of a DataLoader's workers


class Forecast(Estimate):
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
    recomputed_layers: int


def forecast(job: Job, gpu_name: str, unknowns: Unknowns | None = None, extra_disk: float = 0) -> Forecast:
    gpu = gpu_named(gpu_name)
    epochs, steps = divmod(job.steps, job.plan.steps_per_epoch)
    samples = epochs * len(job.store) + steps * job.config.batch_size
    surveyed = sum(len(scale.survey) for scale in job.scales)
    layouts = [layout for scale in job.scales for _, layout in scale.survey if layout]
    kept = samples * len(layouts) / surveyed
    flops = kept * mean(scale.flops(layout) for scale in job.scales for _, layout in scale.survey if layout)
    memory, recomputed = max(scale.needs(gpu.memory) for scale in job.scales)
    disk = extra_disk + disk_needed(job) + job.memory.model_bytes * (not isinstance(job.config.model, str))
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
        "recomputed_layers": recomputed,
        **estimate_of(gpu_name, job.ranks, gpu_hours(flops, gpu_name), memory, disk, unknowns or Unknowns()),
    }


def describe(found: Forecast) -> str:
    lost = [f"{share:.1%} lose {loss}" for loss, share in found["shortened_share"].items()]
    lines = [
        "Model     {merger}: {trainable_parameters:,} of {parameters:,} parameters train",
        "Steps     {steps:,} ({samples:,} samples)",
        "Tokens    {tokens:,}: {visual_tokens:,} visual, {supervised_tokens:,} supervised, by {surveyed_rows:,} rows",
        "Too long  " + ", ".join([*lost, "{too_long_share:.1%} are left out"]),
    ]
    recomputed = f", with {found['recomputed_layers']} layers recomputed"
    return "\n".join([*(line.format(**found) for line in lines), *lines_of(found, MEMORY_ADVICE, recomputed)])


def disk_needed(job: Job) -> float:
    return job.disk_needed(job.memory.trainable)


def require_room(job: Job, capacity: int) -> None:
    job.require_disk(disk_needed(job))
    require_shared_memory(job, Ranks.from_environment())
    needed, _ = max(scale.needs(capacity) for scale in job.scales)
    if job.config.check_memory and needed > capacity:
        raise UserError(
            f"A rank would need about {needed / GIB:.0f} GiB of memory and has {capacity / GIB:.0f}. {MEMORY_ADVICE} "
            "To try all the same, set check_memory=false."
        )


def require_shared_memory(job: Job, ranks: Ranks) -> None:
    """The loaders hand their packs over through it, and one that finds it full dies, maybe hours into the run."""
    workers = ranks.default_workers if job.config.workers is None else job.config.workers
    if not workers or not SHARED_MEMORY.is_dir():
        return
    scale = job.scales[0]
    patches = mean(sum(map(prod, layout.grids)) for _, layout in scale.survey if layout)
    sample = patches * 3 * scale.encoder.frames_per_patch * scale.encoder.patch**2
    waiting = min(job.steps, workers * PREFETCHED_STEPS + 1) * ceil(job.config.batch_size / ranks.count)
    if (needed := ranks.on_node * waiting * sample) > (total := shutil.disk_usage(SHARED_MEMORY).total):
        raise UserError(
            f"The loaders need about {needed / 1e9:.2f} GB in {SHARED_MEMORY}, which has {total / 1e9:.2f}. Start the "
            "container with --shm-size or --ipc=host, or lower workers; workers=0 needs none."
        )
