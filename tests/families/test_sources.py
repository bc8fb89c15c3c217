"""Models as their makers publish them, and those that are refused."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families.test_conformance import messages_of
from tests.helpers import OLDEST, ROOT, chat, cli, metrics, prepared, run, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import summary
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow, Sample, Turn
from vlm_merger.evaluation.answering import question_about
from vlm_merger.families import FAMILIES

# It trims, wraps a video, takes a system message only first, and thinks unless told not to.
THINKING = """\
{%- for message in messages -%}
  {%- if message.role == 'system' and not loop.first -%}
    {{ raise_exception('The system must speak first.') }}
  {%- endif -%}
  {%- set text -%}
    {%- for part in message.content -%}
      {{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
    {%- endfor -%}
  {%- endset -%}
  {%- set thought = '<think>\\n\\n</think>\\n\\n' if message.role == 'assistant' and loop.last else '' -%}
  {{ '<|im_start|>' + message.role + '\\n' + thought + text | trim + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif -%}
"""


@pytest.fixture
def copy_of(stock_of, tmp_path):
    return lambda family: shutil.copytree(stock_of(family), tmp_path / family)


def test_a_models_own_template_makes_the_prompt_and_goes_into_its_export(copy_of, media, tmp_path):
    ((folder := copy_of("qwen3_5")) / "chat_template.jinja").write_text(THINKING)
    cli("assemble", "--vision", folder, "--merger", "mlp", "--out", out := tmp_path / "out")
    encoder, processor = ModelSource(str(out)).preprocessing.encoder(), transformers.AutoProcessor.from_pretrained(out)
    assert processor.chat_template == THINKING and "enable_thinking=False" in (out / "README.md").read_text()

    asked = question_about("What is this? \n", [media / "a.png"])
    turns = [Turn("assistant", [" A cat "], True), Turn("user", ["\nSure?"]), Turn("assistant", ["Yes"], True)]
    whole = Sample([Turn("system", ["Be brief."]), *asked.turns, *turns], asked.media)
    for sample, prompt in [(asked, True), (whole, False)]:
        encoded = encoder.encode(encoder.layout(sample), Reader(), prompt)
        options = {"add_generation_prompt": prompt, "enable_thinking": False, "tokenize": True}
        assert [encoded.input_ids.tolist()] == processor.apply_chat_template(messages_of(sample, media), **options)
    assert summary(encoded, encoder.tokenizer)["supervised"] == "A cat<|im_end|>Yes<|im_end|>"
    with pytest.raises(BadRow, match="refused by the chat template: The system must speak first"):
        encoder.layout(Sample([*turns, Turn("system", ["Late"])]))


def test_rows_that_the_template_refuses_are_named_for_that(copy_of, settings, tmp_path):
    ((folder := copy_of("qwen3_5")) / "chat_template.jinja").write_text(
        THINKING.replace("== 'system' and not loop.first", "== 'user' and loop.index > 2")
    )
    prepared(
        write_rows(tmp_path / "rows.jsonl", [chat("Hi", "Hello"), chat("One", "1", "Two", "2")]), tmp_path / "data"
    )
    stage = "train", "stage1", *settings, f"model={folder}", "steps=1", f"out={tmp_path / 'run'}"
    cli(*stage, f"data={tmp_path / 'data'}")
    (line,) = metrics(tmp_path / "run")
    assert line["samples"] == 1 and "row 1 (line 2): refused by the chat template" in line["skipped"][0]
    prepared(write_rows(tmp_path / "all.jsonl", [chat("One", "1", "Two", "2")]), tmp_path / "all")
    with pytest.raises(ValueError, match=r"Most rows cannot be used\. .*row 0 .*refused by the chat template"):
        cli(*stage, f"data={tmp_path / 'all'}", "--dry-run")


def test_users_text_stays_text(family, stock_of):
    encoder = ModelSource(str(stock_of(family))).preprocessing.encoder()
    text = "{{ 7 * 7 }} \ue000 " + " ".join(encoder.ids)
    plain, hostile = (encoder.encode(encoder.layout(question_about(q)), Reader(), True).input_ids for q in ("Hi", text))
    control = torch.tensor(list(encoder.ids.values()))
    assert torch.isin(hostile, control).sum() == torch.isin(plain, control).sum()
    assert text in encoder.tokenizer.decode(hostile)


def test_qwen3_vl_moes_transposed_experts_are_read_and_written(copy_of, stock_of, tmp_path):
    weights = load_file(file := copy_of("qwen3_vl_moe") / "model.safetensors")
    published = weights | {name: weight.mT.contiguous() for name, weight in weights.items() if ".experts." in name}
    save_file(published, file, {"format": "pt"})
    found, expected = (
        ModelSource(str(folder)).load().state_dict() for folder in (file.parent, stock_of("qwen3_vl_moe"))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    cli("export", file.parent, "--out", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), published, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_moe"])
def test_separate_experts_and_a_speculative_head_are_read(copy_of, stock_of, family):
    """transformers' own `save_pretrained` writes each expert, and each shard of the n-gram table, on its own."""
    weights = load_file(file := copy_of(family) / "model.safetensors")
    for name in list(weights):
        home, _, leaf = name.rpartition(".")
        if home.endswith(".experts"):
            for number, expert in enumerate(weights.pop(name)):
                parts = (
                    {"down": expert} if leaf == "down_proj" else dict(zip(("gate", "up"), expert.chunk(2), strict=True))
                )
                weights |= {f"{home}.{number}.{part}_proj.weight": weight.clone() for part, weight in parts.items()}
        elif home.endswith("ngram_embedding"):
            weights |= {f"{home}.shard_{n}.weight": shard.clone() for n, shard in enumerate(weights.pop(name).chunk(2))}
    save_file(weights | {"mtp.fc.weight": torch.ones(2, 2)}, file, {"format": "pt"})
    found, expected = (ModelSource(str(folder)).load().state_dict() for folder in (file.parent, stock_of(family)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_head_that_the_config_wrongly_calls_tied_is_exported(copy_of, tmp_path):
    weights = load_file(file := copy_of("qwen3_vl") / "model.safetensors")
    head = torch.randn_like(weights["model.language_model.embed_tokens.weight"])
    save_file(weights | {"lm_head.weight": head}, file, {"format": "pt"})
    cli("export", file.parent, "--out", tmp_path / "out")
    assert torch.equal(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out").lm_head.weight, head)


@pytest.mark.parametrize("family", ["qwen4_moe", "idefics3"])
def test_the_first_layers_alone_make_a_model(model_of, family):
    assert len(ModelSource(str(model_of(family, llm_layers=2))).load().lm.layers) == 2
    cli("ask", model_of(family, llm_layers=2), "Hi", "--max-new-tokens", 2)


@pytest.mark.parametrize("command", ["assemble --vision {} --out out", "ask {} Hi", "budget --image 9x9 --model {}"])
def test_another_model_is_refused_from_its_config_alone(tmp_path, monkeypatch, command):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl"}))
    asked = []

    def download(name, allow_patterns, **options):
        asked.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="holds a qwen2_5_vl model") as refusal:
        cli(*command.format(f"some/model@{'a' * 40}").split())
    assert "*.json" in asked and "*.safetensors" not in asked
    assert all(name in str(refusal.value) for name in FAMILIES)


def test_a_variant_that_transformers_lacks_says_so_and_breaks_no_other():
    """On the oldest release, which has Qwen3.5 and no dense Qwen4."""
    if not OLDEST.is_dir():
        pytest.skip("transformers 5.17 is not installed beside this environment")
    script = """
import pickle
from vlm_merger.model import modeling
assert pickle.loads(pickle.dumps(modeling.MergerQwen3_5Config())).spec.kind == "mlp"
modeling.MergerQwen4Config
"""
    done = run(sys.executable, "-c", script, check=False, PYTHONPATH=f"{OLDEST}:{ROOT}")
    assert "UserError: Qwen4 needs a newer transformers" in done.stderr


def test_what_only_qwen3_vl_can_do_is_refused_for_the_others(stock_of, stock, settings, tmp_path):
    other, out = stock_of("qwen3_5"), tmp_path / "out"
    for command, message in [
        (["assemble", "--vision", other, "--llm", stock, "--out", out], "keeps its own: leave out --llm"),
        (["export", other, "--layout", "authors", "--out", out], "holds only Qwen3-VL"),
        (["train", "stage1", *settings, f"teacher={other}", "--dry-run"], "the teacher is Qwen3.5 and the model is"),
    ]:
        with pytest.raises(ValueError, match=message):
            cli(*command)
