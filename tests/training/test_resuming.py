"""A stopped run goes on whatever became of other folders, and never takes a neighbour's files."""

import os
import shutil
import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import vlm_merger
from tests.helpers import chat, cli, metrics, noise, prepared, write_rows
from tests.training.test_train import assert_same_run, poisoned, weights
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import find_checkpoint
from vlm_merger.engine.monitor import Monitor
from vlm_merger.engine.trainer import Trainer
from vlm_merger.model.errors import UserError


@contextmanager
def ctrl_c_in_step_2():
    record = Monitor.record

    def interrupted(self, metrics):
        record(self, metrics)
        if metrics["step"] == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with patch.object(Monitor, "record", interrupted), pytest.raises(KeyboardInterrupt):
        yield


@pytest.fixture
def stop(stage):
    return ctrl_c_in_step_2()(stage)


@pytest.fixture(scope="module")
def stopped_once(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped") / "run"
    with ctrl_c_in_step_2():
        vlm_merger.train("stage2", settings, out=out, save_every=1)
    return out


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run with checkpoints 1 and 2, which `stage()` resumes."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def test_ctrl_c_saves_the_step(stage, stop, unbroken, tmp_path, capsys):
    stop()
    assert "Saved step 2" in capsys.readouterr().err and find_checkpoint(tmp_path / "run").step == 2
    before = metrics(tmp_path / "run")
    assert_same_run(unbroken, stage().out)
    assert metrics(tmp_path / "run")[:2] == before


@pytest.mark.parametrize("second", [["train=llm"], ["train=llm", "lora.rank=2"]])
def test_the_earlier_stage_may_be_deleted_even_with_the_base_in_it(stage, stop, stock, tmp_path, second):
    stage("model=null", f"model.vision={stock}", "steps=1", name="stage1", out="one")
    second = f"model={tmp_path / 'one'}", "steps=3", *second
    stage(*second, out="unbroken")
    stop(*second)
    shutil.rmtree(tmp_path / "one")
    stage(*second, "save_every=1", "keep=1")
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "export")
    assert [entry["trained"][0][:3] for entry in ModelSource(str(tmp_path / "export")).history] == ["mer", "llm"]
    assert (ModelSource(str(tmp_path / "export")).seen == ModelSource(str(tmp_path / "unbroken")).seen).all()


def test_a_run_goes_on_with_its_own_rows_after_the_set_is_prepared_again(stage, stop, tmp_path, capsys):
    rows, data = [chat("Count", "1 " * n) for n in range(1, 9)], f"data={tmp_path / 'data'}"
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    stage(data, out="unbroken")
    stop(data)
    prepared(write_rows(tmp_path / "rows.jsonl", rows[2:]), tmp_path / "data", check="decode")
    assert_same_run(tmp_path / "unbroken", stage(data).out)
    assert "rows that it began with" in capsys.readouterr().err
    with pytest.raises(UserError, match="the data is another"):  # finished, it is not the new set's run
        stage(data)


def test_other_pictures_under_the_same_names_are_another_run(stage, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [chat("<image>", "a", images=["a.png"])])
    noise().save(tmp_path / "a.png")
    prepared(file, tmp_path / "data")
    stage(f"data={tmp_path / 'data'}", "steps=1")
    noise(seed=1).save(tmp_path / "a.png")
    prepared(file, tmp_path / "data")
    with pytest.raises(UserError, match="the pictures or videos are others"):
        stage(f"data={tmp_path / 'data'}", "steps=1")


def test_a_run_without_optimizer_files_is_exported_and_never_restarted(stage, stopped, tmp_path):
    shutil.rmtree(stopped / "checkpoint-1")
    next((tmp_path / "run").glob("checkpoint-2/optimizer*")).unlink()
    before = weights(tmp_path / "run")
    with pytest.raises(
        UserError, match=r"checkpoint-2 is incomplete: optimizer.*model=\S+checkpoint-2 and another out"
    ):
        stage()
    cli("export", tmp_path / "run", "--out", tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert all(torch.equal(exported[name], tensor) for name, tensor in before.items())
    assert find_checkpoint(stage(f"model={tmp_path / 'run/checkpoint-2'}", "steps=1", out="new").out).finished


def test_a_changed_byte_is_named_and_the_advice_works(stage, stopped, unbroken, tmp_path):
    content = bytearray((file := next((tmp_path / "run").glob("checkpoint-2/weights*"))).read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match=r"checkpoint-2/weights.* is damaged.*move its checkpoint out"):
        stage()
    file.parent.rename(tmp_path / "elsewhere")
    assert_same_run(unbroken, stage().out)


def test_a_damaged_last_checkpoint_is_not_replaced_by_an_earlier_one_in_silence(trained, tmp_path):
    next(shutil.copytree(trained, tmp_path / "run").glob("checkpoint-4/weights*")).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"checkpoint-4 is incomplete.*name \S+checkpoint-2"):
        cli("export", tmp_path / "run", "--out", tmp_path / "export")


def test_a_users_file_in_a_checkpoint_outlives_it(stage, stopped, tmp_path):
    (tmp_path / "run/checkpoint-2/notes.txt").write_text("mine")
    stage("keep=1")
    assert [file.name for file in (tmp_path / "run/from-checkpoint-2").iterdir()] == ["notes.txt"]


def test_a_base_with_other_options_is_another_model(stage, stop, stock, tmp_path):
    base = tmp_path / "base"
    cli("assemble", "--vision", stock, "--out", base)
    stop(f"model={base}")
    base.rename(tmp_path / "renamed")
    with pytest.raises(UserError, match="--base DIR"):
        cli("export", tmp_path / "run", "--out", tmp_path / "export")
    cli("assemble", "--vision", stock, "--option", "keys=raw", "--out", base)
    with pytest.raises(UserError, match=r"merger_options was \[\] and is now .*raw"):
        stage(f"model={base}")
    with pytest.raises(UserError, match=r"options.*differ.*--base DIR"):
        cli("export", tmp_path / "run", "--out", tmp_path / "export")
    cli("export", tmp_path / "run", "--base", tmp_path / "renamed", "--out", tmp_path / "export")
    shutil.rmtree(base)
    stage(f"model={base}", f"base={tmp_path / 'renamed'}")
    assert find_checkpoint(tmp_path / "run").base == str(tmp_path / "renamed")


def test_a_renamed_run_keeps_the_base_that_it_holds(stage, stock, tmp_path):
    assembled = "model=null", f"model.vision={stock}", "steps=1"
    stage(*assembled)
    (tmp_path / "run").rename(tmp_path / "old")
    stage(*assembled, "model.options.keys=raw")
    assert [ModelSource(str(tmp_path / n)).config.spec.options for n in ("old", "run")] == [{}, {"keys": "raw"}]


def test_the_rate_does_not_lag_after_a_step_that_was_left_out(stage, model, tmp_path, monkeypatch):
    used, update = [], Trainer.update

    def noting(self, *arguments):
        result = update(self, *arguments)
        used.append((self.optimizer.param_groups[0]["lr"],))
        return result

    monkeypatch.setattr(Trainer, "update", noting)
    broken, data = poisoned(model, tmp_path)
    config = stage(f"model={broken}", f"data={data}", "batch_size=1", "max_bad_steps=2")
    assert metrics(config.out, "loss").count((None,)) == 2 and used == metrics(config.out, "lr")
