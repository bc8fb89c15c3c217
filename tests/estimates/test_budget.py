import json
import math
from dataclasses import replace
from itertools import product

import pytest
from PIL import Image

from tests.helpers import cli, encode
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.estimates import budget as budgeting
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.families import family_of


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


@pytest.mark.parametrize("picture", ["4000x3000", "300x9000", "9000x9000"])
def test_the_reverse_answer_is_what_its_cap_gives(picture):
    for arm, row in budget("--image", picture, "--max-tokens", 500).items():
        allowed = row["equal_tokens"]
        given = budget("--image", picture, "--max-pixels", allowed["pixel_cap"])[arm]
        assert all(given[key] == allowed[key] for key in ("width", "height", "visual_tokens"))
        assert 300 < allowed["visual_tokens"] <= 500


@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm", "idefics3"])
def test_every_rows_cap_gives_its_tokens(tmp_path, kind):
    family_of(kind).write_random(tmp_path)
    source = ModelSource(str(tmp_path))
    shapes, usual, checked = source.shapes, source.pixels.resolution, 0
    pictures = [parse_size(size, "image", 1) for size in ("9000x9000", "8000x6000", "3000x9000")]
    for media, limit in product([*([picture] for picture in pictures), pictures], [40, 150, 576, 5000]):
        workload = Workload.of([item] for item in media)
        for row in budgeting.budget(workload, shapes, usual, kinds=["mlp"], max_tokens=limit):
            if allowed := row["equal_tokens"]:
                arm = shapes.with_merger(shapes.merger, row["size"])
                given = workload.measure(arm, replace(usual, max_pixels=allowed["pixel_cap"]))
                assert given["visual_tokens"] == allowed["visual_tokens"] <= limit * len(media)
                if row["visual_tokens"] <= limit * len(media):  # what fits as it is loses nothing
                    assert allowed["visual_tokens"] >= row["visual_tokens"]
                assert not shapes.tiled or math.sqrt(allowed["pixel_cap"]) % shapes.tiling.tile == 0
                checked += 1
    assert checked > 30


def test_equal_tokens_stand_beside_equal_pixels(tmp_path):
    assert budget("--image", "1152x1152")["ttr", 3]["equal_tokens"]["width"] == 1728
    video = budget("--video", "1920x1080x64")["mlp", 2]
    assert video["equal_tokens"]["visual_tokens"] == video["visual_tokens"]
    assert "1728×1728" in cli("budget", "--max-tokens", 1296, "--plot", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").width > 1000


def test_a_video_may_spend_its_tokens_on_frames():
    rows = budget("--video", "384x192x16", "--max-tokens", 1000)
    frames = [rows[arm]["equal_tokens"]["frames_at_usual_size"] for arm in [("mlp", 2), ("ttr", 3)]]
    assert frames == [2 * (1000 // 72), 2 * (1000 // 32)]
    assert budget("--video", "384x192x16", "--max-tokens", 7)["ttr", 3]["equal_tokens"] is None


def test_a_set_gets_the_highest_cap_that_fits(mixed):
    allowed = budget("--data", mixed, "--max-tokens", 12)["ttr", 3]["equal_tokens"]
    assert allowed["visual_tokens"] <= 120
    assert budget("--data", mixed, "--max-tokens", 24)["ttr", 3]["equal_tokens"]["pixel_cap"] > allowed["pixel_cap"]
