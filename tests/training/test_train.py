"""Training in this process, as one rank."""

import gc
import json
import shutil
import weakref
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tests.helpers import chat, cli, encode, metrics, picture_bytes, prepared, write_rows
from tests.training.reference import load_plain, mean_loss, train_plainly
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import find_checkpoint
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.engine import snapshots
from vlm_merger.engine.ranks import Ranks
from vlm_merger.training.job import Job


def weights(source):
    return dict(find_checkpoint(source).tensors("weights"))


def assert_same_run(first, second):
    keys = "step", "loss", "grad_norm", "lr", "tokens"
    assert metrics(first, *keys) == metrics(second, *keys)
    assert find_checkpoint(second).finished
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def poisoned(model, folder):
    """A model whose loss overflows on pictures, and two rows of which the second has one."""
    shutil.copytree(model, folder / "poisoned")
    tensors = load_file(model / "model.safetensors")
    tensors["model.visual.pos_embed.weight"][9] = 3e38  # not among those that one blank block reads
    tensors["model.visual.patch_embed.proj.bias"] += 1
    save_file(tensors, folder / "poisoned/model.safetensors", {"format": "pt"})
    (folder / "large.png").write_bytes(picture_bytes(192, 192))
    prepared(
        write_rows(folder / "nan.jsonl", [chat("Fine", "yes"), chat("<image>", "no", images=["large.png"])]),
        folder / "nan",
    )
    return folder / "poisoned", folder / "nan"


@pytest.mark.parametrize(
    "changes",
    [
        ["pack_tokens=1"],
        ["attention=eager", "checkpoint_layers=all", "workers=2"],
        ["train=mergers,llm,vision", "part_lr.vision=1e-4", "part_lr.mergers=3e-3", "min_lr=1e-4"],
    ],
)
def test_one_rank_gives_plain_pytorchs_losses(stage, changes):
    config = stage(*changes)
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=2e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [[], ["ttr_kernel=triton"], ["attention=sdpa", "zero=3", "checkpoint_layers=all"]])
def test_the_gpu_paths_give_plain_pytorchs_losses(stage, changes):
    config = stage("dtype=bfloat16", *changes)
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=0.03, atol=0)


def test_the_engine_leaves_the_rotary_frequencies_in_float32(stage):
    """Rounded to bfloat16, they would give long samples other positions than the export does."""
    seen = set()

    def note(module, inputs):
        seen.update(buffer.dtype for name, buffer in module.named_buffers(recurse=False) if "inv_freq" in name)

    with register_module_forward_pre_hook(note):
        stage("dtype=bfloat16", "steps=1")
    assert seen == {torch.float32}


def test_a_finished_run_lets_go_of_its_weights(stage):
    """A study on a CPU trains dozens of models in one process."""
    parameters = []
    with register_module_forward_pre_hook(lambda module, _: parameters.extend(map(weakref.ref, module.parameters()))):
        stage("steps=1")
    gc.collect()
    assert parameters and sum(parameter() is not None for parameter in parameters) == 0


def test_bf16_without_hardware_for_it_gets_a_warning(stage, monkeypatch, capsys):
    monkeypatch.setattr("vlm_merger.engine.trainer.fast_dtype", lambda: "float32")
    for dtype in ("bfloat16", "float32"):
        stage(f"dtype={dtype}", "steps=1", out=dtype)
        assert ("no bf16 instructions" in capsys.readouterr().err) == (dtype == "bfloat16")


def test_a_later_stage_needs_no_earlier_run(stage, tmp_path, capsys):
    stage(name="stage1", out="one")
    printed = capsys.readouterr().err
    assert "<|im_end|>⟧" in printed and "step 4/4  loss" in printed and "tokens/s" in printed and "left" in printed
    first = weights(tmp_path / "one")
    assert all("merger" in name for name in first)
    config = stage(f"model={tmp_path / 'one'}", "train=llm", "steps=2", out="two")
    assert metrics(config.out, "loss")[0][0] == pytest.approx(train_plainly(config)[0][0][0], rel=1e-5)
    shutil.rmtree(tmp_path / "one")
    final = ModelSource(config.out).load().state_dict()
    assert all(torch.equal(final[name], tensor) for name, tensor in first.items())


def test_lora_is_merged_and_can_be_built_upon(stage, model, tmp_path):
    stage("lora.rank=4", "lora.alpha=12", "lr=1e-2", "steps=2", out="lora")
    stored, layer = weights(tmp_path / "lora"), "model.language_model.layers.1.mlp.up_proj"
    assert (
        all("lora_" in name or "merger" in name for name in stored)
        and "model.visual.merger.linear_fc1.weight" in stored
    )
    cli("export", tmp_path / "lora", "--out", tmp_path / "export")
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "export"))
    update = 3 * stored[f"{layer}.lora_B.default.weight"] @ stored[f"{layer}.lora_A.default.weight"]
    assert before.keys() == after.keys() and update.abs().max() > 1e-3
    torch.testing.assert_close(after[f"{layer}.weight"], before[f"{layer}.weight"] + update)

    stage(f"model={tmp_path / 'lora'}", "lora.rank=2", "lr=1e-12", "steps=1", out="again")
    torch.testing.assert_close(
        ModelSource(str(tmp_path / "again")).load().state_dict()[f"{layer}.weight"], after[f"{layer}.weight"]
    )


