"""Runs the stages listed in a JSON file in one launch, since a launch is slow. Notes the engine that each used."""

import gc
import json
import os
import shutil
import sys
from pathlib import Path

import deepspeed

name, listed = sys.argv[1:]
if name.startswith("lm/"):
    from vlm_merger.language.recipe import load_config
    from vlm_merger.language.train import train
else:
    from vlm_merger.training.config import load_config
    from vlm_merger.training.train import train

step, steps = deepspeed.DeepSpeedEngine.step, []


def noting_step(engine):
    steps.append([type(engine.optimizer).__name__, engine.zero_optimization_stage(), engine.dp_world_size])
    step(engine)


deepspeed.DeepSpeedEngine.step = noting_step
gc.freeze()  # DeepSpeed collects garbage for each engine
gc.set_threshold(10_000)
first = os.environ["RANK"] == "0"
for run in json.loads(Path(listed).read_text()):
    config = load_config(name, run["settings"])
    if first and run["copy"]:  # as that run would be, had it been killed after this checkpoint
        shutil.copytree(Path(run["copy"]).parent, config.out, ignore=shutil.ignore_patterns("checkpoint-*"))
        shutil.copytree(run["copy"], Path(config.out) / Path(run["copy"]).name)
    steps.clear()
    try:
        train(config)
        error = None
    except ValueError as fault:
        error = str(fault)
    if first:
        Path(config.out, "outcome.json").write_text(json.dumps({"steps": steps, "error": error}))
