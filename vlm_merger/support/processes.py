"""The little that is asked of the operating system."""

import atexit
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Thread

PR_SET_PDEATHSIG = 1
TEARDOWN_SECONDS = 20
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
EVERY_STOP = (*STOP_SIGNALS, signal.SIGINT)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def die_with_parent() -> None:
    """A worker or rank that outlived a killed parent would go on writing, and hold its memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def obey_parent() -> None:
    """SIGTERM ends this process only if its parent sent it. Python sends it at exit, and then waits for the child."""
    if sys.platform != "linux":  # elsewhere the sender cannot be known
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return

    def watch() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    Thread(target=watch, daemon=True).start()


@contextmanager
def exit_without_teardown() -> Iterator[None]:
    """One of several ranks skips Python's teardown, in which a library's thread can abort it and hide its status.

    The exit handlers that the block registers still run. After a failure they have a time limit, since CUDA and NCCL
    may then wait for ever, and the job would keep its GPUs.
    """
    status = 0

    def exit_now() -> None:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    atexit.register(exit_now)
    try:
        yield
    except BaseException as ending:
        code = (ending.code or 0) if isinstance(ending, SystemExit) else 1
        status = code if isinstance(code, int) else 1
        if status:
            atexit.register(signal.alarm, TEARDOWN_SECONDS)  # SIGALRM kills, wherever the process is stuck
        raise


def die_with_launcher() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or "CROSS_RANK" in os.environ:  # set by torchrun, and by deepspeed
        die_with_parent()


@contextmanager
def handling(signals: Sequence[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def gentle_interrupt(stop: Event, notice: str) -> Iterator[None]:
    """Ctrl-C sets `stop`, and interrupts only once the block has ended. Pressed again, it interrupts at once."""
    pressed: list[float] = []

    def note(number: int, frame: object) -> None:
        pressed.append(time.monotonic())
        if pressed[-1] - pressed[0] > 1:  # one press may arrive twice: from the terminal, and through a launcher
            raise KeyboardInterrupt
        if notice and len(pressed) == 1:
            os.write(2, f"\n{notice}\n".encode())  # the interrupted code may be inside sys.stderr
        stop.set()

    with handling([signal.SIGINT], note):
        yield
    if pressed:
        raise KeyboardInterrupt
