"""`tflops` against PyTorch's own count, and rows beyond the LM's positions."""

import json
import shutil

import pytest
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import chat, cli, metrics, noise, prepared, write_rows
from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.support.files import read_json


def reported_over_counted(out, *settings):
    with FlopCounterMode(display=False) as counter:
        cli("train", "stage1", *settings, "steps=1", "attention=eager", "checkpoint_layers=0", f"out={out}")
    (step,) = metrics(out)
    return step["tflops"] * 1e12 * step["seconds"] / counter.get_total_flops()


@pytest.mark.parametrize("changes", [[], ["train=mergers,llm"], ["train=mergers,llm", "lora.rank=8"]], ids=str)
def test_tflops_leaves_out_what_the_shortcuts_do(settings, changes, tmp_path):
    assert reported_over_counted(tmp_path / "run", *settings, *changes) == pytest.approx(1, abs=0.03)


def test_tflops_leaves_out_a_shared_or_cached_vit(talkative, teacher, tmp_path):
    for seed in range(2):
        noise(192, 192, seed).save(tmp_path / f"{seed}.png")  # whole blocks of 2×2 and of 3×3, so both see it alike
    rows = [chat("<image>What?", "A cat.", images=[f"{seed}.png"]) for seed in range(2)]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    taught = f"model={talkative}", f"teacher={teacher}", f"data={tmp_path / 'data'}", "batch_size=2", "dtype=float32"
    cache = f"feature_cache.folder={tmp_path / 'cache'}", "feature_cache.max_gb=1"
    for name, more in {"shared": (), "filling": cache, "cached": cache}.items():
        assert reported_over_counted(tmp_path / name, *taught, *more) == pytest.approx(1, abs=0.03), name


def train_with_positions(source, positions, folder):
    """One step on a row of many pictures, a row of two rounds, and a row of much text."""
    shutil.copytree(source, model := folder / "model")
    config = read_json(model / "config.json")
    config["text_config"]["max_position_embeddings"] = positions
    (model / "config.json").write_text(json.dumps(config))
    noise(384, 384).save(folder / "a.png")
    rows = [
        chat("<image>" * 6 + "What?", "Noise", images=["a.png"] * 6),
        chat("One", "1", "Two", "2 " * positions),
        chat("Three " * positions, "3"),
    ]
    prepared(write_rows(folder / "rows.jsonl", rows), folder / "data")
    run = f"data={folder / 'data'}", "steps=1", "batch_size=3", "dtype=float32", f"out={folder / 'run'}"
    cli("train", "stage1", f"model={model}", *run)
    (step,) = metrics(folder / "run")
    assert len(step["too_long"]) == 1 and f"the LM's {positions} positions" in step["too_long"][0]
    return step


def test_rows_beyond_the_lms_positions_are_shortened_or_left_out(tmp_path):
    write_random_model(tmp_path / "stock", "smolvlm")
    step = train_with_positions(tmp_path / "stock", 200, tmp_path)
    assert step["shortened"] == {"rounds": 1, "resolution": 1} and step["visual_tokens"] < 200


def test_qwens_pictures_take_fewer_positions_than_tokens(stock, tmp_path):
    step = train_with_positions(stock, 200, tmp_path)
    assert step["shortened"] == {"rounds": 1} and step["visual_tokens"] > 200
