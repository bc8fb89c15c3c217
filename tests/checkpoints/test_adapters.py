"""Models that were tuned with peft."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.helpers import cli
from vlm_merger import UserError
from vlm_merger.checkpoints.tiny import write_random_model


@pytest.fixture(scope="module", params=["qwen3_vl", "smolvlm"])
def tuned(request, tmp_path_factory):
    """`adapter` is what peft saves, `together` has the base's files too, and `merged` is peft's own merge."""
    folder = tmp_path_factory.mktemp("tuned")
    write_random_model(folder / "base", request.param)
    settings = LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder / "base"), settings)
    model.save_pretrained(folder / "adapter")
    model.save_pretrained(shutil.copytree(folder / "base", folder / "together"))
    model.merge_and_unload().save_pretrained(shutil.copytree(folder / "base", folder / "merged"))
    return folder


def weights_after(*command, out):
    cli(*command, "--out", out)
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize("name", ["adapter", "together"])
@pytest.mark.parametrize("command", [["export"], ["assemble", "--merger", "mlp", "--size", 2, "--vision"]])
def test_an_adapter_is_the_tuned_model(tuned, tmp_path, name, command):
    expected = weights_after(*command, tuned / "merged", out=tmp_path / "expected")
    torch.testing.assert_close(weights_after(*command, tuned / name, out=tmp_path / "found"), expected)


def test_a_run_starts_from_the_tuned_weights(tuned, mixed, tmp_path):
    for name in ("adapter", "merged"):
        models = f"model.vision={tuned / name}", "model.size=8", f"teacher={tuned / name}"
        cli("train", "retrofit", *models, f"data={mixed}", "steps=1", "dtype=float32", f"out={tmp_path / name}")
    found, expected = (json.loads((tmp_path / name / "metrics.jsonl").read_text()) for name in ("adapter", "merged"))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_the_adapters_own_template_is_kept(tuned, tmp_path):
    adapter = shutil.copytree(tuned / "adapter", tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("{# tuned #}" + (tuned / "base/chat_template.jinja").read_text())
    cli("export", adapter, "--out", tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").read_text().startswith("{# tuned #}")


def test_an_adapter_that_does_not_fit_is_refused(tuned, tmp_path):
    adapter = shutil.copytree(tuned / "adapter", tmp_path / "adapter")
    weights = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name.replace("layers.0.", "layers.99."): tensor for name, tensor in weights.items()}, file)
    with pytest.raises(UserError, match=r"lacks weights: .*layers\.0\."):
        cli("export", adapter, "--out", tmp_path / "export")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "/gone"}')
    with pytest.raises(UserError, match=r"is a LoRA adapter, and needs the base .*/gone does not exist"):
        cli("export", adapter, "--out", tmp_path / "export")
    assert not (tmp_path / "export").exists()
