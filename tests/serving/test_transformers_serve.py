import re
import sys
from pathlib import Path

import pytest

from benchmarks.vllm_server import serving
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
