"""What is SmolVLM's own: tiles, blocks that do not fill them, and the pretrained model."""

import json
import random
import shutil
from fractions import Fraction
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageDraw
from transformers.video_utils import VideoMetadata, load_video

from tests.helpers import cli, encode, noise, write_clip
from vlm_merger.checkpoints.hub import model_folder
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.model.blocks import tiles_in_blocks
from vlm_merger.model.smolvlm_processing import Tiling, chosen_frames

PRETRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_tiles_are_the_stock_processors_at_any_shape():
    rng = random.Random(0)
    for _ in range(60):
        height, width = (round(2 ** rng.uniform(2, 9)) for _ in range(2))
        edge, split = rng.choice([32, 64, 80, 128]), rng.random() < 0.8
        picture = torch.randint(256, (3, height, width), dtype=torch.uint8)
        stock = transformers.Idefics3ImageProcessor(
            size={"longest_edge": edge}, max_image_size={"longest_edge": 32}, do_image_splitting=split
        )
        expected = stock([[picture]], do_rescale=False, do_normalize=False, input_data_format="channels_first")
        tiling = Tiling(32, 8, split)
        found = tiling.cut(picture, edge, *tiling.rows_and_columns(height, width, edge), side=32)
        assert torch.equal(found.float(), expected["pixel_values"][0]), (height, width, edge, split)


@pytest.mark.parametrize("fps, most", [(1, 64), (4, 8), (0.5, 16)])  # the first are SmolVLM2's
def test_frames_are_the_stock_processors_at_any_length_and_rate(fps, most):
    sampling = {"fps": fps, "max_frames": most, "video_size": {"longest_edge": 512}}
    stock, rng = transformers.SmolVLMVideoProcessor(video_sampling=sampling), random.Random(0)
    for rate in (0.2, 1, 2, 10, 24000 / 1001, 25, 30000 / 1001, 30, 60):
        for seconds in (0, 0.4, 2, 2.5, 64, 66, 66.1, 67, 100, 3600, *(rng.uniform(0, 200) for _ in range(30))):
            total = max(1, round(seconds * rate))
            expected = stock.sample_frames(VideoMetadata(total, fps=rate, duration=total / rate))
            assert list(chosen_frames(total, rate, fps, 1, most)) == expected.tolist(), (rate, seconds)


