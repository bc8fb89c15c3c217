"""Runs that fail while their loader workers are alive. Each is a fork, since imports are slow. Prints their ends."""

import json
import os
import sys

import psutil

from vlm_merger.engine.trainer import Trainer
from vlm_merger.language import recipe
from vlm_merger.language import train as language
from vlm_merger.training import config, train

ERRORS = {"cuda": RuntimeError("CUDA error: an illegal memory access"), "ctrl-c": KeyboardInterrupt()}


def fail(name, settings, error, validating):
    on_device = Trainer.on_device

    def failing(trainer, pack):
        if trainer.model.training != validating:
            print(f"failing with {len(psutil.Process().children())} workers", file=sys.stderr)
            raise ERRORS[error]
        return on_device(trainer, pack)

    Trainer.on_device = failing
    if name.startswith("lm/"):
        language.train(recipe.load_config(name, settings))
    else:
        train.train(config.load_config(name, settings))


for case in json.loads(sys.argv[1]):
    if not (pid := os.fork()):
        fail(*case)
        sys.exit()
    try:
        print(int(psutil.Process(pid).wait(90)), flush=True)
    except psutil.TimeoutExpired:
        psutil.Process(pid).kill()
        sys.exit(f"This run never ended: {case}")
