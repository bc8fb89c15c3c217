"""Starts Python without the seven seconds that torch, transformers and DeepSpeed take to import.

A server imports those libraries, and nothing of ours. A new Python process that finds FORK_SERVERS in its environment
has a fork of a server run its program, with its arguments, folder, environment and open files. It passes signals on to
the fork, and ends as the fork does. So scripts and launchers need no change.

A server's socket is named after the variables that its libraries read as they are imported. A process in which they
differ finds no server, and runs as it is.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import types
import zlib
from contextlib import ExitStack, chdir, contextmanager, suppress

VARIABLE = "FORK_SERVERS"
TORCH = ["torch._dynamo", "torch.distributed.run", "torchvision"]
TRANSFORMERS = [
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "transformers.models.qwen3_vl.processing_qwen3_vl",
    "transformers.models.idefics3.modeling_idefics3",
    "transformers.models.auto.processing_auto",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "pyarrow",
    "peft",
    "deepspeed",
]
READ_BY_TORCH = ("PYTHON", "LANG", "LC_", "LD_", "OMP_", "MKL_", "TRITON_", "TORCH_LOGS")
READ_BY_TRANSFORMERS = ("HOME", "XDG_", "HF_", "TRANSFORMERS_", "DS_")
# These may differ: the first two are read at each use, and `adopt` passes the others on.
READ_LATER = ("PYTHON", "HF_DEACTIVATE_ASYNC_LOAD", "HF_HUB_OFFLINE", "HF_MODULES_CACHE")
# The modules that each server imports, and how the names of their variables start. The first that fits is used.
SERVERS = [(TORCH + TRANSFORMERS, READ_BY_TORCH + READ_BY_TRANSFORMERS), (TORCH, READ_BY_TORCH)]
PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1


def socket_name(environment, prefixes):
    read = {name: value for name, value in environment.items() if name.startswith(prefixes) and name not in READ_LATER}
    return str(zlib.crc32(repr([sys.prefix, prefixes, sorted(read.items())]).encode()))


# In pytest


@contextmanager
def servers(folder, environment):
    """Each imports nothing until it is first asked, and ends when its standard input is written to or closed."""
    with ExitStack() as running:
        for modules, prefixes in SERVERS:
            with socket.socket(socket.AF_UNIX) as listener:
                with chdir(folder):  # a socket's path must be short
                    listener.bind(socket_name(environment, prefixes))
                listener.listen()
                server = subprocess.Popen(
                    [sys.executable, __file__, str(listener.fileno()), *modules],
                    env=environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            running.callback(server.communicate, b".")  # a loader's worker may still hold the pipe open
        yield


# In a new Python process


def hand_over():
    """Returns only if no server can run this process's program."""
    options, program = [], sys.orig_argv[1:]
    while program and program[0] in ("-u", "-P"):
        options.append(program.pop(0))
    if not program or (program[0].startswith("-") and program[0] not in ("-m", "-c")):
        return
    for _, prefixes in SERVERS:
        if os.path.exists(path := os.path.join(os.environ[VARIABLE], socket_name(os.environ, prefixes))):
            end_with(run_in_fork(path, options, program))


def run_in_fork(path, options, program):
    """The exit status, which is negative for a signal."""
    files = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    job = {"options": options, "program": program, "files": files, "cwd": os.getcwd(), "environment": dict(os.environ)}
    connection = socket.socket(socket.AF_UNIX)
    with chdir(os.path.dirname(path)):
        connection.connect(os.path.basename(path))
    socket.send_fds(connection, [b"."], files)
    connection.sendall(json.dumps(job).encode() + b"\n")
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: connection.send(bytes([number])))
    with suppress(ConnectionError):
        if status := connection.recv(16):
            return int(status)
    return -signal.SIGKILL  # the server has ended


def end_with(status):
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


# In a server


def connections(listener, modules):
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        for name in modules:
            importlib.import_module(name)
        gc.freeze()
        yield listener.accept()[0]
        collect_ended()
    collect_ended()
    os.killpg(0, signal.SIGKILL)  # itself, and any program that still runs


def collect_ended():
    """So that their CPU time counts as the tests'."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve(listener, modules):
    """Returns a job in each fork that is to run one. Between it and the server stands a fork that watches it."""
    for connection in connections(listener, modules):
        with connection:
            if os.fork():
                continue
            listener.close()
            _, files, _, _ = socket.recv_fds(connection, 1, 200)
            with connection.makefile("rb", buffering=0) as stream:  # a buffer would swallow the signals that follow
                job = json.loads(stream.readline())
            if pid := os.fork():
                watch(pid, connection)
        return job, files


def watch(pid, connection):
    def pass_on_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)  # the process that asked for it was killed

    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.sendall(str(status).encode())
    os._exit(0)


def adopt(job, files):
    """Makes this fork look like the process that asked for it."""
    spare = [fcntl.fcntl(file, fcntl.F_DUPFD, max(job["files"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(spare, job["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    # The server's streams remember what kind of file they had.
    by_line = "-u" in job["options"] or os.isatty(1)
    sys.stdout = open(1, "w", 1 if by_line else -1, errors=sys.stdout.errors, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors=sys.stderr.errors, closefd=False)  # noqa: SIM115
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["environment"])
    if "transformers" in sys.modules:
        importlib.reload(sys.modules["huggingface_hub.constants"])
        remote_code = sys.modules["transformers.dynamic_module_utils"]
        remote_code.HF_MODULES_CACHE = os.environ.get("HF_MODULES_CACHE", remote_code.HF_MODULES_CACHE)
    # Ranks must not agree by accident.
    for name in ("torch", "numpy.random"):
        if name in sys.modules:
            sys.modules[name].seed()


def run(options, program):
    """As `python OPTIONS PROGRAM` would."""
    first, *rest = program
    del sys.path[0]
    if "-P" not in options:
        sys.path.insert(0, os.getcwd() if first in ("-m", "-c") else os.path.dirname(os.path.realpath(first)))
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        sys.argv = program
        runpy.run_path(first, run_name="__main__")


def main():
    import sitecustomize

    status = 1

    @atexit.register  # before any other handler, so it runs after them
    def skip_teardown():
        """Freeing the libraries would take five times as long as the rest of an empty program."""
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            stream.flush()
        end_with(status)

    job, files = serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    adopt(job, files)
    sitecustomize.pretend_gpu_if_asked()
    try:
        run(job["options"], job["program"])
        status = 0
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            status = (ending.code or 0) % 256
        raise
    except KeyboardInterrupt:
        status = -signal.SIGINT
        raise


if __name__ == "__main__":
    main()
