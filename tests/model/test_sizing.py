import random
from dataclasses import replace

import pytest
import transformers
from qwen_vl_utils import smart_resize
from transformers import Qwen3VLVideoProcessor

from vlm_merger.model.sizing import Resolution, fit


def test_ordinary_pictures_follow_qwens_rule():
    rng = random.Random(0)
    for _ in range(3000):
        height, width, block = rng.randint(100, 5000), rng.randint(100, 5000), 16 * rng.randint(2, 6)
        cap = rng.choice([1_000_000, 16_777_216])
        assert fit(height, width, block, 65_536, cap) == smart_resize(height, width, block, 65_536, cap)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ordinary_videos_follow_the_stock_processor(size):
    resolution, rng, block = Resolution(), random.Random(0), 16 * size
    stock = Qwen3VLVideoProcessor(
        size={"shortest_edge": resolution.min_video_pixels, "longest_edge": resolution.max_video_pixels},
        merge_size=size,
        cap_pixels_per_frame=True,
        max_video_tokens=resolution.max_frame_pixels // block**2,
    )
    for _ in range(500):
        frames, height, width = rng.randint(2, 64), rng.randint(120, 2200), rng.randint(120, 4000)
        frames += frames % 2 * transformers.__version__.startswith("5.17")  # it ignores the padding frame
        h, w = resolution.frame_size(frames, height, width, block)
        assert (frames + 1) // 2 * h * w // 256 == stock.get_num_of_video_patches(frames, height, width, {})


def test_any_shape_gets_whole_blocks_under_the_cap():
    rng = random.Random(0)
    shapes = [(10, 2010), (40, 6000), (6000, 40), (1, 1), (1, 100_000)]
    shapes += [(int(10 ** rng.uniform(0, 4)), int(10 ** rng.uniform(0, 4))) for _ in range(500)]
    for height, width in shapes:
        for block, cap in [(32, 131_072), (48, 131_072), (48, 4_000), (96, 65_536)]:
            resolution = Resolution(max_pixels=cap, max_frame_pixels=cap)
            for h, w in (resolution.image_size(height, width, block), resolution.frame_size(3, height, width, block)):
                assert min(h, w) >= block and h % block == w % block == 0 and h * w <= cap


@pytest.mark.parametrize("size", [3, 4, 6])
def test_shrunk_pictures_get_exactly_the_tokens_of_the_larger_block(size):
    rng, plain, shrunk = random.Random(0), Resolution(), Resolution(shrink=size / 2)
    for _ in range(500):
        frames, height, width = rng.randint(1, 64), int(10 ** rng.uniform(0, 4)), int(10 ** rng.uniform(0, 4))
        found = *shrunk.image_size(height, width, 32), *shrunk.frame_size(frames, height, width, 32)
        expected = *plain.image_size(height, width, 16 * size), *plain.frame_size(frames, height, width, 16 * size)
        assert [side / 32 for side in found] == [side / (16 * size) for side in expected]


@pytest.mark.parametrize("size", [2, 3])
def test_a_floor_on_frames_is_qwen_vl_utils(size):
    rng, block = random.Random(0), 16 * size
    floor, cap = 128 * block**2, 768 * block**2
    resolution = Resolution(max_video_pixels=10**10, max_frame_pixels=cap, min_frame_pixels=floor)
    for _ in range(300):
        height, width = rng.randint(64, 1200), rng.randint(64, 1200)
        assert resolution.frame_size(8, height, width, block) == smart_resize(height, width, block, floor, cap)
    # The floor outranks the cap on all frames, and yields to that on one, by which a long row is shortened.
    tight = replace(resolution, max_video_pixels=floor)
    assert tight.frame_size(8, 720, 1280, block) == smart_resize(720, 1280, block, floor, int(floor * 1.05))
    assert replace(resolution, max_frame_pixels=4 * block**2).frame_size(8, 99, 99, block) == (2 * block, 2 * block)
    assert "min_frame_pixels" not in Resolution().stored() and Resolution(**resolution.stored()) == resolution
