import shutil
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import Qwen3VLForConditionalGeneration

from tests.helpers import encode
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.merger import Merger, MergerSpec
from vlm_merger.model.modeling import MergerVLConfig, MergerVLForConditionalGeneration


def batch(source, data):
    encoder = source.preprocessing.encoder()
    return source.preprocessing.model_inputs([encode(encoder, row) for row in Store(data)])


def test_our_mlp_gives_the_stock_logits(stock, mixed):
    source = ModelSource(str(stock))
    inputs = batch(source, mixed)
    expected = Qwen3VLForConditionalGeneration.from_pretrained(stock)(**inputs).logits
    torch.testing.assert_close(source.load()(**inputs).logits, expected)


@pytest.mark.parametrize("deepstack", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "ttr_conv"])
def test_the_layers_are_the_papers(kind, deepstack):
    merger, x, grid = (
        Merger(MergerSpec(kind), 16, 3, 10, deepstack),
        torch.randn(18, 16) * 3 + 1,
        torch.tensor([[1, 3, 6]]),
    )
    span = 144 if deepstack else 16
    hidden = F.layer_norm(x.view(-1, span), [span], eps=1e-6).view(18, 16)
    hidden = hidden.view(2, 144) if kind == "mlp" else F.layer_norm(merger.compressor(hidden, grid), [16], eps=1e-6)
    assert merger.linear_fc1.weight.shape == (hidden.shape[1],) * 2
    torch.testing.assert_close(merger(x, grid), merger.linear_fc2(F.gelu(merger.linear_fc1(hidden))))


@pytest.mark.parametrize(
    "spec, fan_in", [(MergerSpec("mlp"), True), (MergerSpec("ttr"), False), (MergerSpec("ttr", 256, "fan_in"), True)]
)
def test_projector_initialisation_survives_building_the_model(model, spec, fan_in):
    config = ModelSource(str(model)).config
    config.merger = asdict(spec)
    for merger in MergerVLForConditionalGeneration(config).model.visual.mergers:
        for linear in (merger.linear_fc1, merger.linear_fc2):
            variance = linear.weight.var().item() * linear.in_features
            assert variance == pytest.approx(1 if fan_in else 1 / 3, rel=0.1)
            assert linear.bias.any() != fan_in
        assert merger.linear_fc1.out_features == (spec.projector_width or merger.linear_fc1.in_features)


def count_4b(kind, size):
    shapes = Shapes().with_merger(MergerSpec(kind), size)
    config = MergerVLConfig(
        vision_config=asdict(shapes.vision),
        text_config=asdict(shapes.text),
        tie_word_embeddings=True,
        merger={"kind": kind},
    )
    with torch.device("meta"):
        parameters = dict(MergerVLForConditionalGeneration(config).named_parameters())
    mergers = sum(p.numel() for name, p in parameters.items() if "merger" in name)
    assert mergers == shapes.merger_parameters
    return sum(p.numel() for p in parameters.values()), mergers


def test_parameter_counts_of_the_4b_recipe():
    assert count_4b("mlp", 2) == (4_437_815_808, 109_105_152)
    d, out = 1024, 2560
    mergers = 4 * (11 * d + 2 * d + (d + 1) * d + (d + 1) * out) + 2 * d + 3 * 2 * 9 * d
    assert count_4b("ttr_conv", 3) == (4_437_815_808 - 109_105_152 + mergers, mergers)


@pytest.mark.parametrize("fault", ["lacks", "has unused", "has ill-shaped"])
def test_a_weight_that_does_not_fit_is_an_error(model, tmp_path, fault):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    weights, name = load_file(model / "model.safetensors"), "model.visual.merger.compressor.ridge_rho"
    changes = {
        "lacks": {},
        "has unused": {name: weights[name], f"{name}2": torch.ones(1)},
        "has ill-shaped": {name: torch.ones(3)},
    }
    del weights[name]
    save_file(weights | changes[fault], tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"{fault} weights: .*ridge_rho"):
        ModelSource(str(tmp_path)).load()


def test_generate_needs_no_token_types(model, mixed):
    source = ModelSource(str(model))
    vlm, inputs = source.load(), batch(source, mixed)
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = vlm.generate(**inputs, **settings).logits
    del inputs["mm_token_type_ids"]
    torch.testing.assert_close(vlm.generate(**inputs, **settings).logits, expected, rtol=0, atol=0)
