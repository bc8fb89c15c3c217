"""This machine's GPUs, and those that estimates know."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from vlm_merger.errors import UserError

GIB = 2**30
DEVICE_FILES = Path("/dev")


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
    expand_segments()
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


def expand_segments() -> None:
    """Packs of changing sizes would fragment a GPU's memory. It must be said before CUDA starts."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
