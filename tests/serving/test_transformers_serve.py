import re
import sys
from pathlib import Path

import pytest

from benchmarks.vllm_server import serving
from tests.serving.models import Reference, conversations, export_of, inline


def plain(text):
    """The server shows some control tokens, and hides others."""
    return re.sub(r"<[\w|-]+>", "", text).strip()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    command = Path(sys.executable).with_name("transformers"), "serve", "--trust-remote-code", "--device", "cpu"
    with serving(*command, HF_MODULES_CACHE=str(tmp_path_factory.mktemp("code"))) as client:
        yield client


@pytest.mark.parametrize("merger, size", [("ttr_conv", 3), ("mlp", 8)])
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_it_gives_our_answers(client, family, merger, size, media, tmp_path):
    reference = Reference(folder := export_of(tmp_path / "export", family, merger=merger, size=size))
    for conversation in conversations(media, videos=False):  # it would look for their sound
        reply = client.chat.completions.create(model=str(folder), messages=inline(conversation), max_tokens=6)
        inputs = reference.inputs(conversation)
        ids = reference.model.generate(**inputs, max_new_tokens=6)[0, (length := inputs["input_ids"].shape[1]) :]
        expected = reference.preprocessing.tokenizer.decode(ids)
        assert reply.usage.prompt_tokens == length and plain(reply.choices[0].message.content) == plain(expected)
