"""The paper's stages have the authors' resolution, and a run that has begun keeps its own."""

import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image
from qwen_vl_utils import vision_process

from tests.helpers import chat, cli, prepared, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import Resolution
from vlm_merger.support.files import read_json, write_json
from vlm_merger.training.config import load_config

STOCK = Resolution()


def resolution(*overrides, own=STOCK, size=3, merger=None, stage="stage2"):
    shapes = Shapes().with_merger(merger or MergerSpec(), size)
    return replace(own, **load_config(stage, overrides).resolution_for(shapes, own))


@pytest.mark.parametrize(("stage", "size"), [("stage1", 2), ("stage2", 3)])
def test_the_shipped_stages_give_qwen_vl_utils_sizes(stage, size):
    ours, block = resolution(stage=stage, size=size), 16 * size
    for height, width in [(30, 50), (480, 640), (9000, 9000)]:
        assert ours.image_size(height, width, block) == vision_process.smart_resize(height, width, block)
    for height, width in [(192, 384), (384, 768), (1152, 1920)]:  # whole blocks, since it rounds a list twice
        frames = {"video": [Image.new("RGB", (width, height))] * 2}
        theirs = vision_process.fetch_video(frames, image_patch_size=block // 2)
        assert ours.frame_size(2, height, width, block) == theirs.shape[2:]


def test_the_cheaper_caps_are_the_models_even_after_a_stage_with_the_authors():
    assert resolution("caps=model") == resolution("caps=model", own=resolution()) == STOCK != resolution()
    assert resolution(own=resolution()) == resolution("caps=authors") == resolution()


def test_caps_that_were_chosen_stay():
    for chosen in (resolution("image.max_pixels=9000"), resolution(own=Resolution(max_pixels=9000))):
        assert (chosen.min_pixels, chosen.max_pixels) == (STOCK.min_pixels, 9000)
        assert chosen.min_frame_pixels == 128 * 48**2
    assert resolution("video.max_frame_pixels=9000").min_frame_pixels == 0
    assert resolution("teacher=t", stage="stage1") == resolution(merger=MergerSpec(sizes=[2, 3])) == STOCK
    assert resolution("caps=authors", own=Resolution(max_pixels=9000)) == resolution()


def test_a_shrunk_model_still_has_the_tokens_of_the_larger_blocks():
    assert resolution(size=2, own=Resolution(shrink=1.5)) == replace(resolution(), shrink=1.5)


@pytest.fixture
def inputs(stock, tmp_path):
    """A model with Qwen3-VL's own caps, and some rows."""
    folder, source = shutil.copytree(stock, tmp_path / "stock"), ModelSource(str(stock))
    source.preprocessing.at(**vars(STOCK)).save(folder, remote_code=False)
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    rows = [chat("<image>", "cat " * n, images=["a.png"]) for n in (1, 2)]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    return folder, tmp_path / "data"


EARLIER = {None: ["caps=null"], "authors": ["caps=authors", "video.min_frame_pixels=0"]}  # what each meant then


@pytest.mark.parametrize("caps", EARLIER)
def test_a_run_of_an_earlier_release_resumes_with_its_own_caps_and_dtype(inputs, tmp_path, monkeypatch, caps):
    monkeypatch.setattr("vlm_merger.engine.run_folder.fast_dtype", lambda: "float32")
    out = tmp_path / "run"
    command = "train", "stage1", f"model={inputs[0]}", f"data={inputs[1]}", "steps=2", "batch_size=1", "save_every=1"
    cli(*command, f"out={out}", "dtype=bfloat16", *EARLIER[caps])
    began = ModelSource(str(out)).pixels.resolution
    shutil.rmtree(out / "checkpoint-2")
    stored = read_json(out / "run.json")
    del stored["config"]["video"]["min_frame_pixels"]
    write_json(out / "run.json", stored)

    for change, named in [("dtype=float32", "dtype was bfloat16"), ("video.min_frame_pixels=5", "min_frame_pixels")]:
        with pytest.raises(UserError, match=named):
            cli(*command, f"out={out}", change)
    cli(*command, f"out={out}", *[f"caps={caps}"] if caps else [])
    resumed = ModelSource(str(out))
    assert (resumed.pixels.resolution, resumed.checkpoint.record.dtype) == (began, "bfloat16")
    assert resumed.checkpoint.finished

    cli(*command, f"out={tmp_path / 'new'}")
    new = ModelSource(str(tmp_path / "new"))
    assert (new.pixels.resolution, new.checkpoint.record.dtype) == (resolution(size=2), "float32")


def test_a_study_of_an_earlier_release_keeps_its_settings_for_new_seeds_and_arms(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_merger.engine.run_folder.fast_dtype", lambda: "float32")
    cli("data", "synth", "words", "--rows", 2, "--out", tmp_path / "words")
    base = {
        "model": {"vision": str(inputs[0])},
        "stages": {"stage1": {"data": str(inputs[1]), "steps": 1}},
        "eval": {"data": str(tmp_path / "words"), "limit": 1, "max_new_tokens": 1},
    }
    (tmp_path / "study.yaml").write_text(json.dumps({"base": base, "arms": {"a": {}, "b": {}}, "sweep": False}))
    command = "study", tmp_path / "study.yaml", "--out", tmp_path / "out"
    cli(*command, "only=a", "base.stages.stage1={caps: null, dtype: bfloat16}")
    stored = read_json(note := tmp_path / "out/arms/a/arm.json")
    del stored["identity"]["stages"]["stage1"]["caps"]
    write_json(note, stored)

    cli(*command, "arms.a=null")
    assert [arm["name"] for arm in read_json(tmp_path / "out/results.json")["arms"]] == ["b"]
    later = ModelSource(str(tmp_path / "out/arms/b/seed-0/stage1"))
    assert (later.pixels.resolution, later.checkpoint.record.dtype) == (STOCK, "bfloat16")
    cli(*command)
    assert [arm["name"] for arm in read_json(tmp_path / "out/results.json")["arms"]] == ["a", "b"]
