"""The traps of GPU clusters, each set on this machine, and `doctor`."""

import errno
import json
import os
import shutil
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from qwen_vl_utils import vision_process

from tests.helpers import cli, run
from vlm_merger import doctor, locks
from vlm_merger.costs import Shapes
from vlm_merger.engine import devices
from vlm_merger.errors import UserError
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import Resolution
from vlm_merger.training import attention
from vlm_merger.training.config import load_config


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


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(settings, tmp_path, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.lockf", refuse)
    locks.warn_of_no_locks.cache_clear()
    assert doctor.locks(tmp_path)[0] == "warning" and "has no locks" in capsys.readouterr().err
    cache = f"feature_cache.folder={tmp_path / 'cache'}", "feature_cache.max_gb=1"
    cli("train", "stage1", *settings, *cache, "steps=1", f"out={tmp_path / 'run'}")
    assert (tmp_path / "run/checkpoint-1").is_dir() and list(tmp_path.glob("cache/**/*.safetensors"))


def test_too_little_shared_memory_is_refused_before_the_first_step(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**5, free=10**12))
    with pytest.raises(UserError, match="--shm-size"):
        cli("train", "stage1", *settings, "workers=2", f"out={tmp_path}")
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_study_needs_a_hub_login_before_it_trains(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_merger.evaluation.benchmarks.get_token", lambda: None)
    monkeypatch.setattr("vlm_merger.evaluation.benchmarks.is_offline_mode", lambda: False)
    with pytest.raises(UserError, match=r"hub login for .*chartqa"):
        cli("study", "study/tiny", "base.eval.tasks=paper", "synthetic.rows={words: 2, charts: 2}", "--out", tmp_path)
    assert not list(tmp_path.glob("*/seed-*"))


@pytest.mark.parametrize("size", [2, 3])
def test_the_authors_caps_give_qwen_vl_utils_sizes(size):
    shapes, block = Shapes().with_merger(MergerSpec(), size), 16 * size
    ours = Resolution(**load_config("stage2", ["caps=authors"]).resolution_for(shapes))
    for height, width in [(720, 1280), (1080, 1920), (2160, 3840)]:
        theirs = vision_process.smart_resize(height, width, block, 128 * block**2, 768 * block**2)
        assert ours.frame_size(64, height, width, block) == theirs
    for height, width in [(30, 50), (480, 640), (9000, 9000)]:
        assert ours.image_size(height, width, block) == vision_process.smart_resize(height, width, block)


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


@pytest.mark.parametrize("code, printed", [(0, "handler"), (3, "handler teardown")])
def test_only_a_rank_that_succeeded_skips_the_teardown(code, printed):
    script = f"""
import atexit
from vlm_merger.processes import exit_without_teardown
atexit.register(print, "teardown")
with exit_without_teardown():
    atexit.register(print, "handler")
    raise SystemExit({code})
"""
    done = run(sys.executable, "-c", script, check=False, WORLD_SIZE=2)
    assert (done.returncode, done.stdout.split()) == (code, printed.split())
