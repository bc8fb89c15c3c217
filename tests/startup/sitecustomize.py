"""For the processes that tests start."""

import atexit
import gc
import os
import runpy
from pathlib import Path


def pretend_gpu_if_asked():
    if os.environ.get("PRETEND_GPU"):
        stand_in = runpy.run_path(str(Path(__file__).parents[1] / "gpu_stand_in.py"))["switched_on"]()
        stand_in.__enter__()
        atexit.register(stand_in.__exit__, None, None, None)


if os.environ.get("FORK_SERVERS"):
    import fork_server

    fork_server.hand_over()

# Collecting the libraries' objects would take a quarter of their short lives.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
pretend_gpu_if_asked()
