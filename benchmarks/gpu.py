"""Everything that needs a GPU, with no network: the GPU tests, the operator, both stages at the 4B shapes, and
sparse attention at the 345M shapes. Serving too, if the variable VLLM names an environment with vLLM.

Without a GPU it rehearses the training on small models.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import torch

from benchmarks import operator_speed, serving, sparse_attention
from benchmarks.common import DEVICE, best_times, measured, scaled_4b, scratch, table, write_mix, write_stock
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.engine.loss import HeadLoss
from vlm_merger.engine.ranks import fast_dtype
from vlm_merger.engine.run_folder import read_metrics

ROOT = Path(__file__).parents[1]
GPUS, STEPS, WARM_UP = torch.cuda.device_count(), 6, 2


def losses() -> None:
    """Our chunked loss against Liger's, where that is installed."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    head = torch.nn.Linear(2560, 151_936, bias=False, device=DEVICE, dtype=torch.bfloat16)
    hidden = torch.randn(4096, 2560, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(151_936, (4096,), device=DEVICE)
    works = {
        "ours": lambda: HeadLoss(head)(hidden, targets, 1 / 4096).backward(),
        "Liger": lambda: LigerFusedLinearCrossEntropyLoss()(head.weight, hidden, targets).backward(),
    }
    table([{f"{name}, ms": f"{seconds * 1e3:.0f}" for name, seconds in best_times(works, repeats=3).items()}])


def stages(folder: Path) -> None:
    shapes = scaled_4b(1, 1) if GPUS else scaled_4b(8, 6)
    if GPUS == 1 and torch.cuda.get_device_properties(0).total_memory < 120e9:
        print("Adam's states for 36 layers do not fit one such GPU, so the LM has 18.")
        shapes = replace(shapes, text=replace(shapes.text, num_hidden_layers=18))
    write_stock(folder / "stock", shapes, torch.bfloat16)
    assemble(Assembly(vision=str(folder / "stock")), folder / "model")
    if GPUS:
        torch.cuda.empty_cache()
    rows = []
    for stage, per_rank, scale in [("stage1", 16, 1), ("stage2", 8, 2 if GPUS else 1)]:  # the paper's share of a rank
        data = write_mix(folder / f"{stage}-data", per_rank * max(GPUS, 3), scale, only_images=stage == "stage1")
        settings = f"model={folder / 'model'}", f"data={data}", f"out={folder / stage}", f"steps={STEPS}"
        settings += (f"dtype={fast_dtype()}",)
        caps = "image.max_pixels=2000000", "video.max_frame_pixels=786432", f"batch_size={per_rank * max(GPUS, 1)}"
        measured(ROOT / "train/launch.sh", stage, *settings, *caps, PYTHON=sys.executable)
        rows.append({"stage": stage} | speeds(folder / stage))
    table(rows)


def language_models(folder: Path) -> None:
    """On generated prose, so with a small vocabulary."""
    rows, config = [], "lm/345m" if GPUS else "lm/tiny"
    for kind in sparse_attention.KINDS:
        settings = f"attention.kind={kind}", f"out={folder / kind}", f"steps={STEPS}", f"batch_size={2 * max(GPUS, 1)}"
        offline = "data=generated", "tokenizer=null", f"prepared={folder / 'tokens'}"
        measured(ROOT / "train/launch.sh", "lm", config, *settings, *offline, PYTHON=sys.executable)
        rows.append({config: kind} | speeds(folder / kind))
    table(rows)


def speeds(run: Path) -> dict[str, str]:
    lines = read_metrics(run)[WARM_UP:]
    keys = "tokens_per_second", "tflops", "mfu", "data_wait", "recomputed_layers", "peak_memory_gib"
    return {key: f"{mean(line[key] for line in lines):.3g}" for key in keys if lines[0].get(key) is not None}


def main() -> None:
    began, failed = time.monotonic(), False
    if GPUS:
        print(f"{GPUS} × {torch.cuda.get_device_name()}, torch {torch.__version__}")
        failed = bool(subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=ROOT).returncode)
        operator_speed.main()
        sparse_attention.main()
        if find_spec("liger_kernel"):
            losses()
        if os.environ.get("VLLM"):
            serving.main()
    else:
        print("There is no GPU: this is a rehearsal, and its figures say nothing about one.")
    with scratch() as folder:
        stages(folder)
        language_models(folder)
    print(f"{time.monotonic() - began:.0f} seconds")
    sys.exit("Some GPU tests failed." if failed else 0)


if __name__ == "__main__":
    main()
