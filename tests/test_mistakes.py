"""Settings mean what was typed, limits are quick, and only a user's mistake is shown as one."""

import json
import re
import shlex
import shutil
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import ROOT, chat, cli, prepared, run, write_rows
from vlm_merger import UserError
from vlm_merger.checkpoints import hub
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.cli import main
from vlm_merger.data import limits
from vlm_merger.data.reading.conversations import read_row
from vlm_merger.data.reading.keys import Reading
from vlm_merger.data.store import Store
from vlm_merger.support.terminal import log
from vlm_merger.training.config import load_config


def test_settings_mean_what_was_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (file := tmp_path / "mine.yaml").write_text("model: m\ndata: 0701\nout: ~/runs/one\nsteps: 0100\nreport_to: none\n")
    overrides = ["data=0701", "out=~/runs/one", "steps=0100", "report_to=none"]
    for config in (load_config(file), load_config("stage1", overrides)):
        assert (config.data, config.out, config.steps, config.report_to) == ("0701", f"{tmp_path}/runs/one", 100, [])


def test_a_dotted_key_in_a_file_gets_advice_that_works(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("model: m\ndata: d\nout: o\nvideo.max_frames: 3\n")
    with pytest.raises(UserError, match=r"write `video: {max_frames: \.\.\.}`"):
        cli("train", file)
    file.write_text(file.read_text().replace("video.max_frames: 3", "video: {max_frames: 3}"))
    assert load_config(file).video.max_frames == 3


def test_settings_past_a_limit_are_refused(tmp_path):
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))]
    (file := tmp_path / "aliases.yaml").write_text("\n".join(lines))
    with pytest.raises(UserError, match="stands for over"):
        cli("train", file)
    for override in ("betas=" + "[" * 5000 + "]" * 5000, "a." * 5000 + "a=1"):
        with pytest.raises(UserError):
            cli("train", "stage1", override)


def test_an_archives_member_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "media.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("large.png", bytes(2**20))
    monkeypatch.setattr(limits, "MAX_BYTES", 2**19)
    monkeypatch.setattr("zlib.decompressobj", None)
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<image>", "a", images=["large.png"]), chat("q", "a")])
    assert "over 524,288 bytes" in prepared(rows, tmp_path / "data")[0]["rejected"][0]["reason"]


def test_shortening_a_sample_tries_few_of_its_rounds(encoder, monkeypatch):
    tries, layout = [], encoder._layout
    monkeypatch.setattr(encoder, "_layout", lambda *arguments: tries.append(1) or layout(*arguments))
    sample = read_row(chat(*["What?", "A cat."] * 500), Reading()).sample
    fitted = encoder.layout(sample, 400)
    assert (
        len(tries) < 15
        and fitted.tokens <= 400 < layout(sample.first(len(fitted.sample.turns) + 2), encoder.resolution).tokens
    )


@pytest.mark.parametrize("content", ['{"name": "my app"}', "[]", '{"format_version": 1}'])
def test_another_tools_manifest_is_named(tmp_path, content):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(UserError, match=r"manifest\.json is not the"):
        cli("data", "export", tmp_path, "--out", tmp_path / "rows.jsonl")


def test_escape_codes_do_not_reach_the_terminal(capsys):
    log.print("a\x1b]0;title\x07\x1b[2J.png")
    assert not re.search("[\x1b\x07]", capsys.readouterr().err)


def test_a_librarys_value_error_is_shown_as_our_bug(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(sys, "argv", ["vlm-merger", "data", "show", str(tmp_path), "--model", "none"])
    monkeypatch.setattr(main, "quiet_libraries", lambda: None)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    with pytest.raises(SystemExit, match="1"):
        main.main()
    assert capfd.readouterr().err.startswith("Error: ")
    monkeypatch.setattr(Store, "__init__", lambda *arguments: int("x"))
    with pytest.raises(ValueError, match="bug in vlm-merger"):
        main.main()


def test_gpus_without_a_dry_run_is_refused_and_the_advice_starts_them(tmp_path):
    with pytest.raises(UserError) as refusal:
        cli("train", "stage1", "out=my run", "--gpus", 8)
    advice = str(refusal.value).partition("run: ")[2]
    started = run("bash", "-c", advice, cwd=ROOT, PYTHON=shutil.which("echo", path="/bin")).stdout
    assert shlex.split(advice)[-1] == "out=my run" and "--nproc-per-node 8 -m vlm_merger train stage1" in started


def test_a_quantised_model_is_refused_as_that(stock, tmp_path):
    config = json.loads((stock / "config.json").read_text()) | {"quantization_config": {"load_in_4bit": True}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="is quantised"):
        cli("assemble", "--vision", tmp_path, "--out", tmp_path / "model")


def test_a_local_folder_hides_no_hub_id(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *arguments, **options: str(stock))
    (tmp_path / "Qwen").mkdir()
    assert hub.model_folder(f"Qwen/Qwen3-VL-4B-Instruct@{'0' * 40}") == stock


def test_an_export_keeps_a_head_that_the_config_calls_tied(stock, tmp_path):
    weights = load_file(file := shutil.copytree(stock, tmp_path / "stock") / "model.safetensors")
    head = weights["lm_head.weight"] = weights["model.language_model.embed_tokens.weight"].flip(0).clone()
    save_file(weights, file, {"format": "pt"})
    cli("export", file.parent, "--out", tmp_path / "export")
    assert torch.equal(ModelSource(str(tmp_path / "export")).load().lm_head.weight, head)
