"""TTR+conv, forward and backward, against the direct form. d = 1024, about 20,000 patches in mixed grids, bf16."""

from functools import partial

import torch

from benchmarks.common import DEVICE, best_times, table
from vlm_merger import build_compressor

# Whole blocks at sizes 2, 3 and 4.
GRIDS = [(1, 48, 48), (1, 24, 36), (4, 24, 24), (1, 60, 48), (1, 36, 24), (8, 12, 24), (1, 36, 60), (1, 12, 12)]
GRIDS += [(1, 48, 36), (2, 24, 36), (1, 24, 72), (1, 24, 36)]
BURST = 20 if DEVICE.type == "cuda" else 1  # a single GPU call is too short to time


def compare(size: int) -> list[dict[str, object]]:
    compressor = build_compressor("ttr_conv", 1024, size).to(DEVICE, torch.bfloat16)
    grid = torch.tensor(GRIDS, device=DEVICE)
    compressor.value_conv_weight.data += 0.1 * torch.randn_like(compressor.value_conv_weight)
    x = torch.randn(int(grid.prod(-1).sum()), 1024, device=DEVICE).bfloat16().requires_grad_()
    upstream, shared = torch.randn_like(x[:: size**2]), compressor.shared_inputs(grid, len(x))

    def both_ways(kernel: str, repeats: int = 1) -> torch.Tensor:
        compressor.kernel = kernel
        for _ in range(repeats):
            gradients = torch.autograd.grad(compressor(x, grid, **shared), [x, *compressor.parameters()], upstream)
        return gradients[0]

    def kept(kernel: str) -> float:
        saved: dict[int, torch.Tensor] = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.setdefault(t.data_ptr(), t), t)[1], lambda t: t):
            both_ways(kernel)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved.values()}
        return sum(storages.values()) / x.nbytes

    kernels = ["reference", "fused", "triton"] if DEVICE.type == "cuda" else ["reference", "fused"]
    copy, expected = torch.empty_like(x), both_ways("reference").float()
    works = {kernel: partial(both_ways, kernel, BURST) for kernel in kernels}
    times = best_times(works | {"copy": lambda: [copy.copy_(x.detach()) for _ in range(BURST)]}, repeats=5)
    moving = times["copy"] * 1.5  # x is read twice and its gradient written once; a copy moves it twice
    return [
        {
            "block": f"{size}×{size}",
            "kernel": kernel,
            "ms": f"{times[kernel] / BURST * 1e3:.2f}",
            "speed-up": f"{times['reference'] / times[kernel]:.1f}×",
            "× time to move the bytes": f"{times[kernel] / moving:.1f}",
            "kept, × input": f"{kept(kernel):.2f}",
            "∂x against reference": f"{(both_ways(kernel) - expected).norm() / expected.norm():.0e}",
        }
        for kernel in kernels
    ]


def main() -> None:
    print(f"{sum(t * h * w for t, h, w in GRIDS):,} patches on {DEVICE.type}, {torch.get_num_threads()} threads")
    table([row for size in (2, 3, 4) for row in compare(size)])


if __name__ == "__main__":
    main()
