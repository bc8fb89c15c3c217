"""The GPUs that estimates know."""

from dataclasses import dataclass

GIB = 2**30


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
