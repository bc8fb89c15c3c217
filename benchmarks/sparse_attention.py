"""One layer of the 345M model, sparse against full sdpa attention: prefill, decoding and memory by length."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch

from benchmarks.common import DEVICE, best_times, table
from vlm_merger.engine.ranks import fast_dtype
from vlm_merger.model.lm_attention import AttentionMemory, Growing, SparseAttention
from vlm_merger.model.lm_summaries import AttentionSpec

LENGTHS = 4096, 8192, 16_384, 32_768
KINDS = "full", "ttr_conv"
MIB = 2**20


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that PyTorch's allocator holds during `work`, beyond what it held before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def decode(layer: SparseAttention, tokens: torch.Tensor, memory: AttentionMemory) -> None:
    for token in tokens.split(1, dim=1):
        layer(token, memory)


def cache_bytes(memory: AttentionMemory) -> int:
    return sum(part.all.nbytes for part in vars(memory).values() if isinstance(part, Growing))


def both(values: dict[str, float], form: str) -> str:
    return " / ".join(format(values[kind], form) for kind in KINDS)


@torch.inference_mode()
def measure(length: int, dtype: torch.dtype) -> dict[str, str]:
    layers = {kind: SparseAttention(AttentionSpec(kind)).to(DEVICE, dtype) for kind in KINDS}
    spec, memories = AttentionSpec(), {kind: AttentionMemory() for kind in KINDS}
    x = torch.randn(1, length, spec.width, device=DEVICE, dtype=dtype)
    peaks = {kind: peak_bytes(partial(layers[kind], x, memories[kind])) / MIB for kind in KINDS}
    caches = {kind: cache_bytes(memories[kind]) / MIB for kind in KINDS}
    prefill = best_times({kind: partial(layers[kind], x) for kind in KINDS}, repeats=3)
    # A whole block of tokens, so that its summary counts.
    steps = {kind: partial(decode, layers[kind], x[:, : spec.block], memories[kind]) for kind in KINDS}
    decoding = {kind: 1e3 * seconds / spec.block for kind, seconds in best_times(steps, repeats=5).items()}
    step_peaks = {kind: peak_bytes(steps[kind]) / MIB for kind in KINDS}
    return {
        "tokens": f"{length // 1024}K",
        "prefill, s": both(prefill, ".3g"),
        "prefill speed-up": f"{prefill['full'] / prefill['ttr_conv']:.2f}×",
        "decoding, ms": both(decoding, ".2f"),
        "decoding speed-up": f"{decoding['full'] / decoding['ttr_conv']:.2f}×",
        "prefill peak, MiB": both(peaks, ".0f"),
        "cache, MiB": both(caches, ".1f"),
        "decoding peak, MiB": both(step_peaks, ".1f"),
    }


def main(dtype: str | None = None) -> None:
    torch.manual_seed(0)
    dtype = dtype or fast_dtype()
    print(f"{DEVICE.type}, {torch.get_num_threads()} threads, {dtype}. Each pair is full / sparse.")
    table([measure(length, getattr(torch, dtype)) for length in LENGTHS])


if __name__ == "__main__":
    main(*sys.argv[1:])
