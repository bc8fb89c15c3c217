from vlm_merger.engine.ranks import SHARED_MEMORY  # noqa: F401
from vlm_merger.training.job import Job


def disk_needed(job: Job) -> float:
    return job.disk_needed
