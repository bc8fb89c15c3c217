"""What a plan may skip, and above all what it may not."""

import io

import numpy as np
import pytest
import torch
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont

from tests.model.plain_plan import plain_plan
from vlm_merger.model.errors import UserError
from vlm_merger.model.plan import LEVELS, Plan, plan_of
from vlm_merger.model.qwen_plan import plan_in, with_plan

PATCH, SIZE, SIDE = 16, 2, 192
CELLS = SIDE // PATCH
PAPER = 235
levels = pytest.mark.parametrize("boldness", LEVELS)


def planned(frames, boldness, video=False, patch=PATCH):
    """Grey frames [T,H,W] → each patch's stand-in [T,h,w], and the kept blocks."""
    pixels = torch.from_numpy(np.stack(frames).clip(0, 255).round().astype(np.uint8))
    grid = (len(frames), pixels.shape[1] // patch, pixels.shape[2] // patch)
    patches = rearrange(pixels[:, None].expand(-1, 3, -1, -1), "t c (h p) (w q) -> (t h w) (c p q)", p=patch, q=patch)
    offsets, kept = plan_of(patches, grid, patch, SIZE, boldness, video)
    source = torch.arange(len(offsets)) + offsets
    assert not offsets[source].any(), "a stand-in is computed"
    return source.view(grid), kept.view(len(frames), grid[1] // SIZE, -1)


def paper():
    return np.full((SIDE, SIDE), float(PAPER))


def as_jpeg(pixels, quality=75):
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), float)


def noisy(pixels, rng, sigma=3):
    return pixels + rng.normal(0, sigma, pixels.shape)


WEAR = {
    "clean": lambda pixels, rng: pixels,
    "noise": noisy,
    "jpeg": lambda pixels, rng: as_jpeg(pixels),
    "both": lambda pixels, rng: as_jpeg(noisy(pixels, rng)),
}
# Height, width, and how much darker than the paper.
MARKS = {
    "full stop": (2, 2, 150),
    "one pixel": (1, 1, 150),
    "thin line": (1, 70, 60),
    "thin upright line": (70, 1, 60),
    "pale line": (1, 70, 20),
    "pale stroke": (10, 2, 30),
}


