"""A run that fails ends, so that it gives its GPUs back."""

import json
import signal
import subprocess
import sys
import time

import psutil

from tests.helpers import ENVIRONMENT, ROOT, cli, run
from vlm_merger.engine.launcher import on_this_node
from vlm_merger.language.needles import essays


def test_a_failed_run_does_not_wait_for_its_loader_workers(settings, mixed, media, tmp_path):
    rows, split = mixed.parent / "rows.jsonl", tmp_path / "split"
    cli("data", "prepare", rows, "--media-root", media, "--held-out", 3, "--out", split)
    (tmp_path / "essays.txt").write_text("\n".join(essays(3, 0)))
    stage = [*settings, f"data={split}", "batch_size=1", "steps=20", "workers=1", "validate_every=1"]
    text = [f"data={tmp_path / 'essays.txt'}", "steps=20", "batch_size=1", "length=96", "workers=1"]
    cases = [
        ["stage1", [*stage, f"out={tmp_path / 'step'}"], "cuda", False],
        ["stage1", [*stage, f"out={tmp_path / 'validation'}"], "ctrl-c", True],
        ["lm/tiny", [*text, f"out={tmp_path / 'text'}"], "cuda", False],
    ]
    done = run(sys.executable, ROOT / "tests/training/failing_runs.py", json.dumps(cases), fresh=True)
    assert [status != "0" for status in done.stdout.split()] == [True] * 3, done.stderr
    assert [line.split()[2] for line in done.stderr.splitlines() if line.startswith("failing with")] == ["1", "2", "1"]


def test_a_teardown_that_hangs_after_a_failure_is_cut_short():
    script = """
import atexit, time
from vlm_merger.support import processes
processes.TEARDOWN_SECONDS = 1
atexit.register(time.sleep, 600)
with processes.exit_without_teardown():
    raise RuntimeError("NCCL error")
"""
    done = run(sys.executable, "-c", script, check=False, timeout=60, fresh=True)
    assert done.returncode == -signal.SIGALRM and "NCCL error" in done.stderr


def test_a_second_ctrl_c_ends_ranks_that_are_stuck(tmp_path):
    stuck = f"trap '' INT TERM; touch {tmp_path}/$RANK; exec sleep 600"
    launcher = subprocess.Popen([*on_this_node(2), "--no-python", "sh", "-c", stuck], env=ENVIRONMENT)
    try:
        while len(list(tmp_path.iterdir())) < 2:
            assert launcher.poll() is None
            time.sleep(0.05)
        ranks = psutil.Process(launcher.pid).children()
        launcher.send_signal(signal.SIGINT)
        time.sleep(1.5)
        assert launcher.poll() is None  # the first press gives them time to save
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(20) == 130
        assert not psutil.wait_procs(ranks, timeout=5)[1]
    finally:
        launcher.kill()
