"""Whether a stage has the disk, the shared memory and the GPU memory that it needs, before step 1."""

import shutil
from math import ceil, prod
from pathlib import Path
from statistics import mean

from vlm_merger.engine.ranks import GIB, Ranks
from vlm_merger.model.errors import UserError
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE

SHARED_MEMORY = Path("/dev/shm")
PREFETCHED_STEPS = 2  # by each of a DataLoader's workers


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
