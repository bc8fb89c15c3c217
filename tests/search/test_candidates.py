import pytest
from PIL import Image

from tests.helpers import noise
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media_files import Roots
from vlm_merger.estimates.equal_tokens import Smaller
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.questions import Question
from vlm_merger.families import family_of
from vlm_merger.search.candidates import candidates_of, sizes_of
from vlm_merger.support.reuse import Kept


@pytest.fixture(scope="module", params=["qwen3_vl", "smolvlm"])
def answerer(request, tmp_path_factory):
    family_of(request.param).write_random(folder := tmp_path_factory.mktemp("model"))
    return Answerer(ModelSource(str(folder)))


@pytest.mark.parametrize("media", ["640x480", "640x480x8"])
def test_each_step_of_the_ladder_has_the_fewer_tokens_that_it_counts(answerer, media):
    source, item = answerer.source, parse_size(media, "image" if len(media) == 7 else "video", 1)
    smaller = Smaller(source, Workload.of([[item]]), {})
    tokens = [smaller.tokens(**changes) for changes in smaller.ladder()]
    assert tokens == sorted(set(tokens), reverse=True) and tokens[-1] <= tokens[0] / 4
    for changes, count in zip(smaller.ladder(), tokens, strict=True):
        encoder = source.preprocessing.at(**changes).encoder()
        t, h, w = encoder.view(item, encoder.resolution).grid(encoder.patch)
        assert t * h * w // encoder.size**2 == count


@pytest.mark.parametrize("lengths, has_rates", [((8,), False), ((4, 8), True)])
def test_frames_and_their_size_vary_together_and_no_input_comes_twice(answerer, lengths, has_rates):
    clips = [parse_size(f"320x240x{seconds}", "video", 1) for seconds in lengths]
    answerer = answerer.at(fps=1.0, min_frames=1)
    sizes = sizes_of(answerer, Workload.of([clip] for clip in clips))
    encoders = [answerer.at(**size).encoder for size in sizes]
    grids = [tuple(own.view(clip, own.resolution).grid(own.patch) for clip in clips) for own in encoders]
    assert sizes[0] == {} and len(set(grids)) == len(grids)
    assert any("max_frames" in size and size.keys() & {"shrink", "max_frame_pixels"} for size in sizes)
    assert any("fps" in size for size in sizes) == has_rates
    assert min(grid[-1][0] for grid in grids) == 1


@pytest.mark.parametrize("picture, skips", [(noise(128, 128), False), (Image.new("RGB", (128, 128), "white"), True)])
def test_skipping_is_a_candidate_only_where_it_saves(answerer, picture, skips):
    sample = question_about("What?", [picture])
    full, *others = candidates_of(0, answerer, Workload.of([sample.media]), [Question(sample, Roots(), 1)], Kept())
    skipping = [candidate for candidate in others if candidate.changes.keys() == {"boldness"}]
    assert bool(skipping) == skips and full.is_stock and not any(candidate.is_stock for candidate in skipping)
    assert all(own.sees_no_more_than(full) and not full.sees_no_more_than(own) for own in others)
    assert all(candidate.flops < full.flops for candidate in others)
