"""Dry runs, with and without the real model and data."""

import json
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

from tests.helpers import ROOT, cli
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.estimates.stand_ins import SHIPPED
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import CONFIGS, read_yaml

STUDIES = [f"study study/{path.stem}" for path in sorted((CONFIGS / "study").glob("*.yaml"))]
STAGES = [f"train {path.stem}" for path in sorted(CONFIGS.glob("*.yaml"))]
OTHERS = ["lm train lm/345m", "lm train lm/cpu", "retrofit HuggingFaceTB/SmolVLM-500M-Instruct photos --size 5"]


@pytest.fixture(autouse=True)
def nothing_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.setattr("vlm_merger.training.packs.SURVEYED_ROWS", 100)


def plan(*command):
    return json.loads(cli(*command, "--dry-run", "--json"))


@pytest.mark.parametrize("command", STAGES + STUDIES + OTHERS)
def test_everything_shipped_is_planned_in_an_empty_folder(command, tmp_path):
    found = plan(*command.split(), "--gpus", 4)
    assert found["gpu_hours"] == pytest.approx(4 * found["hours"]) and found["gpu_hours"] > 0
    assert 0 < found["memory_gib"] < 80 and len(found["assumed"]) > 1
    assert found["total_disk_gb"] > sum(found["download_gb"].values()) and not list(tmp_path.iterdir())


def test_the_weekend_fits_its_limits_and_downloads_the_shards_that_it_reads():
    found = plan("study", "study/weekend")
    assert found["gpu_hours"] < 150 and found["total_disk_gb"] < 200
    pattern = read_yaml(CONFIGS / "data/weekend.yaml")["sources"][0]["path"].removeprefix("LLaVA-NeXT-Data/")
    assert f"--include '{pattern}'" in (ROOT / "data_prep/download.sh").read_text()
    assert sum(fnmatch(f"data/train-{number:05}-of-00250.parquet", pattern) for number in range(250)) == 100


@pytest.mark.parametrize(("name", "published"), [("4B", 4_437_815_808), ("2B", 2_127_532_032)])
def test_the_shipped_shapes_have_the_published_parameters(name, published):
    source = ModelSource(str(SHIPPED / f"Qwen--Qwen3-VL-{name}-Instruct"))
    with torch.device("meta"):
        assert source.family.model_class(source.config).num_parameters() == published


def test_the_random_models_shapes_are_its_own(tmp_path):
    write_random_model(tmp_path / "random")
    real, shipped = (ModelSource(str(folder)).shapes for folder in (tmp_path / "random", SHIPPED / "random-qwen3-vl"))
    assert real.vision == shipped.vision and replace(real.text, vocab_size=512) == shipped.text


@pytest.mark.parametrize("joined", [False, True])
def test_a_model_that_is_not_assembled_is_planned_as_if_it_were(stock, mixed, tmp_path, joined):
    assembly = {"vision": str(stock), "size": 4, "max_pixels": 9000} | ({"llm": str(stock)} if joined else {})
    before = plan("train", "stage2", f"data={mixed}", f"model={json.dumps(assembly)}")
    assemble(Assembly(**assembly), tmp_path / "runs/model")
    after = plan("train", "stage2", f"data={mixed}")
    for key in ["parameters", "trainable_parameters", "visual_tokens", *([] if joined else ["tokens"])]:
        assert before[key] == after[key]
    assert not after["download_gb"] and after["assumed"][1:] == ["runs/stage1 is not there, and will train runs/model."]


def test_a_mistyped_path_is_not_assumed():
    with pytest.raises(UserError, match="not a prepared"):
        plan("train", "stage1", "data=data/stagel")


def test_a_retrofit_is_planned_from_the_users_own_rows(teacher, media):
    found = plan("retrofit", teacher, media, "--prompt", "What?", "--size", 3, "epochs=1")
    assert found["samples"] == 4 and "is 4 rows" in " ".join(found["assumed"])
