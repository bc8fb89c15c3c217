"""The launch scripts, signals and kills, with real processes on loopback."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import vlm_merger
from tests.helpers import ENVIRONMENT, ROOT, metrics, run
from tests.training.test_train import assert_same_run, weights
from vlm_merger.checkpoints.runs import find_checkpoint
from vlm_merger.engine.run_folder import read_metrics


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start(tmp_path):
    started = []

    def launch(*command, until, every=0.02, **variables):
        with (log := tmp_path / f"{len(started)}.log").open("w") as file:
            process = subprocess.Popen(list(map(str, command)), env=ENVIRONMENT | variables, stdout=file, stderr=file)
        started.append(process)
        process.log = log
        deadline = time.monotonic() + 300
        while not until():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(every)
        return process

    yield launch
    for process in started:
        process.kill()
        process.wait()


def test_kills_and_signals_change_nothing(settings, start, tmp_path):
    settings, out = [*settings, "steps=20", "dtype=bfloat16", "workers=1"], tmp_path / "run"
    vlm_merger.train("stage2", [*settings, f"out={tmp_path / 'unbroken'}"])
    settings.append(f"out={out}")
    command = ROOT / "train/stage2.sh", *settings

    def is_saving():
        return any(out.glob(".checkpoint-4.partial/w*"))

    process = start(*command, "save_every=2", until=is_saving, every=0.001, NPROC="1")
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(ValueError, match="in use by another run"):
        vlm_merger.train("stage2", settings)
    workers = psutil.Process(process.pid).children()
    process.kill()  # in the middle of a save
    process.wait()
    assert workers and all(
        not w.is_running() or w.status() == "zombie" for w in psutil.wait_procs(workers, timeout=2)[1]
    )

    process = start(*command, until=lambda: len(read_metrics(out)) > 6, NPROC="1")
    for target in (process, *psutil.Process(process.pid).children()):
        target.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0, process.log.read_text()
    assert 6 < find_checkpoint(out).step == len(metrics(out)) < 20

    vlm_merger.train("stage2", settings)
    assert_same_run(tmp_path / "unbroken", out)


def test_both_stages_on_two_ranks_and_on_two_nodes(settings, model, start, tmp_path):
    one, two, cpu = tmp_path / "one", tmp_path / "two", {"CUDA_VISIBLE_DEVICES": ""}
    first = [*settings, f"out={one}", "steps=20"]  # many, so that a late signal still finds it running
    process = start(ROOT / "train/stage1.sh", *first, until=lambda: read_metrics(one), NPROC="2", **cpu)
    process.send_signal(signal.SIGUSR1)  # to the launcher alone
    assert process.wait(120) == 0, process.log.read_text()
    assert find_checkpoint(one).step == len(metrics(one)) < 20

    stopped = len(metrics(one))
    process = start(ROOT / "train/stage1.sh", *first, until=lambda: len(read_metrics(one)) > stopped, NPROC="2", **cpu)
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130 and "Traceback" not in process.log.read_text(), process.log.read_text()
    assert stopped < find_checkpoint(one).step == len(metrics(one)) < 20

    deepspeed = Path(sys.executable).with_name("deepspeed"), "--num_accelerators=2", "--master_addr=127.0.0.1"
    done = run(
        *deepspeed,
        f"--master_port={free_port()}",
        "--module",
        "vlm_merger",
        "train",
        "stage1",
        *first,
        OMP_NUM_THREADS=1,
        **cpu,
    )
    assert "on 2 × cpu" in done.stderr and [line["step"] for line in metrics(one)] == list(range(1, 21))
    assert all("merger" in name for name in weights(one))

    # Slurm's two commands, as far as the script uses them: srun starts one task on each "node".
    (tools := tmp_path / "bin").mkdir()
    (tools / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1\necho 127.0.0.2\n")
    (tools / "srun").write_text(
        '#!/bin/sh\n[ "$2" = --cpus-per-task=3 ] || exit 1\nshift 2\n'
        'SLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'
    )
    for tool in tools.iterdir():
        tool.chmod(0o755)
    slurm = {
        "SLURM_JOB_NODELIST": "n[0-1]",
        "SLURM_JOB_NUM_NODES": 2,
        "SLURM_CPUS_PER_TASK": 3,
        "SLURM_SUBMIT_DIR": ROOT,
        "MASTER_PORT": free_port(),
    }
    second = [*settings, f"model={one}"]
    path = f"{tools}:{ENVIRONMENT['PATH']}"
    done = run(
        ROOT / "train/slurm.sh", "stage2", *second, f"out={two}", PATH=path, NPROC=1, OMP_NUM_THREADS=1, **slurm, **cpu
    )
    assert "on 2 × cpu" in done.stderr
    vlm_merger.train("stage2", [*second, f"out={tmp_path / 'alone'}"])
    torch.testing.assert_close(
        metrics(two, "loss", "grad_norm"), metrics(tmp_path / "alone", "loss", "grad_norm"), rtol=2e-4, atol=0
    )
