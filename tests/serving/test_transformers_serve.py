import re
import sys
from pathlib import Path

import pytest

import vlm_merger
from benchmarks.vllm_server import serving
from tests.helpers import chat, write_rows
from tests.serving.models import PICTURES, REPEATING, Reference, conversations, export_of, inline


def plain(text):
    """The server shows some control tokens, and hides others."""
    return re.sub(r"<[\w|-]+>", "", text).strip()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    command = Path(sys.executable).with_name("transformers"), "serve", "--trust-remote-code", "--device", "cpu"
    with serving(*command, HF_MODULES_CACHE=str(tmp_path_factory.mktemp("code"))) as client:
        yield client


@pytest.mark.parametrize("merger, size, skips", [("ttr_conv", 3, False), ("mlp", 8, False), ("mlp", 2, True)])
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_it_gives_our_answers(client, family, merger, size, skips, media, repeating, tmp_path):
    folder = export_of(tmp_path / "export", family, merger=merger, size=size, skip_repeats=skips)
    reference = Reference(folder)
    pages = [asked for asked in REPEATING if not asked[0].endswith(".mp4")]  # it would look for their sound
    for conversation in conversations(repeating, pages) if skips else conversations(media, PICTURES):
        reply = client.chat.completions.create(model=str(folder), messages=inline(conversation), max_tokens=6)
        inputs = reference.inputs(conversation)
        ids = reference.model.generate(**inputs, max_new_tokens=6)[0, (length := inputs["input_ids"].shape[1]) :]
        expected = reference.preprocessing.tokenizer.decode(ids)
        assert reply.usage.prompt_tokens == length and plain(reply.choices[0].message.content) == plain(expected)


def test_eval_of_its_url_gives_the_scores_of_the_export(client, repeating, tmp_path):
    folder = export_of(tmp_path / "export", "qwen3_vl", merger="mlp", size=2, skip_repeats=True)
    pictures = [[str(repeating / name) for name in names] for names in (["page.png"], ["busy.png", "noise.png"], [])]
    rows = [chat("<image>" * len(own) + "What is this?", "This.", "And this?", "That.", images=own) for own in pictures]
    data = vlm_merger.prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    options = {"max_new_tokens": 4, "batch_size": 1}
    ours = vlm_merger.evaluate(folder, data, **options)
    served = vlm_merger.evaluate(str(client.base_url), data, served_model=str(folder), **options)
    answers = [[plain(row["answer"]) for row in scores["rows"]] for scores in (ours, served)]
    assert answers[0] == answers[1] and len(set(answers[0])) > 3