def assert_seen(source, kept, ink):
    """No patch with `ink` [H,W] has blank paper as its stand-in, and the LM gets a block with some."""
    amount = torch.from_numpy(ink).view(CELLS, PATCH, CELLS, PATCH).sum((1, 3))
    marked = amount >= amount.max() / 2
    assert (amount.flatten()[source[marked]] > 0).all()
    assert (kept & (amount.view(-1, SIZE, CELLS // SIZE, SIZE).sum((1, 3)) > 0)).any()


@levels
@pytest.mark.parametrize("wear", WEAR)
@pytest.mark.parametrize("mark", MARKS)
def test_a_small_or_pale_mark_is_never_flat(mark, wear, boldness):
    height, width, contrast = MARKS[mark]
    rng = np.random.default_rng(0)
    for _ in range(8):
        top, left = rng.integers(0, SIDE - height), rng.integers(0, SIDE - width)
        ink = np.zeros((SIDE, SIDE))
        ink[top : top + height, left : left + width] = contrast
        source, kept = planned([WEAR[wear](paper() - ink, rng)], boldness)
        assert_seen(source[0], kept[0], ink)
        assert len(source.unique()) < 0.45 * source.numel(), "while the paper around it is skipped"


@levels
@pytest.mark.parametrize("wear", WEAR)
def test_pale_print_is_computed_letter_by_letter(wear, boldness):
    page = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(page).text((5, 80), "Total 1,234.56 EUR", 30, ImageFont.load_default(20))
    ink = np.asarray(page, float)
    source, kept = planned([WEAR[wear](paper() - ink, np.random.default_rng(0))], boldness)
    amount = torch.from_numpy(ink).view(CELLS, PATCH, CELLS, PATCH).sum((1, 3))
    printed = amount > 20 * 30
    assert printed.sum() > 8
    assert (source[0] == torch.arange(CELLS**2).view(CELLS, CELLS))[printed].all()
    assert kept[0][printed.view(-1, SIZE, CELLS // SIZE, SIZE).any(3).any(1)].all()


def scene(rng):
    """Walls, edges and some texture."""
    coarse = Image.fromarray(rng.integers(60, 200, (6, 6), dtype=np.uint8))
    fine = Image.fromarray(rng.integers(0, 30, (48, 48), dtype=np.uint8))
    walls = np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.NEAREST), float)
    return walls + np.asarray(fine.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


@levels
@pytest.mark.parametrize("wear", WEAR)
def test_a_small_moving_thing_is_computed_in_every_frame(wear, boldness):
    rng = np.random.default_rng(1)
    background, frames, places = scene(rng), [], []
    for time in range(6):
        top, left = 20 + 16 * time, 37 + 16 * time
        frame = background.copy()
        frame[top : top + 3, left : left + 3] -= 55
        frames.append(WEAR[wear](frame, rng))
        places.append((top // PATCH, left // PATCH))
    source, kept = planned(frames, boldness, video=True)
    for time, (row, column) in enumerate(places):
        assert source[time, row, column] == (time * CELLS + row) * CELLS + column
        assert kept[time, row // SIZE, column // SIZE]
        if time:
            assert source[time][places[time - 1]] >= time * CELLS**2, "and so is the place that it has left"
    assert len(source[1:].unique()) < 2 * CELLS**2, "while the background is not"


@levels
def test_a_slow_change_does_not_creep_by(boldness):
    background = scene(np.random.default_rng(0))
    source, _ = planned([background - 2 * time for time in range(20)], boldness, video=True)
    age = torch.arange(20).view(-1, 1, 1) - source // CELLS**2
    assert 0 < age.max() <= 10


@levels
def test_a_gradient_is_not_one_run(boldness):
    _, kept = planned([np.tile(np.linspace(200, 222, SIDE), (SIDE, 1))], boldness)
    assert kept[0, 0].sum() >= 4


@levels
@pytest.mark.parametrize("patch", [8, 14, 16])
def test_a_blank_page_has_a_token_and_noise_has_all(patch, boldness):
    side = 12 * patch
    source, kept = planned([np.full((side, side), 255.0)] * 2, boldness, video=True, patch=patch)
    assert len(source.unique()) <= 36 and kept[:, 0, 0].all()
    source, kept = planned(list(np.random.default_rng(0).uniform(0, 255, (2, side, side))), boldness, True, patch)
    assert source.flatten().equal(torch.arange(source.numel())) and kept.all()


def test_tiles_are_planned_each_on_its_own():
    tile = scene(np.random.default_rng(0))
    source, _ = planned([tile, tile], 3)
    assert source[1].equal(source[0] + CELLS**2)


def test_a_bolder_plan_skips_more():
    page = paper()
    page[::32] = 0
    plans = [planned([page], boldness) for boldness in LEVELS]
    patches = [len(source.unique()) for source, _ in plans]
    tokens = [int(kept.sum()) for _, kept in plans]
    assert patches[0] >= patches[1] > patches[2] and tokens[0] >= tokens[1] > tokens[2]
    with pytest.raises(UserError, match="from 1, which is careful, to 3, and cannot be 4"):
        planned([page], 4)


def test_a_plan_in_the_pixels_survives_bfloat16():
    offsets = torch.randint(-(2**22), 2**22, (400,), generator=torch.Generator().manual_seed(0))
    kept = offsets[::4] % 3 == 0
    found = plan_in(with_plan(torch.zeros(400, 3), Plan(offsets, kept), 2).bfloat16(), 2)
    assert found.offsets.equal(offsets) and found.kept.equal(kept)


@levels
@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("wear", WEAR)
def test_the_plan_is_the_plain_one(boldness, video, wear):
    rng = np.random.default_rng(0)
    scene = paper() - np.linspace(0, 25, SIDE)
    scene[100:103], scene[:, 150:152] = 90, 60
    scene[112:176, 16:112] = np.tile(rng.integers(60, 200, (PATCH, PATCH)), (4, 6))
    frames = []
    for time in range(4):
        frame = scene + 3 * time + rng.integers(-12, 13, scene.shape) * (scene < 200) * (time % 2)
        frame[20:60, 10 + 9 * time : 40 + 9 * time] = 120
        frames.append(WEAR[wear](frame, rng).clip(0, 255).round())
    source, kept = planned(frames, boldness, video)

    patches = rearrange(np.stack(frames), "t (h p) (w q) -> t h w 1 p q", p=PATCH, q=PATCH)
    stand_ins, left_out = plain_plan(patches, SIZE, LEVELS[boldness], video)
    assert {place: np.unravel_index(int(source[place]), source.shape) for place in stand_ins} == stand_ins
    assert set(map(tuple, (~kept).nonzero().tolist())) == left_out
    assert len(stand_ins) == source.numel() > len(source.unique())
