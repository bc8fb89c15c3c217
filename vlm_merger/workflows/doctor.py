"""`vlm-merger doctor`: tries what a long run will rely on."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from huggingface_hub import get_token, is_offline_mode, whoami

from vlm_merger.engine.launcher import on_this_node
from vlm_merger.engine.ranks import GIB, SHARED_MEMORY, Ranks, fast_dtype, leave, usable_gpus
from vlm_merger.families.qwen.linear_attention import require_sound_backward
from vlm_merger.support.locks import LEASE_SECONDS, lock_file
from vlm_merger.support.processes import available_cores, die_with_launcher
from vlm_merger.training import attention

SHARED_GB_A_RANK = 4  # the paper's second stage, with eight loaders
TIMEOUT = 90  # seconds, for the sum over the ranks
Diagnosis = tuple[Literal["ok", "warning", "failed"], str]


class Finding(NamedTuple):
    check: str
    verdict: str
    detail: str


def driver() -> Diagnosis:
    stated = f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
    if not shutil.which("nvidia-smi"):
        return "ok" if usable_gpus() else "warning", f"no nvidia-smi; {stated}"
    asked = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    versions = subprocess.run(asked, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    usable_gpus()  # raises where torch cannot use this driver
    return "ok", f"{versions[0]}; {stated}"


def devices() -> Diagnosis:
    count = usable_gpus()
    if not count:
        return "warning", f"none, so it runs on {available_cores()} CPU cores, best in {fast_dtype()}"
    free, total = zip(*map(torch.cuda.mem_get_info, range(count)), strict=True)
    found = f"{count} × {torch.cuda.get_device_name()}, with {min(free) / GIB:.0f} of {min(total) / GIB:.0f} GiB free"
    is_ready = min(free) > 0.9 * min(total) and fast_dtype() == "bfloat16"
    return "ok" if is_ready else "warning", f"{found}; {fast_dtype()}"


def kernels() -> Diagnosis:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, fast_dtype())
    names = list(dict.fromkeys([attention.choose_backend("auto", device, dtype), "sdpa"]))
    for name in names:
        attention.require_agreement(name, device, dtype)
    return "ok", f"{' and '.join(names)} against plain attention, forward and backward"


def linear_attention() -> Diagnosis:
    if not find_spec("fla"):
        return "ok", "PyTorch's, for Qwen3.5 and Qwen4. On a GPU, flash-linear-attention is faster"
    require_sound_backward()
    return "ok", "flash-linear-attention, for Qwen3.5 and Qwen4"


def collective() -> Diagnosis:
    ranks = torch.cuda.device_count() or 2
    with subprocess.Popen([*on_this_node(ranks), "-m", __name__], stderr=subprocess.PIPE, text=True) as launcher:
        try:
            _, errors = launcher.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            launcher.kill()  # the ranks die with it
            return "failed", f"{ranks} ranks did not finish one sum in {TIMEOUT} s. NCCL_DEBUG=INFO says more"
    if launcher.returncode:
        return "failed", "\n".join(errors.splitlines()[-12:])
    return "ok", f"a sum over {ranks} ranks, through {'NCCL' if torch.cuda.is_available() else 'gloo'}"


def add_up() -> None:
    """What each rank of `collective` runs."""
    die_with_launcher()
    ranks = Ranks.from_environment()
    ranks.connect()
    if ranks.total(ranks.rank + 1) != [ranks.count * (ranks.count + 1) / 2]:
        sys.exit("The sum over the ranks is wrong.")
    leave()


def shared_memory() -> Diagnosis:
    size = shutil.disk_usage(SHARED_MEMORY).total / 1e9
    wanted = SHARED_GB_A_RANK * torch.cuda.device_count()
    if size < wanted:
        advice = "Start the container with --shm-size or --ipc=host"
        return "warning", f"{size:.2f} GB, and video may need {wanted}. {advice}"
    return "ok", f"{size:.2f} GB in {SHARED_MEMORY}"


def locks(folder: Path) -> Diagnosis:
    with tempfile.TemporaryFile("w", dir=folder) as file:
        works = lock_file(file)
    free = f"{shutil.disk_usage(folder).free / 1e9:,.0f} GB are free"
    kind = "the system's" if works else f"lock files, which expire {LEASE_SECONDS} s after a run is killed,"
    return "ok", f"{kind} in {folder}, where {free}"


def login() -> Diagnosis:
    if not get_token():
        return "warning", "none. Most benchmarks need one: run `hf auth login`"
    return "ok", "a token is there, and the hub is offline" if is_offline_mode() else f"as {whoami()['name']}"


def examine(folder: Path = Path()) -> Iterator[Finding]:
    """`folder` is where the runs will go. One check's failure does not hold up the others."""
    checks: dict[str, Callable[[], Diagnosis]] = {
        "driver": driver,
        "GPUs": devices,
        "attention": kernels,
        "linear attention": linear_attention,
        "collective": collective,
        "shared memory": shared_memory,
        "locks": lambda: locks(Path(os.path.abspath(folder))),
        "hub login": login,
    }
    for name, check in checks.items():
        try:
            yield Finding(name, *check())
        except Exception as error:  # whatever a broken machine raises is the finding
            yield Finding(name, "failed", str(error))


if __name__ == "__main__":
    add_up()
