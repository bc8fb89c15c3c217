"""A running vLLM with a model that skips repeats, under requests that it did not expect."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import BadRequestError
from PIL import Image

from benchmarks.vllm_server import BIN, LOOPBACK, serving
from tests.helpers import page, run, write_clip
from tests.serving.models import REPEATING, Reference, ask, conversations, export_of

pytestmark = pytest.mark.vllm
POSITIONS = 640
SMALL = "--dtype=float32 --enforce-eager --max-num-seqs=8 --max-num-batched-tokens=48 --block-size=32"


@pytest.fixture(scope="module", params=["qwen3_vl", "smolvlm"])
def folder(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("skipping") / "export"
    export_of(out, request.param, merger="mlp", size=2, skip_repeats=True, boldness=3)
    config = json.loads((out / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = POSITIONS
    (out / "config.json").write_text(json.dumps(config))
    return out


@pytest.fixture(scope="module")
def client(folder):
    flags = *SMALL.split(), "--return-tokens-as-token-ids", "--trust-request-mm-kwargs"
    with serving(BIN / "vllm", "serve", folder, *flags) as client:
        yield client


def about(*files):
    return conversations(files[0].parent, [[*(file.name for file in files), "What is this?"]])[0]


def test_bad_requests_fail_alone_among_all_the_others(folder, client, repeating, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"no picture")
    (tmp_path / "cut.mp4").write_bytes((repeating / "moving.mp4").read_bytes()[:900])
    write_clip(tmp_path / "long.mp4", frames=200, width=320, height=192)
    one_page, many_frames = about(repeating / "page.png"), {"video": {"fps": 10, "max_frames": 40}}
    bad = [
        ("image", about(tmp_path / "broken.png"), {}),
        ("video cannot be read", about(tmp_path / "cut.mp4"), {}),
        ("before skipping, and max_model_len", about(*[repeating / "blank.png"] * 14), {}),
        ("before skipping, and the server has memory", about(tmp_path / "long.mp4"), {"media_io_kwargs": many_frames}),
        ("not num_frames", about(repeating / "moving.mp4"), {"media_io_kwargs": {"video": {"num_frames": 2}}}),
        ("boldness", one_page, {"mm_processor_kwargs": {"boldness": 7}}),
        ("merge_size", one_page, {"mm_processor_kwargs": {"merge_size": 4}}),
        ("do_sample_frames", one_page, {"mm_processor_kwargs": {"do_sample_frames": True}}),
    ]
    good = conversations(repeating, REPEATING) * 2
    with ThreadPoolExecutor(len(good) + len(bad)) as pool:
        replies = [pool.submit(ask, client, folder, conversation) for conversation in good[::2]]
        refusals = [pool.submit(ask, client, folder, conversation, **extra) for _, conversation, extra in bad]
        replies += [pool.submit(ask, client, folder, conversation) for conversation in good[1::2]]
    for (cause, _, _), refusal in zip(bad, refusals, strict=True):
        with pytest.raises(BadRequestError, match=cause):
            refusal.result()
    errors = map(Reference(folder).error_of, good[::2] + good[1::2], (reply.result() for reply in replies))
    assert max(errors) < 1e-3


def test_a_picture_of_a_refused_request_can_be_asked_about_again(folder, client, tmp_path):
    page(33).save(file := tmp_path / "new.png")
    with pytest.raises(BadRequestError):
        ask(client, folder, about(*[file] * 14))
    assert Reference(folder).error_of(about(file), ask(client, folder, about(file))) < 1e-3


def test_a_picture_too_long_for_the_vit_does_not_stop_the_server(folder, client, repeating, tmp_path):
    Image.new("RGB", (200_000, 32), "white").save(tmp_path / "strip.png")
    with pytest.raises(BadRequestError, match=r"patches long|longest_edge"):
        ask(client, folder, about(tmp_path / "strip.png"), mm_processor_kwargs={"size": {"longest_edge": 10**7}})
    assert ask(client, folder, about(repeating / "page.png")).choices


def test_a_requests_settings_are_not_answered_from_a_cache(folder, client, repeating):
    asked, lengths = about(repeating / "moving.mp4", repeating / "page.png"), set()
    for resolution, extra in [
        ({}, {}),
        ({"boldness": 1}, {"mm_processor_kwargs": {"boldness": 1}}),
        ({"boldness": 2}, {"mm_processor_kwargs": {"boldness": 2}}),
        ({"fps": 0.7}, {"media_io_kwargs": {"video": {"fps": 0.7}}}),
    ] * 2:
        reply = ask(client, folder, asked, **extra)
        assert Reference(folder, **resolution).error_of(asked, reply) < 1e-3
        lengths.add(reply.usage.prompt_tokens)
    assert len(lengths) == 4


def test_an_answer_may_fill_the_context_although_gaps_take_it_past_the_last_position(folder, client, repeating):
    asked = about(*[repeating / "blank.png"] * 4)
    reply = ask(client, folder, asked, tokens=None, ignore_eos=True)
    assert reply.usage.total_tokens == POSITIONS and Reference(folder).error_of(asked, reply) < 1e-3


def test_a_variable_frame_rate_gives_trainings_frames(folder, client, tmp_path):
    write_clip(tmp_path / "uneven.mp4", frames=8, milliseconds=[0, 100, 200, 300, 400, 500, 3000, 6000])
    asked = about(tmp_path / "uneven.mp4")
    assert Reference(folder).error_of(asked, ask(client, folder, asked)) < 1e-3


REFUSALS = """
import os, sys
from vllm import LLM
for options in ({"video_pruning_rate": 0.5}, {"enable_mm_embeds": True}, {"model_impl": "transformers"}, {}):
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0" if options else "1"
    try:
        LLM(sys.argv[1], enforce_eager=True, trust_remote_code=True, **options)
    except Exception as error:
        print("refused:", error)
"""


def test_settings_that_would_pass_the_plan_by_are_refused_at_the_start(folder):
    said = run(BIN / "python", "-c", REFUSALS, folder, timeout=600, VLLM_ENABLE_V1_MULTIPROCESSING=0, **LOOPBACK).stdout
    for name in ("--video-pruning-rate", "--enable-mm-embeds", "--model-impl", "VLLM_USE_RUST_FRONTEND"):
        assert name in said.partition("refused:")[2]


DEAREST = """
import json, sys
from vllm import EngineArgs
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
budget = MultiModalBudget(EngineArgs(sys.argv[1]).create_engine_config(), MULTIMODAL_REGISTRY)
for kind, reserved in budget.mm_max_toks_per_item.items():
    (place,) = budget.processor.get_dummy_mm_inputs({kind: 1})["mm_placeholders"][kind]
    print("measured:", json.dumps([kind, reserved, place.get_num_embeds()]))
"""


def test_memory_is_measured_on_media_that_have_nearly_the_most_tokens(folder, repeating):
    said = run(BIN / "python", "-c", DEAREST, folder, timeout=600, **LOOPBACK).stdout
    found = [json.loads(line.removeprefix("measured:")) for line in said.splitlines() if line.startswith("measured:")]
    whole = Reference(folder, boldness=0)
    assert len(found) == 2
    for kind, reserved, measured in found:
        ids = whole.inputs(about(repeating / {"image": "noise.png", "video": "noise.mp4"}[kind]))["input_ids"]
        assert ids.flatten().bincount().max() <= reserved and 0.9 * reserved <= measured <= reserved