def test_recomputation_reaches_adapters_behind_frozen_inputs(stage):
    kept, recomputed = (
        stage("train=llm", "lora.rank=4", "steps=2", f"checkpoint_layers={n}", out=f"run{n}") for n in (0, 2)
    )
    assert_same_run(kept.out, recomputed.out)


@pytest.mark.skipif(not find_spec("decord"), reason="decord is not installed")
def test_decord_trains_as_pyav_does(stage, unbroken):
    found = metrics(stage("video.backend=decord").out, "loss")
    torch.testing.assert_close(found, metrics(unbroken, "loss"), rtol=1e-3, atol=0)


def test_validation_loss_per_source_reaches_tensorboard(stage, media, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    write_rows(tmp_path / "text.jsonl", [chat("Count", "1 " * n) for n in range(1, 9)])
    write_rows(tmp_path / "seen.jsonl", [chat("<image>", name * 3, images=[f"{name}.png"]) for name in "abcabcab"])
    files = [tmp_path / "text.jsonl", tmp_path / "seen.jsonl"]
    cli("data", "prepare", *files, "--media-root", media, "--held-out", 5, "--out", tmp_path / "data")
    config = stage(f"data={tmp_path / 'data'}", "validate_every=3", "report_to=tensorboard")
    lines, (vlm, preprocessing) = metrics(config.out), load_plain(config.out)
    assert [line["step"] for line in lines if "validation" in line] == [3, 4]
    for file in map(str, files):
        samples = [encode(preprocessing.encoder(), row) for row in Store(config.data, "held_out") if row.source == file]
        assert lines[-1]["validation"][file] == pytest.approx(mean_loss(vlm, samples, preprocessing).item(), rel=1e-5)
    events = EventAccumulator(str(next((tmp_path / "run").rglob("events.*")))).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [
        (x["step"], pytest.approx(x["loss"])) for x in lines
    ]
    assert len([tag for tag in events.Tags()["scalars"] if tag.startswith("eval/")]) == 2


def test_resuming_passes_over_broken_checkpoints_and_opens_no_earlier_media(stage, tmp_path, monkeypatch):
    settings = "steps=7", "save_every=1", "keep=4", "balance.window=2", "balance.group=2"
    stage(*settings, out="unbroken")
    shutil.copytree(tmp_path / "unbroken", out := tmp_path / "run")
    assert sorted(path.name[-1] for path in out.glob("checkpoint-*")) == list("4567")
    (out / "checkpoint-7").rename(out / ".checkpoint-7.partial")
    (out / "checkpoint-6/checkpoint.json").unlink()
    next(out.glob("checkpoint-5/optimizer*")).write_bytes(b"cut")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')

    opened, decode = [], Reader.decode
    monkeypatch.setattr(Reader, "decode", lambda *arguments: opened.append(1) or decode(*arguments))
    config = stage(*settings)
    assert_same_run(tmp_path / "unbroken", out)
    assert sorted(path.name for path in out.glob("damaged-*")) == ["damaged-checkpoint-5", "damaged-checkpoint-6"]
    job = Job(config, 1)
    rows = [job.plan.rows_of(4)[0], *(row for step in (4, 5, 6) for row in job.plan.rows_of(step))]  # one is also shown
    assert len(opened) == sum(len(job.store[row].sample.media) for row in rows)
    stage(*settings)  # a finished run is left as it is
    assert len(metrics(out)) == 7 and not list(out.glob(".checkpoint*"))


def test_another_run_is_refused_by_name(stage, stock, media, tmp_path):
    stage("steps=1")
    cli("assemble", "--vision", stock, "--size", 2, "--out", tmp_path / "2x2")
    prepared(write_rows(tmp_path / "rows.jsonl", [chat("q", "a")]), tmp_path / "data")
    for change, message in [
        (f"model={tmp_path / '2x2'}", "merger was ttr_conv 3×3 and is now ttr_conv 2×2"),
        (f"data={tmp_path / 'data'}", "the data is another"),
        ("steps=2", "steps was 1 and is now 2"),
        ("lr=1e-4", "lr was 0.001 and is now 0.0001"),
        ("video.max_frames=2", "resolution.max_frames was 64 and is now 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            stage("steps=1", change)
    with pytest.raises(ValueError, match="is not part of a run"):
        stage(out="2x2")


def test_an_unfinished_run_is_no_start_unless_its_checkpoint_is_named(stage, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "half", ignore=shutil.ignore_patterns("checkpoint-4"))
    with pytest.raises(ValueError, match="reached step 2 of 4"):
        stage(f"model={tmp_path / 'half'}")
    config = stage(f"model={tmp_path / 'half/checkpoint-2'}", "steps=1")
    assert ModelSource(config.out).pixels.resolution.max_pixels == 20_000  # handed on


def test_a_full_disk_keeps_the_last_checkpoint(stage, unbroken, tmp_path, monkeypatch):
    def save_until_full(tensors, path, checksums):
        if path.parent.name == ".checkpoint-2.partial" and "optimizer" in path.name:
            raise SafetensorError("I/O error: No space left on device (os error 28)")
        save_file(tensors, path, checksums)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"checkpoint-2: .*No space left.*intact"):
        patch.setattr(snapshots, "save_file", save_until_full)
        stage("save_every=1", "keep=1")
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-1"]
    assert_same_run(unbroken, stage("save_every=1", "keep=1").out)


def test_a_step_that_is_not_finite_stops_the_run_or_is_left_out(stage, model, tmp_path):
    broken, data = poisoned(model, tmp_path)
    settings = f"model={broken}", f"data={data}", "batch_size=1", "steps=2", "seed=1"
    with pytest.raises(ValueError, match=r"is not finite.*nan.jsonl, row 1 .*max_bad_steps"):
        stage(*settings)
    lines = metrics(stage(*settings, "max_bad_steps=1").out)
    assert sorted((line["loss"] is None, "not_finite" in line) for line in lines) == [(False, False), (True, True)]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


def test_a_gradient_that_is_not_finite_is_caught_under_a_finite_loss(stage):
    def spoil(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    with register_module_forward_hook(spoil), pytest.raises(ValueError, match="The gradient of step 1 is not finite"):
        stage()


def test_unusable_rows_are_left_out_counted_and_limited(stage, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(picture_bytes(300, 300, kind="JPEG")[:2000])
    rows = [chat("<image>", "a", images=["cut.jpg"]), chat("q", "7" * 500), chat("q", "a", "q", "7" * 500)]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    settings = f"data={tmp_path / 'data'}", "batch_size=1", "steps=3", "max_length=100"
    with pytest.raises(ValueError, match=r"max_skipped=0 .*row 0 .*truncated"):
        stage(*settings, "max_skipped=0")
    lines = metrics(stage(*settings).out)
    events = {key: line["loss"] for line in lines for key in ("skipped", "too_long", "shortened") if key in line}
    assert events["skipped"] is None and events["too_long"] is None and events["shortened"] > 0
    with pytest.raises(ValueError, match="Most rows do not fit max_length=3"):
        stage(*settings, "max_length=3", out="other")


def test_too_little_room_is_found_before_step_1(stage, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="checkpoints need"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        stage()
    monkeypatch.setattr(Ranks, "capacity", 10**6)
    with pytest.raises(ValueError, match=r"would need about .* pack_tokens"):
        stage()
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert metrics(stage("check_memory=false", "steps=2").out, "recomputed_layers") == [(4,)] * 2


def test_running_out_of_memory_names_the_settings(stage):
    def allocate(module, inputs):
        torch.empty(2**60, dtype=torch.uint8, device=next(module.parameters()).device)

    with register_module_forward_pre_hook(allocate), pytest.raises(ValueError, match=r"of memory\. Lower pack_tokens"):
        stage()


def test_a_dry_run_needs_no_weights_and_counts_what_the_run_then_has(unbroken, settings, model, tmp_path):
    shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    changes = f"model={tmp_path / 'bare'}", f"out={tmp_path / 'run'}", "steps=3"
    command = "train", "stage2", *settings, *changes, "--dry-run"
    one, eight = (json.loads(cli(*command, "--json", "--gpu", "a100", "--gpus", count)) for count in (1, 8))
    assert "under a minute on 8 × H100" in cli(*command) and not (tmp_path / "run").exists()
    assert one["hours"] == pytest.approx(8 * eight["hours"]) and one["memory_gib"] > eight["memory_gib"]
    lines = metrics(unbroken)[:3]
    assert (one["steps"], one["supervised_tokens"]) == (3, sum(line["supervised_tokens"] for line in lines))
    assert one["trainable_parameters"] == sum(tensor.numel() for tensor in weights(unbroken).values())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-3)])
def test_one_rank_takes_deepspeeds_steps_without_it(stage, tmp_path, monkeypatch, dtype, tolerance):
    monkeypatch.setattr("vlm_merger.engine.optimizer.SLICE", 10_000)
    settings = {"zero_optimization": {"stage": 1, "reduce_bucket_size": "auto"}, "train_batch_size": "auto"}
    (tmp_path / "as-for-trainer.json").write_text(json.dumps(settings | {"bf16": {"enabled": "auto"}}))
    alone = stage(f"dtype={dtype}", out="alone")
    zero = stage(f"dtype={dtype}", f"deepspeed={tmp_path / 'as-for-trainer.json'}", out="zero")
    assert zero.needs_deepspeed(1) and not alone.needs_deepspeed(1)
    found, expected = (metrics(config.out, "loss", "grad_norm") for config in (alone, zero))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
