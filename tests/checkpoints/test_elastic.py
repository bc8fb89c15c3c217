import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.checkpoints.test_export import OLDEST, encoded, messages_of
from tests.helpers import cli, metrics, noise, run
from tests.training.reference import train_plainly
from tests.training.test_train import assert_same_run
from vlm_merger import assemble, train
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer, finest_size, question_about
from vlm_merger.model.merger import Merger, MergerSpec
from vlm_merger.model.qwen_processing import MergerVLProcessor
from vlm_merger.training.config import load_config


@pytest.fixture(scope="module")
def files(media):
    return [("image", media / "c.png"), ("image", media / "b.png"), ("video", media / "clip.mp4")]


def answerer_of(folder, **sizes):
    return Answerer(ModelSource(str(folder)), device="cpu", **sizes)


@torch.no_grad()
def logits(answerer, files):
    return answerer.model(**answerer.preprocessing.model_inputs([encoded(answerer, files)])).logits[0]


@pytest.mark.parametrize("kind", ["ttr", "ttr_conv", "ttr_multi", "mean", "attention", "ldp"])
def test_each_size_is_exactly_a_fixed_model_with_the_same_weights(talkative, files, tmp_path, kind):
    assemble(talkative, tmp_path / "elastic", merger=kind, sizes=[2, 3, 4])
    for size in (2, 3, 4):
        assemble(talkative, tmp_path / str(size), merger=kind, size=size)
        fixed, elastic = answerer_of(tmp_path / str(size)), answerer_of(tmp_path / "elastic", size=size)
        tower = fixed.model.model.visual
        shape = tower.config.hidden_size, size, tower.config.out_hidden_size
        for place in range(len(tower.deepstack_merger_list)):  # a norm over one patch, as the main merger has
            tower.deepstack_merger_list[place] = Merger(MergerSpec(kind), *shape, deepstack=False)
        for parameter in elastic.model.model.visual.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        fixed.model.load_state_dict(elastic.model.state_dict(), assign=True)  # a product's rounding follows alignment
        assert torch.equal(logits(elastic, files), logits(fixed, files))


def test_an_export_at_one_size_is_a_fixed_model(elastic, files, tmp_path):
    cli("export", elastic, "--size", 4, "--out", tmp_path / "four")
    fixed = answerer_of(tmp_path / "four")
    assert torch.equal(logits(fixed, files), logits(answerer_of(elastic, size=4), files))
    assert "ttr_multi 4×4 merger" in (tmp_path / "four/README.md").read_text()
    stock = transformers.Qwen3VLProcessor.from_pretrained(tmp_path / "four").image_processor
    assert stock.merge_size == 4 and not fixed.preprocessing.elastic_sizes
    with pytest.raises(ValueError, match="authors' layout"):
        cli("export", elastic, "--size", 4, "--layout", "authors", "--out", tmp_path / "theirs")


def test_pictures_and_video_each_get_their_own_size(elastic, files):
    def embeddings(answerer):
        sample = encoded(answerer, files)
        inputs = answerer.preprocessing.model_inputs([sample])
        positions, _ = answerer.model.model.get_rope_index(**inputs)
        assert torch.equal(positions[:, 0], sample.positions)
        first = answerer.model(**inputs, output_hidden_states=True).hidden_states[0][0]
        return first[sample.types == 1], first[sample.types == 2]

    pictures, video = embeddings(answerer_of(elastic, size=2, video_size=4))
    assert torch.equal(pictures, embeddings(answerer_of(elastic, size=2))[0])
    assert torch.equal(video, embeddings(answerer_of(elastic, size=4))[1])


@pytest.mark.parametrize("release", ["current", "oldest"])
def test_plain_transformers_chooses_the_size_per_call(elastic, files, tmp_path, release):
    if release == "oldest" and not OLDEST.is_dir():
        pytest.skip("transformers 5.17 is not installed beside this environment")
    script, out = Path(__file__).with_name("elastic_outsider.py"), tmp_path / "found"
    variables = {"PYTHONPATH": OLDEST if release == "oldest" else "", "HF_MODULES_CACHE": tmp_path / "code"}
    run(sys.executable, "-P", script, elastic, json.dumps(messages_of(files)), out, **variables)
    found = torch.load(out)
    for size, video_size in [(3, 3), (4, 4), (2, 4)]:
        expected = logits(answerer_of(elastic, size=size, video_size=video_size), files)
        torch.testing.assert_close(found[f"{size} {video_size}"], expected)
    assert found["beams"].shape == (1, len(found["2 4"]) + 2)
    answerer = answerer_of(elastic, size=4, video_size=2)
    assert found["4 2"].strip() == answerer.answer([encoded(answerer, files)], 4)[0]


def processor_of(folder):
    stock = transformers.Qwen3VLProcessor.from_pretrained(folder)
    return stock, MergerVLProcessor(stock.image_processor, stock.tokenizer, stock.video_processor)


