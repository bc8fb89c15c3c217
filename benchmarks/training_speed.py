"""One epoch over the same samples on the CPU: against other trainers, and TTR+conv 3×3 against MLP 2×2.

Usage: python -m benchmarks.training_speed (mergers | profile | rivals [PYTHON_OF_MS_SWIFT])
The 4B shapes are divided by the variables NARROWER (4) and SHALLOWER (6).
"""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import torch

from benchmarks.common import CLI, measured, scaled_4b, scratch, table, write_mix, write_stock
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.engine.run_folder import read_metrics
from vlm_merger.training.config import load_config
from vlm_merger.training.train import train

ROWS, BATCH = 24, 8
SHAPES = scaled_4b(narrower=int(os.environ.get("NARROWER", 4)), shallower=int(os.environ.get("SHALLOWER", 6)))
STAGES = ("stage1", "stage2")
USEFUL = re.compile(r"::(add|b|badd)?b?mm_?$|attention|convolution")
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": torch.get_num_threads(), "THP_MEM_ALLOC_ENABLE": 1}


def keys(model: Path, data: Path, out: Path) -> list[str]:
    settings = f"model={model}", f"data={data}", f"out={out}", f"batch_size={BATCH}", "dtype=float32"
    return [
        *settings,
        "image.max_pixels=1000000",
        "video.max_frame_pixels=1000000",
        "checkpoint_layers=0",
        "pack_tokens=640",
    ]


def ours(stage: str, model: Path, data: Path, *changes: str) -> dict[str, float]:
    with scratch() as out:
        _, memory = measured(*CLI, "train", stage, *keys(model, data, out), *changes, **ENVIRONMENT)
        lines = read_metrics(out)
    totals = {key: sum(line[key] for line in lines) for key in ("seconds", "tokens", "visual_tokens")}
    return totals | {"memory": memory, "flops": sum(line["tflops"] * line["seconds"] for line in lines)}


def rival(python: str, name: str, stage: str, model: Path, data: Path, micro_batch: int) -> dict[str, float]:
    caps = {
        "IMAGE_MIN_TOKEN_NUM": 1,
        "VIDEO_MIN_TOKEN_NUM": 1,
        "FPS_MAX_FRAMES": 64,
        "FORCE_QWENVL_VIDEO_READER": "decord",
    }
    with scratch() as out:
        arguments = name, model, data / "rows.jsonl", stage, micro_batch, BATCH, out
        _, memory = measured(
            python, Path(__file__).with_name("baseline_runner.py"), *arguments, HF_HUB_OFFLINE=1, **caps, **ENVIRONMENT
        )
        return json.loads((out / "result.json").read_text()) | {"memory": memory}


def rivals(folder: Path, data: Path, swift: str | None = None) -> None:
    pythons = {"trainer": sys.executable} | ({"swift": swift} if swift else {})
    for stage in STAGES:
        found = {"ours": ours(stage, folder / "stock", data)}
        for name, python in pythons.items():
            for size, label in [(4, "padded batches of 4"), (1, "one sample at a time")]:
                found[f"{name}, {label}"] = rival(python, name, stage, folder / "stock", data, size)
        table([
            {
                stage: name,
                "tokens": f"{result['tokens']:,}",
                "samples a second": f"{ROWS / result['seconds']:.2f}",
                "ours is": f"{result['seconds'] / found['ours']['seconds']:.2f}×",
                "peak GB": f"{result['memory']:.2f}",
            }
            for name, result in found.items()
        ])  # fmt: skip


def mergers(folder: Path, data: Path) -> None:
    assemble(Assembly(vision=str(folder / "stock")), folder / "ttr")
    rows = []
    for stage in STAGES:
        mlp, ttr = (ours(stage, folder / name, data, "batch_size=24", "epochs=2") for name in ("stock", "ttr"))
        ratios = {f"{key}, TTR / MLP": f"{ttr[key] / mlp[key]:.2f}" for key in ("seconds", "flops", "tokens")}
        times = {"MLP, s": f"{mlp['seconds']:.1f}", "TTR, s": f"{ttr['seconds']:.1f}"}
        rows.append({"stage": stage, **times, **ratios, "visual share": f"{mlp['visual_tokens'] / mlp['tokens']:.0%}"})
    table(rows)


def profile(folder: Path, data: Path) -> None:
    """Each operator's own time, as a share of the steps' whole time, which includes decoding and Python."""
    for stage in STAGES:
        with scratch() as out, torch.profiler.profile() as profiler:
            train(load_config(stage, keys(folder / "stock", data, out)))
            seconds = sum(line["seconds"] for line in read_metrics(out))
        shares = Counter({event.key: event.self_cpu_time_total / 1e6 / seconds for event in profiler.key_averages()})
        useful = sum(shares.pop(name) for name in list(shares) if USEFUL.search(name))
        parts = [("matrix products and attention", useful), *shares.most_common(12)]
        table([{stage: name, "share of a step": f"{share:.1%}"} for name, share in parts])


if __name__ == "__main__":
    with scratch() as work:
        write_stock(work / "stock", SHAPES, torch.float32)
        {"rivals": rivals, "mergers": mergers, "profile": profile}[sys.argv[1]](
            work, write_mix(work / "data", ROWS), *sys.argv[2:]
        )
