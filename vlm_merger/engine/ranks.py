"""This process among the others: under torchrun, under deepspeed, or alone."""

import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from vlm_merger.engine.devices import usable_gpus
from vlm_merger.errors import UserError, is_users
from vlm_merger.processes import EVERY_STOP, available_cores, die_with_parent, obey_parent

WAIT_MINUTES = 120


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
        rank, local, count = (
            int(os.environ.get(key, n)) for key, n in [("RANK", 0), ("LOCAL_RANK", 0), ("WORLD_SIZE", 1)]
        )
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        return cls(rank, count, on_node, torch.device("cuda", local) if usable_gpus() else torch.device("cpu"))

    @property
    def first(self) -> bool:
        return self.rank == 0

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
        if failure := next(filter(None, self.gather(message)), None):
            raise UserError(failure)

    @property
    def capacity(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total // self.on_node

    @property
    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    @property
    def default_workers(self) -> int:
        """On a CPU the cores are better spent on the model."""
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
