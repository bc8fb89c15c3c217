"""Runs the stages listed in a JSON file in one launch, since a launch is slow. Notes the engine that each used."""

import gc
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import deepspeed
import torch

from vlm_merger.engine.trainer import Trainer

name, listed = sys.argv[1:]
if name.startswith("lm/"):
    from vlm_merger.language.recipe import load_config
    from vlm_merger.language.train import train
else:
    from vlm_merger.training.config import load_config
    from vlm_merger.training.train import train

step, move, start_engine = deepspeed.DeepSpeedEngine.step, torch.nn.Module.to, Trainer.start_engine
steps, starting, facts = [], [], Counter()


def noting_step(engine):
    steps.append([type(engine.optimizer).__name__, engine.zero_optimization_stage(), engine.dp_world_size])
    step(engine)
    weights = list(engine.module.parameters())
    facts["unaligned"] = sum(p.data_ptr() % 16 != 0 for p in weights)
    facts["kept whole"] = sum(getattr(p, "ds_persist", True) for p in weights)
    facts["minutes"] = engine.seq_data_parallel_group._get_backend(engine.device).options._timeout.seconds / 60


def noting_move(module, *args, **kwargs):
    """What a GPU would have to hold at once."""
    if starting:
        facts["moved whole"] += sum(p.numel() for p in module.parameters() if not hasattr(p, "ds_id"))
    return move(module, *args, **kwargs)


def noting_start(trainer):
    starting.append(trainer)
    start_engine(trainer)
    starting.clear()


deepspeed.DeepSpeedEngine.step, torch.nn.Module.to, Trainer.start_engine = noting_step, noting_move, noting_start
gc.freeze()  # DeepSpeed collects garbage for each engine
gc.set_threshold(10_000)
first = os.environ["RANK"] == "0"
for run in json.loads(Path(listed).read_text()):
    config = load_config(name, run["settings"])
    if first and run["copy"]:  # as that run would be, had it been killed after this checkpoint
        shutil.copytree(Path(run["copy"]).parent, config.out, ignore=shutil.ignore_patterns("checkpoint-*"))
        shutil.copytree(run["copy"], Path(config.out) / Path(run["copy"]).name)
    steps.clear()
    facts.clear()
    try:
        train(config)
        error = None
    except ValueError as fault:
        error = str(fault)
    if first:
        Path(config.out, "outcome.json").write_text(json.dumps({"steps": steps, "error": error}))
        Path(config.out, "engine.json").write_text(json.dumps(facts))
