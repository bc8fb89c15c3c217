"""For the processes that tests start. Collecting the libraries' objects would take a quarter of their short lives."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
