"""Exports for the engines, and what transformers makes of them."""

import base64
import json
import re
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.test_assemble import write_siglip
from tests.families.test_sources import THINKING
from tests.helpers import ROOT
from vlm_merger import assemble
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Media, Sample, Turn
from vlm_merger.families import family_of
from vlm_merger.families.qwen.tiny import BY_TRAIT, small_tokenizer
from vlm_merger.families.tiny import TEXT

WIDE_HEADS = {"head_dim": 64, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}  # as vLLM needs
WIDE_STATE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def roughen(folder):
    """Every weight then shows in the answers, also those that start at zero or one."""
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for weight in weights.values():
        weight += 0.06 * torch.randn(weight.shape, generator=generator)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@cache
def source(name, folder):
    if name == "siglip":
        write_siglip(out := folder / name)
    elif name == "llama":
        (tokenizer := small_tokenizer([])).save_pretrained(out := folder / name)
        config = transformers.LlamaConfig(**TEXT | WIDE_HEADS, vocab_size=len(tokenizer), tie_word_embeddings=False)
        transformers.LlamaForCausalLM(config).save_pretrained(out)
    else:
        with patch.dict(TEXT, WIDE_HEADS), patch.dict(BY_TRAIT["linear_attention"], WIDE_STATE):
            family_of(name).write_random(out := folder / name, ["What is this? And this? You are provided"])
        if name.startswith("qwen3_5"):  # it wraps a video in vision tokens, as the published ones do
            (out / "chat_template.jinja").write_text(THINKING)
    return str(out)


def export_of(out, vision, llm=None, merger="ttr_conv", **assembly):
    if merger == "custom":
        code = re.search(r"```python\n(.*?)```", (ROOT / "docs/custom-compressors.md").read_text(), re.S)[1]
        (file := out.with_suffix(".py")).write_text(code)
        merger = f"{file}:SoftmaxPool"
    sources = {"vision": source(vision, out.parent / "sources"), "llm": llm and source(llm, out.parent / "sources")}
    assemble(out=out, **sources, merger=merger, **assembly)
    return roughen(out)


def conversations(media, videos=True):
    """In OpenAI's layout."""

    def part(item):
        kind = {"png": "image_url", "mp4": "video_url"}.get(item.rpartition(".")[2])
        return {"type": kind, kind: {"url": f"file://{media / item}"}} if kind else {"type": "text", "text": item}

    asked = [["a.png", "What is this?"], ["What is this?"], ["b.png", "c.png", "What is this?"]]
    asked += [["clip.mp4", "What is this?"], ["clip.mp4", "c.png", "And this?"]] * videos
    return [[{"role": "user", "content": list(map(part, items))}] for items in asked]


def inline(conversation):
    """With its files in the request."""

    def data_url(match):
        kind = "video/mp4" if match[1].endswith("mp4") else "image/png"
        return f"data:{kind};base64,{base64.b64encode(Path(match[1]).read_bytes()).decode()}"

    return json.loads(re.sub(r'file://([^"]+)', data_url, json.dumps(conversation)))


class Reference:
    """An export in transformers, in float32, on the tensors that training would give it."""

    def __init__(self, folder):
        trust = {"trust_remote_code": True}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **trust)
        self.preprocessing = ModelSource(str(folder), **trust).preprocessing

    def inputs(self, conversation):
        *files, question = conversation[0]["content"]
        media = [
            Media(file["type"].removesuffix("_url"), [{"path": file[file["type"]]["url"].removeprefix("file://")}])
            for file in files
        ]
        sample = Reader().measure_sample(Sample([Turn("user", [*[None] * len(media), question["text"]])], media))
        encoder = self.preprocessing.encoder()
        return self.preprocessing.model_inputs([encoder.encode(encoder.layout(sample), Reader(), prompt=True)])

    @torch.no_grad()
    def logprobs(self, conversation, answer):
        """The prompt's ids, and [len(answer),vocabulary] before each token of the answer."""
        inputs = self.inputs(conversation)
        prompt, more = inputs["input_ids"][0].tolist(), torch.tensor([answer[:-1]], dtype=torch.long)
        for key, added in {"input_ids": more, "attention_mask": 1 + 0 * more, "mm_token_type_ids": 0 * more}.items():
            if key in inputs:
                inputs[key] = torch.cat([inputs[key], added], 1)
        return prompt, self.model(**inputs).logits[0, -len(answer) :].log_softmax(-1)