def test_the_stock_processor_never_stands_in_unasked(model):
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.AutoProcessor.from_pretrained(model, trust_remote_code=False)


def test_a_mismatch_of_processor_and_model_is_an_error(elastic, model):
    asked = {"text": "<|image_pad|>", "images": noise(192, 192), "return_tensors": "pt"}  # whole blocks at any size
    (stock, own), (_, fixed) = processor_of(elastic), processor_of(model)
    for processor, folder in [(stock, elastic), (fixed, elastic), (own, model)]:
        with pytest.raises(ValueError, match="not made by this model's processor"):
            ModelSource(str(folder)).load()(**processor(**asked))
    with pytest.raises(ValueError, match="size 2 or 3 or 4, not 6"):
        own(**asked, merge_size=6)
    with pytest.raises(ValueError, match="size 3, not 2"):
        fixed(**asked, merge_size=2)
    own.image_processor.merge_sizes = [2, 6]  # another elastic model's
    with pytest.raises(ValueError, match="size 2 or 3 or 4, not 6"):
        ModelSource(str(elastic)).load()(**own(**asked, merge_size=6))


def test_a_videos_cap_stays_in_pixels(elastic):
    videos = processor_of(elastic)[1].video_processor
    videos.max_frame_pixels, frames = 192 * 192, torch.zeros(4, 3, 768, 768, dtype=torch.uint8)
    grids = [videos(frames, merge_size=size, do_sample_frames=False)["video_grid_thw"].tolist() for size in (2, 3, 4)]
    assert grids == [[[2, 6, 6]], [[2, 4, 4]], [[2, 3, 3]]]


def test_the_finest_size_that_fits(elastic, media, tmp_path):
    noise(192, 192).save(picture := tmp_path / "square.png")  # 36, 16 and 9 tokens
    sample, preprocessing = question_about("What?", [picture]), ModelSource(str(elastic)).preprocessing
    assert [finest_size(sample, preprocessing, limit) for limit in (36, 35, 16, 15, 9)] == [2, 3, 3, 4, 4]
    with pytest.raises(ValueError, match="Even at 4×4 this takes 9 visual tokens"):
        finest_size(sample, preprocessing, 8)
    ask = "ask", elastic, "--image", picture, "What is this?", "--max-new-tokens", 8
    assert cli(*ask, "--max-visual-tokens", 15) == cli(*ask, "--size", 4) != cli(*ask, "--size", 2)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--merger", "mlp", "--sizes", "2,3"], "cannot take sizes"),
        (["--sizes", "2,4"], "must be among sizes"),
        (["--sizes", "3,9"], "from 2 to 8"),
    ],
)
def test_bad_sizes_are_refused_before_any_download(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        cli("assemble", "--vision", "no/where", *arguments, "--out", tmp_path / "model")


def test_a_fixed_model_refuses_another_size(model, tmp_path):
    for command in (["ask", model, "Hi"], ["export", model, "--out", tmp_path / "out"]):
        with pytest.raises(ValueError, match="size 3, not 2"):
            cli(*command, "--size", 2)


def test_training_takes_the_sizes_in_turn_and_resumes(elastic, settings, tmp_path):
    changes = [*settings, f"model={elastic}", "steps=5", "save_every=2", "keep=9"]
    whole = [*changes, f"out={tmp_path / 'whole'}"]
    train("elastic", whole)
    config = load_config("elastic", whole)
    assert metrics(config.out, "size") == [(2,), (3,), (4,), (2,), (3,)]
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=2e-4, atol=0)

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-5"))
    train("elastic", [*changes, f"out={tmp_path / 'resumed'}"])
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")

    cache = f"feature_cache={{folder: {tmp_path / 'features'}, max_gb: 1}}"
    train("elastic", [*changes, cache, f"out={tmp_path / 'cached'}"])
    torch.testing.assert_close(metrics(tmp_path / "cached", "loss"), metrics(config.out, "loss"), rtol=1e-4, atol=0)


def test_a_study_scores_an_elastic_arm_at_each_size(talkative, tmp_path):
    stage = {"steps": 3, "batch_size": 2, "dtype": "float32", "workers": 0, "validate_every": 3}
    base = {"model": {"vision": str(talkative)}, "stages": {"stage1": stage}, "eval": {"max_new_tokens": 2}}
    arms = {"elastic": {"model": {"sizes": [3, 4]}}, "fixed": {}}
    study = {"synthetic": {"rows": {"numbers": 6}, "held_out": 3}, "base": base, "arms": arms, "baseline": "fixed"}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    cli("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
    found = json.loads((tmp_path / "out/results.json").read_text())["arms"]
    assert {arm["name"]: arm["visual_tokens"] for arm in found} == {"elastic-3x3": 8, "elastic-4x4": 6, "fixed": 8}
    assert list(metrics(tmp_path / "out/arms/elastic/seed-0/stage1")[-1]["validation"]) == [
        "numbers 3×3",
        "numbers 4×4",
    ]
