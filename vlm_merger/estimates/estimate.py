"""What every dry run states: hours, memory, downloads and disk, and which of its inputs are assumed."""

from dataclasses import dataclass, field
from typing import TypedDict

from vlm_merger.engine.ranks import GIB, GPUS, Device, find_gpu
from vlm_merger.model.errors import UserError

ASSUMED_UTILISATION = 0.35  # the middle of the published 30 to 40% for this model family
SPEED = (
    f"The GPUs reach {ASSUMED_UTILISATION:.0%} of their peak, and never wait for data. No GPU has confirmed that, and "
    "the paper reports a little over twice the hours that we estimate for its runs."
)


@dataclass
class Unknowns:
    """What is not on this machine yet. Sizes are in GB, by name."""

    assumed: list[str] = field(default_factory=list)
    downloads: dict[str, float] = field(default_factory=dict)
    unpacked: dict[str, float] = field(default_factory=dict)

    def assume(self, statement: str) -> None:
        if statement not in self.assumed:
            self.assumed.append(statement)


class Estimate(TypedDict):
    gpu: str
    gpus: int
    gpu_memory_gib: float
    memory_gib: float  # of each GPU, at the peak
    disk_gib: float  # what the run writes
    download_gb: dict[str, float]
    total_disk_gb: float  # with the downloads
    assumed_utilisation: float
    hours: float
    gpu_hours: float
    assumed: list[str]


def gpu_named(name: str) -> Device:
    gpu = find_gpu(name)
    if gpu is None:
        raise UserError(f"Unknown GPU {name!r}. Choose from {', '.join(GPUS)}.")
    return gpu


def gpu_hours(flops: float, gpu: str) -> float:
    return flops / (gpu_named(gpu).flops * ASSUMED_UTILISATION) / 3600


def estimate_of(gpu: str, gpus: int, hours_of_one: float, memory: float, disk: float, unknowns: Unknowns) -> Estimate:
    """`memory` and `disk` are in bytes."""
    return {
        "gpu": gpu,
        "gpus": gpus,
        "gpu_memory_gib": gpu_named(gpu).memory / GIB,
        "memory_gib": memory / GIB,
        "disk_gib": disk / GIB,
        "download_gb": dict(unknowns.downloads),
        "total_disk_gb": disk / 1e9 + sum(unknowns.downloads.values()) + sum(unknowns.unpacked.values()),
        "assumed_utilisation": ASSUMED_UTILISATION,
        "hours": hours_of_one / gpus,
        "gpu_hours": hours_of_one,
        "assumed": [SPEED, *unknowns.assumed],
    }


def lines_of(found: Estimate, memory_advice: str, memory_note: str = "") -> list[str]:
    time = f"{found['hours']:,.2f} hours" if found["hours"] >= 1 / 60 else "under a minute"
    downloads = found["download_gb"]
    written = found["disk_gib"] * GIB / 1e9
    listed = "; ".join(f"{size:,g} for {name}" for name, size in downloads.items())
    lines = [
        f"Time      {time} on {found['gpus']} × {found['gpu']}: {found['gpu_hours']:,.1f} GPU-hours",
        f"Memory    {found['memory_gib']:.1f} of {found['gpu_memory_gib']:.0f} GiB per GPU{memory_note}",
    ]
    if found["memory_gib"] > found["gpu_memory_gib"]:
        lines.append(f"          That does not fit. {memory_advice}")
    return [
        *lines,
        f"Download  {sum(downloads.values()):,.1f} GB: {listed}" if downloads else "Download  nothing",
        f"Disk      {found['total_disk_gb']:,.1f} GB in all, of which the run writes {written:,.1f}",
        "These are estimates. They assume:",
        *(f"- {statement}" for statement in found["assumed"]),
    ]
