"""An export keeps what its source had."""

import json
import re
import shutil

import pytest
import torch
import transformers
from jinja2 import TemplateError
from PIL import Image

from tests.checkpoints.test_assemble import write_lm
from tests.helpers import noise
from vlm_merger import assemble, export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import Sample, Turn
from vlm_merger.evaluation.answering import Answerer, question_about

TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {}}}]
SAMPLING = {"do_sample": True, "temperature": 5.0, "top_k": 20, "repetition_penalty": 1.5, "eos_token_id": [7, 0]}
LIST_TOOLS = "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
SEEING = (
    LIST_TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}:\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}" + PROMPT
)
TEXT_ONLY = (
    LIST_TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string else '' }}"
    "{% for call in m.tool_calls %}<call>{{ call.function.name }}</call>{% endfor %}<|im_end|>\n{% endfor %}" + PROMPT
)
TOKENISED = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


def asking(*files, text="What is this?", kind="image"):
    return [{"role": "user", "content": [*({"type": kind, kind: f} for f in files), {"type": "text", "text": text}]}]


def exported(folder, **assembly):
    assemble(out=folder / "model", **assembly)
    export(folder / "model", folder / "export")
    return folder / "export", transformers.AutoProcessor.from_pretrained(folder / "export", trust_remote_code=True)


@pytest.mark.parametrize("merger", ["mlp", "ttr_conv"])
def test_template_sampling_and_special_tokens(stock, media, tmp_path, merger):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source := shutil.copytree(stock, tmp_path / "source"))
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>", "extra_special_tokens": ["<|vision_start|>"]})
    tokenizer.chat_template, tokenizer.padding_side = SEEING, "right"
    tokenizer.save_pretrained(source)
    (source / "generation_config.json").write_text(json.dumps(SAMPLING))
    folder, processor = exported(tmp_path, vision=str(source), merger=merger)

    assert processor.chat_template == SEEING and processor.tokenizer.padding_side == "left"
    assert processor.tokenizer.special_tokens_map.items() >= tokenizer.special_tokens_map.items()
    assert set(processor.tokenizer.all_special_tokens) >= set(tokenizer.all_special_tokens)
    kept, answerer = transformers.GenerationConfig.from_pretrained(folder), Answerer(ModelSource(str(folder)))
    assert {key: getattr(kept, key) for key in SAMPLING} == SAMPLING | {"eos_token_id": [answerer.encoder.end, 7, 0]}
    prompt = answerer.encode(question_about("What is this?", [media / "a.png"]))
    assert torch.equal(
        processor.apply_chat_template(asking(str(media / "a.png")), **TOKENISED)["input_ids"][0], prompt.input_ids
    )
    assert len({answerer.answer([prompt], 6)[0] for _ in range(3)}) == 1  # our own answers stay greedy


def test_a_text_models_template_serves_for_tools(stock, media, tmp_path):
    write_lm(lm := tmp_path / "lm", "qwen3")
    (lm / "chat_template.jinja").write_text(TEXT_ONLY)
    (lm / "generation_config.json").write_text(json.dumps(SAMPLING))
    folder, processor = exported(tmp_path, vision=str(stock), llm=str(lm))
    assert transformers.GenerationConfig.from_pretrained(folder).top_k == 20

    call = {"role": "assistant", "content": [], "tool_calls": TOOLS}
    text = processor.apply_chat_template([*asking("a.png"), call], tools=TOOLS)
    assert '"zoom"' in text and "<|image_pad|><|vision_end|>What is this?" in text and "<call>zoom</call>" in text

    encoder, asked = (
        ModelSource(str(folder)).preprocessing.encoder(),
        question_about("What is this?", [media / "a.png"]),
    )
    whole = encoder.encode(
        encoder.layout(Sample([*asked.turns, Turn("assistant", ["A cat"], True)], asked.media)), Reader()
    )
    messages = [*asking(str(media / "a.png")), {"role": "assistant", "content": [{"type": "text", "text": "A cat"}]}]
    assert processor.apply_chat_template(messages, tokenize=True) == [whole.input_ids.tolist()]


def test_tools_are_refused_where_the_source_had_no_format_for_them(model):
    with pytest.raises(TemplateError, match="no format for tools"):
        transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=True).apply_chat_template(
            asking(), tools=TOOLS
        )


@pytest.fixture(scope="module", params=["qwen3_vl", "idefics3"])
def with_code(request, tmp_path_factory):
    write_random_model(source := (folder := tmp_path_factory.mktemp("kept")) / "source", request.param)
    if request.param == "idefics3":  # as published, it has no branch for videos
        template = (source / "chat_template.jinja").read_text()
        without = re.sub(r"\{% elif line\['type'\] == 'video' %\}.*?\}\}", "", template)
        assert "video" not in without
        (source / "chat_template.jinja").write_text(without)
    return exported(folder, vision=str(source))


def test_a_batch_gets_the_logits_of_its_prompts_alone(with_code, media):
    folder, processor = with_code
    model, chats = (
        ModelSource(str(folder)).load(),
        [asking(str(media / "a.png"), text=text) for text in ("Hi", "Why? " * 9)],
    )

    def first_logits(batch):
        inputs = processor.apply_chat_template(batch, **TOKENISED, processor_kwargs={"padding": True})
        return model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]

    torch.testing.assert_close(first_logits(chats), torch.cat([first_logits([chat]) for chat in chats]))


@pytest.mark.parametrize("count", [1, 7, 20])
def test_a_list_of_frames_is_read_as_training_reads_it(with_code, media, tmp_path, count):
    folder, processor = with_code
    for number in range(count):
        noise(seed=number).save(tmp_path / f"{number}.png")
    frames, answerer = [str(tmp_path / f"{number}.png") for number in range(count)], Answerer(ModelSource(str(folder)))
    prompt = answerer.encode(question_about("What is this?", videos=[media / "clip.mp4", tmp_path]))
    for given in (frames, list(map(Image.open, frames))):
        found = processor.apply_chat_template(asking(str(media / "clip.mp4"), given, kind="video"), **TOKENISED)
        torch.testing.assert_close(dict(found), answerer.preprocessing.model_inputs([prompt]))


def test_another_engines_transformers_back_end_is_refused(with_code):
    config = transformers.AutoConfig.from_pretrained(with_code[0], trust_remote_code=True)
    config.text_config._attn_implementation = "vllm"
    with pytest.raises(ValueError, match="vLLM plugin"):
        transformers.AutoModel.from_config(config, trust_remote_code=True)


def test_it_opens_as_transformers_serve_opens_it(with_code, tmp_path):
    folder, trust = with_code[0], {"trust_remote_code": True}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    assert config.model_type in transformers.models.auto.modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, **trust)
    assert type(model).__name__.startswith("Merger")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"].startswith("vlm_merger")
