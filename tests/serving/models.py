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
EVERY_EXPERT = {"num_experts_per_tok": 4}  # in bfloat16, rounding would break a near tie between two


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
        with (
            patch.dict(TEXT, WIDE_HEADS),
            patch.dict(BY_TRAIT["linear_attention"], WIDE_STATE),
            patch.dict(BY_TRAIT["experts"], EVERY_EXPERT if name == "qwen3_5_moe" else {}),
        ):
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


PICTURES = [["a.png", "What is this?"], ["What is this?"], ["b.png", "c.png", "What is this?"]]
VIDEOS = [["clip.mp4", "What is this?"], ["clip.mp4", "c.png", "And this?"]]
REPEATING = [
    *([file, "What is this?"] for file in ("page.png", "busy.png", "blank.png", "noise.png")),
    *([file, "What is this?"] for file in ("moving.mp4", "still.mp4", "noise.mp4", "frame.mp4")),
    ["What is this?"],
    ["blank.png", "page.png", "blank.png", "And this?"],
    ["blank.png", "busy.png", "noise.png", "And this?"],  # it begins as the last one
    ["moving.mp4", "page.png", "frame.mp4", "And this?"],
]


def conversations(media, asked):
    """In OpenAI's layout."""

    def part(item):
        kind = {"png": "image_url", "mp4": "video_url"}.get(item.rpartition(".")[2])
        return {"type": kind, kind: {"url": f"file://{media / item}"}} if kind else {"type": "text", "text": item}

    return [[{"role": "user", "content": list(map(part, items))}] for items in asked]


def inline(conversation):
    """With its files in the request."""

    def data_url(match):
        kind = "video/mp4" if match[1].endswith("mp4") else "image/png"
        return f"data:{kind};base64,{base64.b64encode(Path(match[1]).read_bytes()).decode()}"

    return json.loads(re.sub(r'file://([^"]+)', data_url, json.dumps(conversation)))


def worst_error(expected, found):
    """Over each step's 20 likeliest tokens."""
    steps = zip(expected, found, strict=True)
    return max(abs(row[int(token)].item() - value) for row, top in steps for token, value in top.items())


def ask(client, folder, conversation, tokens=3, **extra):
    options = {"max_tokens": tokens, "temperature": 0, "logprobs": True, "top_logprobs": 20, "extra_body": extra}
    return client.chat.completions.create(model=str(folder), messages=inline(conversation), **options)


class Reference:
    """An export in transformers, in float32, on the tensors that training would give it."""

    def __init__(self, folder, **resolution):
        trust = {"trust_remote_code": True}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **trust)
        self.preprocessing = ModelSource(str(folder), **trust).preprocessing.at(**resolution)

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

    def error_of(self, conversation, reply):
        """Of a server that was started with --return-tokens-as-token-ids."""
        steps = reply.choices[0].logprobs.content
        prompt, expected = self.logprobs(conversation, [int(step.token.partition(":")[2]) for step in steps])
        assert reply.usage.prompt_tokens == len(prompt)
        found = [{top.token.partition(":")[2]: top.logprob for top in step.top_logprobs} for step in steps]
        return worst_error(expected, found)
