"""Every kind of attention on lm/cpu: the same search for its learning rate, then its seeds, scores and a report.

Usage: python -m benchmarks.needles OUT [key=value ...]. It takes one core a run, and the same command resumes.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks.common import CLI
from vlm_merger.cli.comparing import show
from vlm_merger.engine.run_folder import read_metrics
from vlm_merger.model.lm_summaries import KINDS
from vlm_merger.support.files import read_json, write_json
from vlm_merger.support.processes import available_cores
from vlm_merger.workflows.compare import compare

RATES, TRIAL_STEPS, TRIAL_SEED = (1.25e-3, 2.5e-3, 5e-3, 1e-2), 800, 100
OWN_RATE = 5e-3  # lm/cpu's. A short trial can choose badly, so every kind runs at this one too
SEEDS = dict.fromkeys(KINDS, (0,)) | dict.fromkeys(("attention", "ttr"), (0, 1, 2))
GAP = 96


def command(*arguments: object) -> None:
    began, environment = time.monotonic(), os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([*CLI, "lm", *map(str, arguments)], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    print(f"{time.monotonic() - began:4.0f} s  lm", *arguments, flush=True)


def main(out: Path, overrides: list[str]) -> None:
    def train(run: Path, kind: str, rate: float, *more: str) -> None:
        settings = f"out={run}", f"prepared={out / 'tokens'}", f"attention.kind={kind}", f"lr={rate}"
        command("train", "lm/cpu", *overrides, *settings, f"min_lr={rate / 20}", *more)

    def trial(kind: str, rate: float) -> float:
        train(run := out / "search" / f"{kind}-{rate:g}", kind, rate, f"steps={TRIAL_STEPS}", f"seed={TRIAL_SEED}")
        return mean(line["loss"] for line in read_metrics(run)[-TRIAL_STEPS // 10 :])

    def finish(kind: str, rate: float, seed: int) -> str:
        train(run := out / f"{kind}-{rate:g}-{seed}", kind, rate, f"seed={seed}")
        if not (result := run / "eval.json").exists():
            command("eval", run, "--out", result, "--gap", GAP)
        search = [{"lr": tried, "loss": losses[kind, tried], "chosen": tried == best[kind]} for tried in RATES]
        write_json(result, read_json(result) | {"search": search})
        return f"{kind}={result}" if rate == best[kind] else f"{kind} at {rate:g}={result}"

    with ThreadPoolExecutor(available_cores()) as pool:
        trials = list(product(KINDS, RATES))
        losses = dict(zip(trials, pool.map(lambda pair: trial(*pair), trials), strict=True))
        best = {kind: min(RATES, key=lambda rate: losses[kind, rate]) for kind in KINDS}
        runs = [(kind, rate, seed) for kind in KINDS for rate in sorted({best[kind], OWN_RATE}) for seed in SEEDS[kind]]
        results = list(pool.map(lambda run: finish(*run), runs))
    show(compare(results, out, paper=True), out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
