"""For the processes that tests start."""

import atexit
import gc
import os
import runpy
from pathlib import Path

# Collecting the libraries' objects would take a quarter of their short lives.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)

if os.environ.get("PRETEND_GPU"):
    stand_in = runpy.run_path(str(Path(__file__).parents[1] / "gpu_stand_in.py"))["switched_on"]()
    stand_in.__enter__()
    atexit.register(stand_in.__exit__, None, None, None)
