import json

import pytest

from tests.helpers import cli, encode
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store


def budget(*options):
    return {(row["merger"], row["size"]): row for row in json.loads(cli("budget", *options, "--json"))}


def test_the_papers_example():
    rows = budget("--image", "1152x1152")
    mlp, ttr = rows["mlp", 2], rows["ttr_conv", 3]
    assert (mlp["visual_tokens"], ttr["visual_tokens"], mlp["merger_parameters"]) == (1296, 576, 109_105_152)
    assert ttr["kv_cache_bytes"] == 576 * 36 * 2 * 8 * 128 * 2 and ttr["prefill_flops"] < mlp["prefill_flops"]
    assert "−55.6%" in cli("budget", "--image", "1152×1152")


@pytest.mark.parametrize(
    "options",
    [
        ("--video", "1920x1080x64"),
        ("--video", "1920x1080x8"),
        ("--image", "8000x6000"),
        ("--image", "4000x3000", "--max-pixels", 1_000_000),
    ],
)
def test_capped_media_save_as_much(options):
    assert budget(*options)["ttr", 3]["tokens_saved"] == pytest.approx(5 / 9, abs=0.04)


@pytest.mark.parametrize("kind, size", [("mlp", 2), ("ttr", 3), ("ttr_conv", 5)])
def test_the_counts_are_what_the_model_receives(stock, mixed, tmp_path, kind, size):
    assemble(Assembly(vision=str(stock), merger=kind, size=size, projector_width=16), tmp_path / "model")
    source, row = (
        ModelSource(str(tmp_path / "model")),
        budget("--data", mixed, "--model", tmp_path / "model")[kind, size],
    )
    encoder = source.preprocessing.encoder()
    assert row["visual_tokens"] == sum((encode(encoder, sample).types > 0).sum() for sample in Store(mixed))
    assert row["merger_parameters"] == sum(
        p.numel() for name, p in source.load().named_parameters() if "merger" in name
    )


@pytest.mark.parametrize(
    "options", [(), ("--image", "10"), ("--image", "0x5"), ("--video", "5x5"), ("--image", "99999x99999")]
)
def test_bad_sizes_are_refused(options):
    with pytest.raises(ValueError, match=r"WxH|limit"):
        cli("budget", *options)
