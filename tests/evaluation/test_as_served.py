"""An answer is that of the model as transformers serves it, on the machine that it is asked on."""

import json
import shutil

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.main import get_command

import vlm_merger
from tests.helpers import chat, cli, write_rows
from vlm_merger.checkpoints.tiny import write_random_model, write_random_qwen3_vl
from vlm_merger.cli.main import app
from vlm_merger.evaluation.answering import question_about
from vlm_merger.support.files import read_json


def served_inputs(folder, file, **trust):
    messages = [{"role": "user", "content": [{"type": "image", "image": str(file)}, {"type": "text", "text": "What?"}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return AutoProcessor.from_pretrained(folder, **trust).apply_chat_template(messages, **options)


@pytest.fixture(scope="module", params=["qwen3_vl", "idefics3"])
def plain(request, tmp_path_factory):
    write_random_model(folder := tmp_path_factory.mktemp("plain") / "model", request.param)
    return folder


@pytest.mark.parametrize("layout, shows_the_bar", [("auto", False), ("code", True)])
def test_a_transparent_picture_gets_the_served_pixels(plain, tmp_path, layout, shows_the_bar):
    chart = Image.new("RGBA", (128, 128))
    ImageDraw.Draw(chart).rectangle((20, 20, 60, 128), fill="black")
    chart.save(file := tmp_path / "chart.png")
    cli("export", plain, "--layout", layout, "--out", export := tmp_path / "export")
    answerer = vlm_merger.load(export).answerer
    ours = answerer.preprocessing.model_inputs([answerer.encode(question_about("What?", [file]))])["pixel_values"]
    torch.testing.assert_close(ours, served_inputs(export, file, trust_remote_code=layout == "code")["pixel_values"])
    assert (len(ours.unique()) > 1) == shows_the_bar


def test_a_processor_of_ours_is_never_replaced_by_the_stock_one(plain, media, tmp_path):
    cli("assemble", "--vision", plain, "--merger", "mlp", "--size", 2, "--shrink", 2, "--out", tmp_path / "model")
    with pytest.raises(ValueError, match="trust_remote_code"):
        served_inputs(tmp_path / "model", media / "a.png", trust_remote_code=False)


GRID_READER = """
import torch
from torch import nn

class PerItem(nn.Module):
    def __init__(self, dim, size):
        super().__init__()
        self.tokens = size * size

    def forward(self, x, grid_thw):
        centred = [item - item.mean(0) for item in x.split(grid_thw.prod(1).tolist())]
        return torch.cat(centred).view(-1, self.tokens, x.shape[-1]).mean(1)
"""


def test_a_compressor_gets_the_same_grid_in_training_and_in_an_export(media, tmp_path):
    write_random_model(tmp_path / "stock", "idefics3")
    (tmp_path / "mine.py").write_text(GRID_READER)
    merger = "--merger", f"{tmp_path / 'mine.py'}:PerItem", "--size", 4
    cli("assemble", "--vision", tmp_path / "stock", *merger, "--out", tmp_path / "model")
    answerer = vlm_merger.load(tmp_path / "model", trust_remote_code=True).answerer
    prompt = answerer.encode(question_about("What?", [media / "a.png", media / "b.png"]))
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "model", trust_remote_code=True)
    inputs = answerer.preprocessing.model_inputs([prompt])
    served = model.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"]).pooler_output
    torch.testing.assert_close(answerer.decoder().visual_tokens([prompt])[0], torch.cat(list(served)))


def test_nothing_is_read_or_written_beyond_the_last_position(talkative, tmp_path):
    short = shutil.copytree(talkative, tmp_path / "short")
    config = read_json(short / "config.json")
    config["text_config"]["max_position_embeddings"] = 40
    (short / "config.json").write_text(json.dumps(config))
    talk = vlm_merger.load(short).chat()
    used = len(talk.encoder.encode(talk.encoder.layout(question_about("Hello")), None, True).input_ids)
    assert talk.ask("Hello") == vlm_merger.load(talkative).ask("Hello", max_new_tokens=41 - used) and talk.cut
    with pytest.raises(vlm_merger.UserError, match="positions, and the language model has 40"):
        talk.ask("And then?")

    rows = write_rows(tmp_path / "rows.jsonl", [chat("cat " * 50, "a"), chat("Hello", "b")])
    scores = vlm_merger.evaluate(short, vlm_merger.prepare(rows, tmp_path / "data", workers=1))
    assert sorted("positions" in row.get("error", "") for row in scores["rows"]) == [False, True]


@pytest.mark.parametrize("has_bf16, expected", [(False, "float32"), (True, "bfloat16")])
def test_a_cpu_answers_in_bf16_only_if_it_has_the_instructions(tmp_path, monkeypatch, has_bf16, expected):
    write_random_qwen3_vl(tmp_path / "model", dtype=torch.bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert f"{expected} on cpu" in repr(vlm_merger.load(tmp_path / "model", device="cpu"))


def test_fps_goes_wherever_max_frames_does(talkative, media, tmp_path):

    groups = get_command(app).commands
    for command in [*groups.values(), *groups["data"].commands.values()]:
        names = {parameter.name for parameter in command.params}
        assert ("fps" in names) == ("max_frames" in names), command.name
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<video>What?", "a", videos=[str(media / "clip.mp4")])])
    vlm_merger.prepare(rows, tmp_path / "data", workers=1)
    show = "data", "show", tmp_path / "data", "--model", talkative, "--max-frames", 64, "--json"
    assert [json.loads(cli(*show, "--fps", fps))["grids"][0][0] for fps in (4, 8)] == [5, 10]
    with pytest.raises(vlm_merger.UserError, match="fps must be"):
        cli(*show, "--fps", 0)
