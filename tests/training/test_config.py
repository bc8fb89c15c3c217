import json
import re

import pytest

from tests.helpers import ROOT, cli
from vlm_merger.support.settings import CONFIGS, all_keys
from vlm_merger.training.config import StageConfig, load_config


def test_the_shipped_stages_are_the_papers():
    one, two = load_config("stage1"), load_config("stage2")
    assert (one.train, one.lr, one.min_lr, one.weight_decay, one.batch_size) == (["mergers"], 1e-3, 1e-5, 0.01, 128)
    assert (two.train, two.lr, two.min_lr, two.weight_decay, two.batch_size) == (["mergers", "llm"], 2e-5, 0, 0.02, 64)
    assert two.model == one.out
    for stage in (one, two):
        assert (stage.epochs, stage.dtype, stage.zero, stage.warmup, stage.max_length) == (
            1,
            "auto",
            1,
            0.03,
            16_384,
        )
        assert (stage.video.max_frames, stage.save_every, stage.keep, stage.balance.window) == (64, 1000, 2, 0)


def test_the_schedule():
    config = load_config("stage1")
    rates = [config.lr_factor(step, 1000) for step in range(1000)]
    assert rates[:30] == pytest.approx([n / 30 for n in range(1, 31)]) and rates[30:] == sorted(
        rates[30:], reverse=True
    )
    assert (rates[515], rates[-1]) == pytest.approx((0.505, 0.01), abs=1e-4)


@pytest.mark.parametrize(
    "override, message",
    [
        ("batchsize=4", "unknown key 'batchsize'. Did you mean 'batch_size'"),
        ("video.max_frame=4", "Did you mean 'video.max_frames'"),
        ("max_frames=4", "Did you mean 'video.max_frames'"),
        ("learning_rate=1e-4", "Did you mean 'lr'"),
        ("model={vision: a, sise: 3}", "Did you mean 'model.size'"),
        ("steps=many", "steps: Input should be a valid integer"),
        ("lr=nan", "lr: Input should be"),
        ("zero=4", "zero: Input should be less"),
        ("lr=1e-6", "min_lr .* is above lr"),
        ("lora.rank=8", "train must include llm"),
        ("part_lr.llm=1e-5", "not in train"),
        ("steps", "Expected key=value"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(ValueError, match=message):
        load_config("stage1", [override])


def test_overrides_keep_their_meaning():
    config = load_config(
        "stage1", ["out=007", "data=no", "model=a=b: #c", "train=[mergers, llm]", "dtype=bf16", "checkpoint_layers=3"]
    )
    assert (config.out, config.data, config.model) == ("007", "no", "a=b: #c")
    assert (config.train, config.dtype, config.checkpoint_layers) == (["mergers", "llm"], "bfloat16", 3)


def test_a_config_as_people_save_it(tmp_path):
    text = (CONFIGS / "stage1.yaml").read_text().replace("1.0e-3", "1e-3  # 学习率").replace("\n", "\r\n\r\n")
    (tmp_path / "mine.yaml").write_bytes(text.encode("utf-8-sig"))
    assert load_config(tmp_path / "mine.yaml") == load_config("stage1")


@pytest.mark.parametrize(
    "content, message",
    [
        ({"zero_optimization": {"stage": 2}}, "stage 2, and zero is 1"),
        ({"zero_optimization": {"stage": 1}, "optimizer": {}}, "sets optimizer"),
    ],
)
def test_deepspeed_settings_cannot_bend_the_recipe(tmp_path, content, message):
    (tmp_path / "mine.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        cli("train", "stage1", f"deepspeed={tmp_path / 'mine.json'}", f"out={tmp_path / 'run'}")


def test_the_docs_name_every_key():
    named = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/training.md").read_text()))
    keys = all_keys(StageConfig)
    assert [key for key in keys if key not in named and not any(other.startswith(f"{key}.") for other in keys)] == []
