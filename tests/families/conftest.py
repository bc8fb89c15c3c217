import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from vlm_merger import assemble
from vlm_merger.families import FAMILIES, family_of


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def stock_of(tmp_path_factory):
    """A family's tiny stock model, with weights so large that every part shows in its answers."""

    @cache
    def write(family):
        family_of(family).write_random(folder := tmp_path_factory.mktemp(family), ["What is this? A red cat sat."])
        weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
        for name, weight in weights.items():
            if ".layers." in name and "vision" not in name and weight.ndim > 1:
                weight.normal_(std=0.5 if "conv1d" in name else 0.12, generator=generator)
            elif name.endswith("A_log"):  # a state that lasts
                weight -= 4
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        if "router_aux_loss_coef" in config["text_config"]:
            config["text_config"]["router_aux_loss_coef"] = 2.0
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture(scope="session")
def model_of(stock_of, tmp_path_factory):
    """With new mergers: TTR+conv 3×3 unless told."""

    @cache
    def write(family, **assembly):
        assemble(stock_of(family), folder := tmp_path_factory.mktemp(family) / "model", **assembly)
        return folder

    return write
