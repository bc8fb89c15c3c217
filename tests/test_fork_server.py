"""A forked Python must pass for a new one, or the tests that start one prove nothing."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from tests.helpers import ENVIRONMENT, run
from tests.startup import fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="nothing is forked here")
FACTS = """
import atexit, json, os, sys
sys.stdout.reconfigure(errors="backslashreplace")
atexit.register(print, "ended", file=sys.stderr)
print(json.dumps([__name__, sys.argv[1:], os.getcwd(), os.environ["WORD"], "vlm_merger" in sys.modules]))
sys.exit(3)
"""
IMPORTED = "import sys; print(*sorted({'torch', 'transformers'} & sys.modules.keys()))"


@pytest.mark.parametrize("program", [["facts.py"], ["-u", "-m", "facts"], ["-P", "-c", FACTS]])
def test_a_fork_does_what_a_new_process_does(program, tmp_path):
    (tmp_path / "facts.py").write_text(FACTS)
    for fresh in (True, False):
        done = run(sys.executable, *program, "-x", check=False, cwd=tmp_path, fresh=fresh, WORD="é")
        assert (done.returncode, done.stderr) == (3, "ended\n")
        assert json.loads(done.stdout) == ["__main__", ["-x"], str(tmp_path), "é", False]


@pytest.mark.parametrize("ending", ["exit()", "exit(-1)", "exit('No.')", "1 / 0", "raise KeyboardInterrupt"])
def test_a_fork_ends_as_a_new_process_does(ending):
    new, fork = (run(sys.executable, "-c", ending, check=False, fresh=fresh) for fresh in (True, False))
    assert fork.returncode == new.returncode and fork.stderr.splitlines()[-1:] == new.stderr.splitlines()[-1:]


def test_no_library_is_imported_before_a_variable_that_it_reads_is_set(tmp_path):
    def imported(**options):
        return run(sys.executable, "-c", IMPORTED, **options).stdout.split()

    assert imported() == ["torch", "transformers"]
    assert imported(HF_HOME=tmp_path) == ["torch"]
    assert imported(TRITON_INTERPRET=1) == imported(PYTHONPATH=tmp_path) == imported(fresh=True) == []


@pytest.mark.parametrize("offline", [False, True])
def test_a_fork_follows_the_variables_that_may_differ_from_its_servers(offline, tmp_path):
    code = """
import huggingface_hub, transformers.dynamic_module_utils as remote_code
print(huggingface_hub.is_offline_mode(), remote_code.HF_MODULES_CACHE)
"""
    done = run(sys.executable, "-c", code, HF_HUB_OFFLINE=int(offline), HF_MODULES_CACHE=tmp_path)
    assert done.stdout == f"{offline} {tmp_path}\n"


def test_forks_draw_different_random_numbers():
    draw = sys.executable, "-c", "import torch; print(torch.rand(3))"
    assert run(*draw).stdout != run(*draw).stdout


def start_sleeper(**options):
    code = "import os, time; print(os.getpid()); time.sleep(600)"
    process = subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE, **options)
    fork = psutil.Process(int(process.stdout.readline()))
    assert fork.pid != process.pid
    return process, fork


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_fork(number):
    process, fork = start_sleeper()
    process.send_signal(number)
    assert process.wait(20) == -number
    fork.wait(20)


def test_no_fork_outlives_its_server(tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "SERVERS", [([], fork_server.READ_BY_TORCH)])
    with fork_server.servers(tmp_path, ENVIRONMENT):
        process, _ = start_sleeper(env=ENVIRONMENT | {fork_server.VARIABLE: str(tmp_path)})
    process.communicate(timeout=20)  # the fork holds the pipe open for as long as it lives
    assert process.returncode == -signal.SIGKILL
