"""Kills a run at random moments, starts it again each time, and compares it with an unbroken one.

Usage: python -m benchmarks.kills [KILLS [RANKS]]
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.common import measured, scratch, table, write_mix
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.runs import find_checkpoint
from vlm_merger.checkpoints.tiny import write_random_qwen3_vl
from vlm_merger.engine.run_folder import read_metrics


def modified_since(file: Path, moment: float) -> bool:
    return file.exists() and file.stat().st_mtime > moment


def main(folder: Path, kills: int = 20, ranks: int = 1) -> None:
    write_random_qwen3_vl(folder / "stock")
    assemble(Assembly(vision=str(folder / "stock"), max_pixels=20_000), folder / "model")
    settings = f"model={folder / 'model'}", f"data={write_mix(folder / 'data', 22)}", "batch_size=4", "lr=1e-3"
    command = [
        str(Path(__file__).parents[1] / "train/stage2.sh"),
        *settings,
        f"steps={10 * kills}",
        "video.max_frames=4",
    ]
    variables, out, rng = {"NPROC": str(ranks), "PYTHON": sys.executable}, folder / "killed", random.Random(0)
    measured(*command, f"out={folder / 'unbroken'}", **variables)

    mid_save = reached = 0
    for kill in range(kills):
        began = time.time()
        process = subprocess.Popen(
            [*command, f"out={out}", "save_every=1"], env=os.environ | variables, stderr=subprocess.DEVNULL
        )
        # Every fifth kill falls while the run restores itself, and the others once it is stepping.
        restoring = kill % 5 == 4
        while not modified_since(out / "run.json", began) or not (restoring or len(read_metrics(out)) > reached):
            assert process.poll() is None, f"start {kill + 1} ended by itself"
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 3 if restoring else 1))
        assert process.poll() is None, f"start {kill + 1} ended by itself"
        process.kill()
        process.wait()
        mid_save += any(out.glob(".checkpoint-*"))
        reached = len(read_metrics(out))
    measured(*command, f"out={out}", **variables)

    runs = folder / "unbroken", out
    histories = [[(line["step"], line["loss"], line["grad_norm"]) for line in read_metrics(run)] for run in runs]
    first, second = (dict(find_checkpoint(run).tensors("weights")) for run in runs)
    same = {
        "same metrics": histories[0] == histories[1],
        "same weights": all(torch.equal(first[n], second[n]) for n in first),
    }
    table(
        [
            {
                "ranks": ranks,
                "kills": kills,
                "in mid-save": mid_save,
                "last kill at step": reached,
                "steps": len(histories[1]),
                **same,
            }
        ]
    )
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    with scratch() as work:
        main(work, *map(int, sys.argv[1:]))
