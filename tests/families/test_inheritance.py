"""Mergers that start as their source's own."""

import shutil
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from tests.families.test_conformance import DISTINCT, assert_alike, packed_and_plain
from tests.helpers import cli, metrics
from vlm_merger import assemble, train
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.families import FAMILIES
from vlm_merger.model.blocks import resampled, tiles_in_blocks
from vlm_merger.model.compressors import COMPRESSORS
from vlm_merger.model.merger import Merger, MergerSpec
from vlm_merger.support.files import read_json, write_json

MERGERS = [kind for kind in COMPRESSORS if ":" not in kind]


@torch.no_grad()
def logits(folder, media, size=None):
    answerer = Answerer(ModelSource(str(folder)), device="cpu", size=size)
    prompt = answerer.encode(question_about("What?", [media / "b.png"], [media / "clip.mp4"]))
    return answerer.model(**answerer.preprocessing.model_inputs([prompt])).logits


@pytest.mark.parametrize("family, merger", [*product(FAMILIES, ["mlp"]), *product(DISTINCT, ["ttr_conv"])])
def test_at_the_stock_size_it_gives_the_stock_logits(family, stock_of, model_of, media, merger):
    size = ModelSource(str(stock_of(family))).config.block_size
    inheriting = model_of(family, merger=merger, size=size, inherit=True)
    torch.testing.assert_close(logits(inheriting, media), logits(stock_of(family), media))


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_an_elastic_model_inherits_as_the_fixed_ones_do(stock_of, model_of, media, kind):
    own = ModelSource(str(stock_of(kind))).config.block_size
    elastic = model_of(kind, merger="ttr_multi", sizes=(own, 5), size=5, inherit=True)
    torch.testing.assert_close(logits(elastic, media, own), logits(stock_of(kind), media))
    for merger in ("mean", "attention"):
        torch.testing.assert_close(
            logits(elastic, media), logits(model_of(kind, merger=merger, size=5, inherit=True), media)
        )
    assert not logits(elastic, media).allclose(logits(model_of(kind, merger="mean", size=5), media), atol=1e-3)


@pytest.mark.parametrize("old, new", [(3, 2), (5, 4), (8, 2), (2, 4)])
def test_resampling_is_the_mean_by_area(old, new):
    blocks = torch.randn(3, old, old, 7)
    fine = blocks.permute(0, 3, 1, 2).repeat_interleave(new, 2).repeat_interleave(new, 3)
    expected = F.avg_pool2d(fine, old).permute(0, 2, 3, 1)
    torch.testing.assert_close(resampled(blocks.flatten(0, 2), old, new), expected.flatten(0, 2))


@pytest.mark.parametrize("deepstack", [False, True])
def test_an_mlp_folds_the_resampling_in_after_its_norm(deepstack):
    stock, inheriting = (Merger(MergerSpec(), 8, size, 5, deepstack) for size in (2, 3))
    for parameter in stock.parameters():
        parameter.data.normal_()
    inheriting.inherit(stock)
    x = torch.randn(4 * 9, 8)
    plain = F.layer_norm(x.view(-1, inheriting.norm_width), [inheriting.norm_width], eps=1e-6).view_as(x)
    cells = resampled(plain, 3, 2).view(-1, stock.norm_width) * stock.norm.weight + stock.norm.bias
    expected = stock.linear_fc2(F.gelu(stock.linear_fc1(cells.view(4, -1))))
    torch.testing.assert_close(inheriting(x, torch.tensor([[1, 6, 6]])), expected, rtol=1e-4, atol=1e-4)


