import json

import pytest
import torch
from transformers import AutoProcessor

from tests.helpers import chat, cli, encode, noise, prepared, write_clip, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import summary
from vlm_merger.data.sample import BadRow, Media, Sample, Turn
from vlm_merger.data.store import Store
from vlm_merger.families.qwen import chat as tokens
from vlm_merger.families.qwen.encoder import QwenEncoder
from vlm_merger.model.sizing import Resolution


def shown(model, folder, row, *options):
    prepared(write_rows(folder / "rows.jsonl", [row]), folder / "data")
    return json.loads(cli("data", "show", folder / "data", "--model", model, "--row", 0, "--json", *options))


def test_tensors_are_the_processors(model, mixed):
    source, processor = ModelSource(str(model)), AutoProcessor.from_pretrained(model, trust_remote_code=True)
    encoder, vlm = source.preprocessing.encoder(), source.load()
    for row in Store(mixed):
        files = iter({"type": m.kind, m.kind: row.roots.file_of(m.places[0])} for m in row.sample.media)
        messages = [
            {
                "role": turn.role,
                "content": [next(files) if p is None else {"type": "text", "text": p} for p in turn.parts],
            }
            for turn in row.sample.turns
        ]
        expected = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        sample, layout = encode(encoder, row), encoder.layout(row.sample)
        torch.testing.assert_close(source.preprocessing.model_inputs([sample]), dict(expected))
        assert torch.equal(sample.positions, vlm.model.get_rope_index(**expected)[0][:, 0])
        assert (layout.tokens, layout.supervised) == (len(sample.input_ids), sample.supervised.sum())


def test_exactly_the_answers_and_their_ends_are_supervised(model, tmp_path):
    row = chat("One", "\nA <image>", "Two", "B", "Three", " C ")
    row["messages"][3]["loss"] = False
    found = shown(model, tmp_path, row | {"system": "Be brief."})
    assert found["supervised"] == "\nA <image><|im_end|> C <|im_end|>" and found["visual_tokens"] == 0
    assert (
        found["text"].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nOne")
        and "think" not in found["text"]
    )
    assert "⟦ C <|im_end|>⟧" in cli("data", "show", tmp_path / "data", "--model", model)


def test_control_tokens_in_text_stay_text(encoder):
    text = "".join(tokens.CONTROL_TOKENS) + "<|endoftext|>"
    sample = Sample([Turn("user", [text]), Turn("assistant", [text], True)])
    encoded = encoder.encode(encoder.layout(sample), reader=None)
    special = [
        token
        for token in encoder.tokenizer.convert_ids_to_tokens(encoded.input_ids)
        if token in text and len(token) > 9
    ]
    assert special == [tokens.TURN_START, tokens.TURN_END] * 2
    assert summary(encoded, encoder.tokenizer)["supervised"] == text + tokens.TURN_END


def test_time_markers_are_real_times(model, tmp_path):
    write_clip(tmp_path / "a.mp4", frames=300, fps=30)
    found = shown(model, tmp_path, chat("<video>", "a", videos=["a.mp4"]), "--max-frames", 4)
    assert found["timestamps"] == pytest.approx([100 / 60, (199 + 299) / 60])
    assert "<1.7 seconds>" in found["text"] and "<8.3 seconds>" in found["text"]


@pytest.mark.parametrize("frames, pairs", [(1, 1), (3, 2), (9, 5)])
def test_short_clips_run(model, tmp_path, frames, pairs):
    write_clip(tmp_path / "a.mp4", frames=frames, fps=1)
    found = shown(model, tmp_path, chat("<video>", "a", videos=["a.mp4"]), "--max-frames", 16)
    assert found["grids"] == [[pairs, 3, 9]] and found["visual_tokens"] == 3 * pairs


@pytest.mark.parametrize("size", [(2010, 10), (6000, 40), (1, 1)])
def test_extreme_shapes_run_under_the_cap(model, tmp_path, size):
    noise(*size).save(tmp_path / "a.png")
    assert (
        1
        <= shown(model, tmp_path, chat("<image>", "a", images=["a.png"]), "--max-pixels", 48 * 48 * 20)["visual_tokens"]
        <= 20
    )


PHOTO = Media("image", [], height=3000, width=4000)
FILM = Media("video", [], height=1080, width=1920, frames=3000, fps=30)


def rounds(*lengths, media=()):
    turns = [turn for n in lengths for turn in (Turn("user", ["?"]), Turn("assistant", ["7" * n], True))]
    turns[0].parts[:0] = [None] * len(media)
    return Sample(turns, list(media))


@pytest.mark.parametrize(
    "sample, limit, lost, answers",
    [
        (rounds(10, media=[PHOTO]), 16_384, (), 1),
        (rounds(10, 10, media=[PHOTO]), 1000, ("resolution",), 2),
        (rounds(10, media=[FILM]), 3000, ("resolution",), 1),
        (rounds(10, media=[FILM]), 400, ("resolution", "frames"), 1),
        (rounds(400, 400, 400), 1000, ("rounds",), 2),
        (rounds(400, 400, media=[PHOTO]), 1000, ("resolution", "rounds"), 1),
        (rounds(10, media=[PHOTO] * 40), 300, ("resolution",), 1),
    ],
)
def test_what_a_long_sample_loses(encoder, sample, limit, lost, answers):
    layout = QwenEncoder(encoder.tokenizer, Resolution(), 16, 3).layout(sample, limit)
    assert (layout.shortened, len(layout.sample.answers)) == (lost, answers)
    assert limit * 0.6 * bool(lost) < layout.tokens <= limit and len(layout.grids) == len(sample.media)


def test_a_shrunk_sample_decodes_as_planned_and_a_hopeless_one_is_refused(encoder, mixed):
    row = Store(mixed)[2]
    limit = encoder.layout(row.sample).tokens - 5
    encoded = encode(encoder, row, limit)
    assert len(encoded.input_ids) <= limit and (encoded.types > 0).sum() * 9 == sum(map(len, encoded.patches))
    with pytest.raises(BadRow, match="too long"):
        encoder.layout(rounds(2000, 5, media=[PHOTO]), 1000)