def test_a_long_clip_gives_the_stock_processors_tensors_and_a_short_one_takes_a_rate(stock_of, tmp_path):
    path = str(write_clip(tmp_path / "long.mp4", 250, Fraction(5, 2)))
    processor = transformers.AutoProcessor.from_pretrained(stock_of("smolvlm"))
    content = [{"type": "video", "video": path}, {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    sample_frames = partial(processor.video_processor.sample_frames, num_frames=64, fps=1)  # SmolVLM2's settings
    frames, metadata = load_video(path, backend="pyav", sample_indices_fn=sample_frames)
    theirs = processor(
        text=text, videos=[[frames]], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt"
    )

    def encoded(preprocessing, clip):
        encoder = preprocessing.encoder()
        return encoder.encode(encoder.layout(question_about("What?", videos=[clip])), Reader(), prompt=True)

    preprocessing = ModelSource(str(stock_of("smolvlm"))).preprocessing.at(max_frames=64, fps=1)
    assert len(frames) == 64
    torch.testing.assert_close(
        preprocessing.model_inputs([encoded(preprocessing, path)]), dict(theirs), check_dtype=False
    )
    short = write_clip(tmp_path / "short.mp4", 20, 10)
    assert [len(encoded(preprocessing.at(fps=fps, max_frames=8), short).timestamps[0]) for fps in (1, 3, 9)] == [
        2,
        6,
        8,
    ]


def test_max_pixels_limits_the_tiles_and_enlarges_nothing(stock_of, model_of, tmp_path):
    def tiles(model, *options):
        first = json.loads(cli("budget", "--image", "500x500", "--model", model, "--size", 4, *options, "--json"))[0]
        return first["visual_tokens"] // 4

    stock, capped = stock_of("idefics3"), model_of("idefics3", merger="mlp", size=4, max_pixels=3 * 64**2)
    assert [tiles(stock, "--max-pixels", cap) for cap in (1, 4 * 64**2 - 1, 4 * 64**2, 10**8)] == [1, 1, 5, 5]
    assert (tiles(capped), tiles(capped, "--max-pixels", 10**8)) == (1, 5)
    assert tiles(model_of("idefics3", merger="mlp", size=4, min_pixels=1024)) == 5  # a low floor shrinks nothing
    assert tiles(model_of("idefics3", merger="mlp", size=4, min_pixels=9 * 64**2, max_pixels=10**8)) == 10
    processor = transformers.AutoProcessor.from_pretrained(capped)
    assert processor(text="<image>", images=noise(500, 500))["pixel_values"].shape[1] == 1


@pytest.mark.parametrize("size, side", [(3, 30), (4, 32), (5, 30), (6, 30), (7, 28)])
def test_a_tile_is_averaged_by_area_onto_whole_blocks(size, side):
    x = torch.randn(2, 32, 32, 1)
    fine = x.squeeze(-1).repeat_interleave(side, 1).repeat_interleave(side, 2)
    expected = F.pixel_unshuffle(F.avg_pool2d(fine, 32).unsqueeze(1), size).permute(0, 2, 3, 1).reshape(-1, 1)
    found, new = tiles_in_blocks(x, size)
    assert new == side
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_an_mlp_is_stock_where_its_blocks_fill_a_tile(model_of):
    carries_code = {size: any(model_of("idefics3", merger="mlp", size=size).glob("*.py")) for size in (2, 3, 8)}
    assert carries_code == {2: False, 3: True, 8: False}


def test_a_long_sample_loses_tiles_and_then_frames(stock_of, mixed):
    encoder, row = ModelSource(str(stock_of("idefics3"))).preprocessing.encoder(), Store(mixed)[2]
    whole = encoder.layout(row.sample)
    fewer_tiles = encoder.layout(row.sample, whole.tokens - 1)
    fewer_frames = encoder.layout(row.sample, fewer_tiles.tokens - 1)
    assert [[grid[0] for grid in found.grids] for found in (whole, fewer_tiles, fewer_frames)] == [
        [5, 2],
        [1, 2],
        [1, 1],
    ]
    assert fewer_frames.shortened == ("resolution", "frames")
    assert len(encode(encoder, row, fewer_frames.tokens).input_ids) == fewer_frames.tokens


def test_the_carried_processor_batches_shrinks_and_refuses_what_it_cannot_do(model_of, media):
    folder = model_of("idefics3", merger="mlp", size=2, shrink=2)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    answerer, files = Answerer(ModelSource(str(folder))), [[], [media / "a.png", media / "b.png"], [media / "c.png"]]
    content = [
        [*({"type": "image", "image": str(file)} for file in own), {"type": "text", "text": "?"}] for own in files
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    chats = [[{"role": "user", "content": parts}] for parts in content]
    found = processor.apply_chat_template(chats, **options, processor_kwargs={"padding": True})
    prompts = [answerer.encode(question_about("?", own)) for own in files]
    torch.testing.assert_close(dict(found), answerer.preprocessing.model_inputs(prompts))
    assert found["pixel_values"].shape == (3, 8, 3, 32, 32)
    for wrong, message in [({"merge_size": 4}, "size 2, not 4"), ({"do_resize": False}, "not do_resize")]:
        with pytest.raises(ValueError, match=message):
            processor(text="<image>", images=noise(), **wrong)


def test_a_shrunk_tile_is_seen_as_by_a_stock_vit_with_a_resized_position_table(stock_of):
    folder, tiles = stock_of("idefics3"), torch.randn(2, 3, 32, 32)
    stock = transformers.AutoModel.from_pretrained(folder).vision_model
    weights, table = stock.state_dict(), "embeddings.position_embedding.weight"
    weights[table] = weights[table].reshape(4, 2, 4, 2, -1).mean((1, 3)).flatten(0, 1)
    stock.config.image_size = 32
    (smaller := type(stock)(stock.config)).load_state_dict(weights)
    tower = ModelSource(str(folder)).load().tower
    for options in ({}, {"output_hidden_states": True}):
        torch.testing.assert_close(tower(tiles, **options).last_hidden_state, smaller(tiles).last_hidden_state)


def test_a_processor_with_smaller_tiles_than_its_vit_is_refused(stock_of, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(
        folder := shutil.copytree(stock_of("idefics3"), tmp_path / "m")
    )
    processor.image_processor.max_image_size = {"longest_edge": 32}
    processor.save_pretrained(folder)
    with pytest.raises(ValueError, match="tiles have 32 pixels, and the ViT's 64"):
        _ = ModelSource(str(folder)).preprocessing


def test_an_elastic_model_refuses_the_stock_processor(model_of):
    folder = model_of("idefics3", sizes=(2, 3, 4))
    inputs = transformers.Idefics3Processor.from_pretrained(folder)(text="<image>", images=noise(), return_tensors="pt")
    with pytest.raises(ValueError, match="not made by this model's processor"):
        ModelSource(str(folder)).load()(**inputs)


def test_the_pretrained_model_reads_as_in_plain_transformers(tmp_path):
    try:
        folder = model_folder(PRETRAINED)
    except ValueError:
        pytest.skip("the hub cannot be reached")
    ImageDraw.Draw(picture := Image.new("RGB", (400, 150), "white")).text((30, 40), "OPEN 24", "black", font_size=64)
    picture.save(file := tmp_path / "sign.png")
    question, processor = "What does the sign say?", transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    preprocessing = ModelSource(PRETRAINED).preprocessing
    encoder, sample = preprocessing.encoder(), question_about(question, [file])
    ours = preprocessing.model_inputs([encoder.encode(encoder.layout(sample), Reader(), prompt=True)])
    torch.testing.assert_close(ours, dict(processor(text=text, images=picture, return_tensors="pt")), check_dtype=False)
    assert ours["pixel_values"].shape[1] == 9

    inputs = processor(text=text, images=picture, size={"longest_edge": 512}, return_tensors="pt")  # one tile is quick
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    written = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    options = "--max-pixels", 512**2, "--dtype", "float32", "--max-new-tokens", 12
    answer = cli("ask", PRETRAINED, "--image", file, question, *options).strip()
    assert answer == processor.decode(written, skip_special_tokens=True).strip() and "open" in answer.lower()
