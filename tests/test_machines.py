"""The traps of GPU clusters, each set on this machine, and `doctor`."""

import errno
import json
import os
import shutil
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests.gpu_stand_in import pretend_gpu
from tests.helpers import cli, run
from vlm_merger.engine import ranks as devices
from vlm_merger.families.qwen import linear_attention
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.support import locks
from vlm_merger.training import attention
from vlm_merger.training.config import load_config
from vlm_merger.training.memory import Memory
from vlm_merger.workflows import doctor


@pytest.fixture
def unusable_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_gpus_that_torch_cannot_use_are_refused_unless_hidden(unusable_gpus, settings, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="driver 580"):
        cli("train", "stage1", *settings, f"out={tmp_path / 'run'}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.usable_gpus() == 0


def test_gpus_are_made_ready_for_changing_shapes(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    devices.usable_gpus()
    assert not torch.backends.cuda.cudnn_sdp_enabled() and os.environ == {
        "PYTORCH_ALLOC_CONF": "expandable_segments:True"
    }
    monkeypatch.setattr(os, "environ", {"PYTORCH_CUDA_ALLOC_CONF": "mine"})
    devices.usable_gpus()
    assert len(os.environ) == 1


def test_flash_attention_4_is_not_taken_for_2(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(attention, "require_agreement", lambda *_: None)
    assert attention.choose_backend("auto", torch.device("cuda"), torch.bfloat16) == "varlen"


@pytest.mark.parametrize("triton, refused", [("3.3.1", False), ("3.7.0", True), ("3.7.1", False)])
def test_a_triton_that_spoils_linear_attentions_gradients_is_refused(triton, refused, monkeypatch):
    monkeypatch.setattr(linear_attention, "find_spec", lambda name: name == "fla")
    monkeypatch.setattr(linear_attention, "version", lambda name: triton)
    with pretend_gpu(), pytest.raises(UserError, match=r"Triton 3\.7\.1") if refused else nullcontext():
        linear_attention.require_sound_backward()


def test_an_offloaded_optimizer_is_not_counted_against_the_gpu(tmp_path):
    (file := tmp_path / "offload.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    )
    plain, offloaded = (load_config("stage2", ["zero=2", f"deepspeed={path}"]) for path in ("null", file))
    assert [Memory(Shapes(), config, 100, 100, 1).states for config in (plain, offloaded)] == [1600, 400]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_still_keeps_a_second_run_out(settings, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.lockf", refuse)
    assert "lock files" in doctor.locks(tmp_path)[1]
    with locks.locked(tmp_path / "run"), monkeypatch.context() as another_process:
        another_process.setattr(locks, "holders", {})
        with pytest.raises(UserError, match="in use by another run"):
            cli("train", "stage1", *settings, f"out={tmp_path / 'run'}")
    cache = f"feature_cache.folder={tmp_path / 'cache'}", "feature_cache.max_gb=1"
    cli("train", "stage1", *settings, *cache, "steps=1", f"out={tmp_path / 'run'}")
    assert (tmp_path / "run/checkpoint-1").is_dir() and list(tmp_path.glob("cache/**/*.safetensors"))


def test_too_little_shared_memory_is_refused_before_the_first_step(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**5, free=10**12))
    with pytest.raises(UserError, match="--shm-size"):
        cli("train", "stage1", *settings, "workers=2", f"out={tmp_path}")
    assert not list(tmp_path.glob("checkpoint-*"))


def test_the_doctor_tries_everything(monkeypatch):
    monkeypatch.setattr(doctor, "get_token", lambda: None)
    found = {finding["check"]: finding["verdict"] for finding in json.loads(cli("doctor", "--json"))}
    assert [found[check] for check in ("attention", "collective", "locks", "hub login")] == ["ok"] * 3 + ["warning"]


def test_the_doctor_finds_a_leaking_kernel_and_unusable_gpus(unusable_gpus, monkeypatch):
    def leaking(q, k, v, segments, causal, scale):
        return attention.BACKENDS["eager"](q, k, v, SimpleNamespace(lengths=[len(q)]), causal, scale)

    monkeypatch.setitem(attention.BACKENDS, "sdpa", leaking)
    monkeypatch.setattr(doctor, "collective", lambda: ("ok", ""))
    monkeypatch.setattr(doctor, "get_token", lambda: None)
    with pytest.raises(UserError, match="failed: driver, GPUs, attention"):
        cli("doctor")


@pytest.mark.parametrize("ending, code", [("SystemExit()", 0), ("SystemExit(130)", 130), ("RuntimeError()", 1)])
def test_a_rank_ends_with_its_own_status_and_without_the_teardown(ending, code):
    script = f"""
import atexit
from vlm_merger.support.processes import exit_without_teardown
atexit.register(print, "teardown")
with exit_without_teardown():
    atexit.register(print, "handler")
    raise {ending}
"""
    done = run(sys.executable, "-c", script, check=False, fresh=True, WORLD_SIZE=2)
    assert (done.returncode, done.stdout.split()) == (code, ["handler"])
