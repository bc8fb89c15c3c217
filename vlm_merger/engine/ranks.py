"""This process among the others, and its device: under torchrun, under deepspeed, or alone."""

import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from vlm_merger.model.errors import UserError, is_users
from vlm_merger.support.processes import EVERY_STOP, available_cores, die_with_parent, obey_parent
from vlm_merger.support.terminal import log

GIB = 2**30
DEVICE_FILES = Path("/dev")
SHARED_MEMORY = Path("/dev/shm")
WAIT_MINUTES = 120


@dataclass(frozen=True)
class Device:
    memory: int
    flops: float  # the maker's figure for dense bfloat16


# Matched against a device's name in this order.
GPUS = {
    "H100 PCIe": Device(80 * GIB, 756e12),
    "H100 NVL": Device(93 * GIB, 835e12),
    "H100": Device(80 * GIB, 989e12),
    "H200": Device(140 * GIB, 989e12),
    "B200": Device(179 * GIB, 2250e12),
    "A100 40GB": Device(40 * GIB, 312e12),
    "A100": Device(80 * GIB, 312e12),
    "L40S": Device(45 * GIB, 362e12),
    "RTX 4090": Device(24 * GIB, 165e12),
}


def find_gpu(name: str) -> Device | None:
    return next((gpu for key, gpu in GPUS.items() if all(word in name.upper() for word in key.upper().split())), None)


def usable_gpus() -> int:
    """Makes them ready for shapes that keep changing. GPUs that torch cannot use are refused, not passed over."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Packs of changing sizes would fragment a GPU's memory. This must be set before CUDA starts.
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if not torch.cuda.is_available():
        if any(DEVICE_FILES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built for CPUs only"
            raise UserError(
                f"This machine has NVIDIA GPUs, but torch {torch.__version__}, which {built}, cannot use them. "
                "CUDA 13 needs driver 580 or later: upgrade the driver, or install a torch that is built for yours. "
                "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
            )
        return 0
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for every new shape, in 40 ms or more
    return torch.cuda.device_count()


def longest_wait() -> timedelta:
    """For another rank, which may be downloading and assembling a model, or writing to a slow disk."""
    return timedelta(minutes=float(os.environ.get("VLM_MERGER_WAIT_MINUTES", WAIT_MINUTES)))


def fast_dtype() -> str:
    """Without hardware for it, bfloat16 is far slower than float32."""
    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    on_node: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> "Ranks":
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            count=int(os.environ.get("WORLD_SIZE", 1)),
            on_node=int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1),
            device=torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if usable_gpus() else torch.device("cpu"),
        )

    @property
    def first(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        """Prints it once, however many ranks there are."""
        if self.first:
            log.print(message)

    def connect(self) -> None:
        if dist.is_initialized():
            return
        if "RANK" not in os.environ:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
            os.environ.update(address, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=longest_wait())

    def total(self, *values: Any) -> list[float]:
        """Each number summed over the ranks."""
        numbers = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        if self.count > 1:
            dist.all_reduce(numbers)
        return numbers.tolist()

    def mean(self, *values: Any) -> list[float]:
        return [total / self.count for total in self.total(*values)]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks at the end, and gives all of them the first user's error that any of them met."""
        message = None
        try:
            yield
        except Exception as error:
            if not is_users(error):
                raise
            message = str(error)
        for failure in self.gather(message):
            if failure:
                raise UserError(failure)

    @property
    def capacity(self) -> int:
        """This rank's memory, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total // self.on_node

    @property
    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def loader_workers(self, wanted: int | None) -> int:
        """By default none on a CPU, where the cores are better spent on the model."""
        if wanted is not None:
            return wanted
        return min(8, max(1, available_cores() // self.on_node - 1)) if self.device.type == "cuda" else 0


def ignore_stops() -> None:
    for stop in EVERY_STOP:
        signal.signal(stop, signal.SIG_IGN)


def leave() -> None:
    """For the exit after a success, which a late signal or a live process group could turn into a failure."""
    ignore_stops()
    if dist.is_initialized():
        dist.destroy_process_group()


def start_worker(number: int) -> None:
    """Schedulers signal every process of a job, and a worker that died would take the step with it."""
    ignore_stops()
    obey_parent()
    die_with_parent()
