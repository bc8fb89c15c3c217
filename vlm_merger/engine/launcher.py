"""torchrun, except that SIGTERM, SIGUSR1 and Ctrl-C are passed on and the ranks get all the time they need to save."""

import signal
import sys
import time
from contextlib import suppress

import psutil
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from vlm_merger.support.processes import EVERY_STOP, handling

interrupts: list[float] = []  # when Ctrl-C was pressed


def on_this_node(ranks: int) -> list[str]:
    """The start of a command that runs a module on that many ranks."""
    where = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    return [sys.executable, "-m", "vlm_merger.engine.launcher", *where, "--nproc-per-node", str(ranks)]


def pass_on(number: int, frame: object) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        sys.exit(128 + number)
    if number == signal.SIGINT:
        interrupts.append(time.monotonic())
        if interrupts[-1] - interrupts[0] > 1:  # pressed again: a rank that is stuck in a collective would not hear it
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.kill()
            sys.exit(128 + number)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def main() -> None:
    with handling(EVERY_STOP, pass_on):
        try:
            run(parse_args(["--signals-to-handle", "SIGHUP,SIGQUIT", *sys.argv[1:]]))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            interrupted = failure.exitcode in (128 + signal.SIGINT, -signal.SIGINT)
            sys.exit(128 + signal.SIGINT if interrupted else f"Rank {rank} ended with status {failure.exitcode}.")


if __name__ == "__main__":
    main()