def test_smolvlms_linear_is_the_stock_one_on_resampled_blocks(model_of, media):
    folded, beside = (model_of("idefics3", merger=merger, size=5, inherit=True) for merger in ("mlp", "mean"))
    torch.testing.assert_close(logits(folded, media), logits(beside, media), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind, size", [("qwen3_vl", 3), ("qwen3_5", 4), ("idefics3", 8)])
def test_an_inheriting_mlp_is_a_stock_checkpoint(model_of, kind, size):
    folder = model_of(kind, merger="mlp", size=size, inherit=True)
    assert not any(folder.glob("*.py")) and "untrained" not in (folder / "README.md").read_text()
    assert transformers.AutoModelForImageTextToText.from_pretrained(folder).config.model_type == kind


@pytest.mark.parametrize("merger", MERGERS)
def test_every_weight_of_an_inheriting_merger_learns_and_budget_counts_it(model_of, settings, tmp_path, merger):
    folder = model_of("qwen3_vl", merger=merger, inherit=True)
    train("stage1", [*settings, f"model={folder}", f"out={tmp_path}", "steps=3", "weight_decay=0"])
    before, after = (ModelSource(str(source)).load().mergers for source in (folder, tmp_path))
    for old, new in zip(before, after, strict=True):
        assert not [name for name, weight in new.named_parameters() if weight.equal(old.get_parameter(name))]
    assert ModelSource(str(folder)).shapes.merger_parameters == sum(p.numel() for m in after for p in m.parameters())


def test_an_inherited_weights_step_follows_its_scale(model_of, settings, tmp_path):
    """Adam's first step is as large as its rate."""
    folder, name = model_of("qwen3_vl", inherit=True), "model.visual.merger.{}linear_fc2.weight"
    before = load_file(folder / "model.safetensors")
    stock = torch.cat([w.flatten() for key, w in before.items() if ".stock." in key and w.ndim == 2])
    scale = stock.square().mean().sqrt().item()

    def steps(out, *changes):
        train("stage1", [*settings, f"model={folder}", f"out={out}", "steps=1", "weight_decay=0", *changes])
        cli("export", out, "--out", out / "export")
        after = load_file(out / "export/model.safetensors")
        return [(after[key] - before[key]).abs().max().item() for key in (name.format("stock."), name.format(""))]

    assert steps(tmp_path / "usual") == pytest.approx([1e-3 * scale / 0.1, 1e-3], rel=0.01)
    assert steps(tmp_path / "told", "part_lr.mergers=5e-4") == pytest.approx([5e-4, 5e-4], rel=0.01)
    assert ModelSource(str(tmp_path / "usual/export")).inheritance == ModelSource(str(folder)).inheritance


def test_a_retrofit_inherits_unless_it_began_without(stock_of, mixed, tmp_path):
    source = stock_of("qwen3_vl")
    usual = [f"model.vision={source}", f"teacher={source}", f"data={mixed}", "model.size=2", "dtype=float32"]
    usual += ["batch_size=4", "steps=2", "save_every=1", "workers=0"]
    train("retrofit", [*usual, f"out={tmp_path / 'inheriting'}"])
    train("retrofit", [*usual, f"out={tmp_path / 'noise'}", "model.inherit=false"])
    assert metrics(tmp_path / "inheriting")[0]["loss"] == 0 < metrics(tmp_path / "noise")[0]["loss"]

    shutil.copytree(tmp_path / "noise", old := tmp_path / "old", ignore=shutil.ignore_patterns("checkpoint-2"))
    write_json(old / "assembly.json", {k: v for k, v in read_json(old / "assembly.json").items() if k != "inherit"})
    with pytest.raises(ValueError, match=r"model\.inherit was False"):
        train("retrofit", [*usual, f"out={old}", "model.inherit=true"])
    train("retrofit", [*usual, f"out={old}"])
    assert metrics(old, "loss") == metrics(tmp_path / "noise", "loss")


@pytest.mark.parametrize(
    "kind, source, changes, message",
    [
        ("qwen3_vl", {}, {}, "Only an mlp merger can be inherited, and the source has ttr_conv"),
        ("qwen3_vl", None, {"llm": "other"}, "Drop llm"),
        ("qwen3_vl", None, {"merger": "mlp", "projector_width": 8}, "at least the source's"),
        ("idefics3", None, {"merger": "mlp", "projector_width": 8}, "Drop projector_width"),
        ("idefics3", None, {"merger": "drop", "size": 3}, "cannot add tokens"),
        ("qwen3_vl", None, {"merger": "drop"}, "is for SmolVLM"),
    ],
)
def test_what_cannot_be_inherited_is_refused(stock_of, model_of, tmp_path, kind, source, changes, message):
    vision = stock_of(kind) if source is None else model_of(kind, **source)
    with pytest.raises(ValueError, match=message):
        assemble(vision, tmp_path / "model", inherit=True, **changes)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("assembly", [{"size": 5}, {"size": 8, "sizes": (4, 8)}])
def test_drop_keeps_the_stock_tokens_that_stand_out(stock_of, model_of, mixed, media, assembly):
    folder = model_of("idefics3", merger="drop", inherit=True, **assembly)
    assert_alike(*packed_and_plain(folder, mixed, [0, 7, 2]))
    stock, ours = (ModelSource(str(source)).load().mergers[0] for source in (stock_of("idefics3"), folder))
    x, grid = torch.randn(2, 20, 20, 32), torch.tensor([[2, 20, 20]])
    expected = []
    for tile in stock(tiles_in_blocks(x, 4)[0], grid).split(25):
        ranked = sorted(range(25), key=lambda n: -(tile[n] - tile.mean(0)).norm())
        expected.append(tile[sorted(ranked[: (20 // assembly["size"]) ** 2])])
    torch.testing.assert_close(ours(x.flatten(0, 2), grid), torch.cat(expected))
    if "sizes" in assembly:
        torch.testing.assert_close(logits(folder, media, 4), logits(stock_of("idefics3"), media))
