"""Every command that touches a device, on the stand-in for a GPU node with no network."""

import json
import shutil
import socket
from contextlib import suppress

import pytest
import torch
import yaml

from tests.gpu_stand_in import pretend_gpu
from tests.helpers import ROOT, cli, metrics, noise, write_rows
from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.language.needles import essays
from vlm_merger.support.files import read_json
from vlm_merger.workflows import doctor

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
FEW_TOKENS = "--max-new-tokens", 2


class ForgetsTheDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.ones(3)


MISTAKES = {
    "a sum": lambda x: x + torch.ones(3),
    "a list": lambda x: torch.cat([x[1:], torch.ones(3)]),
    "a module": lambda x: torch.nn.Linear(3, 3)(x),
    "indices": lambda x: torch.ones(3)[x.long()],
    "numpy": lambda x: x.numpy(),
    "a generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a backward pass": lambda x: ForgetsTheDevice.apply(x.requires_grad_()).sum().backward(),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_stand_in_catches_mixed_devices_even_if_the_error_is_swallowed(mistake):
    with pytest.raises(AssertionError, match="CPU"), pretend_gpu(), suppress(RuntimeError):
        MISTAKES[mistake](torch.ones(3, device="cuda"))


def test_the_stand_in_allows_what_cuda_allows():
    with pretend_gpu():
        layer, x = torch.nn.Linear(3, 3).to("cuda"), torch.ones(3)
        (layer(x.cuda())[torch.tensor([0])] * torch.tensor(2.0)).sum().backward()
        assert layer.bias.grad.is_cuda and not x.is_cuda
        assert layer.bias.grad.cpu().numpy().tolist() == [2, 0, 0]


def test_the_stand_in_has_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with pytest.raises(AssertionError, match="no network"), pretend_gpu(), suppress(RuntimeError):
            socket.create_connection(address)


@pytest.fixture
def gpu():
    with pretend_gpu():
        yield


@pytest.fixture(scope="module", params=["qwen3_vl", "smolvlm", "qwen3_5"])
def family(request, tmp_path_factory):
    """A stock model, and the settings that give it a new merger."""
    folder = tmp_path_factory.mktemp(request.param) / "stock"
    write_random_model(folder, request.param)
    return folder, [f"model.vision={folder}", f"model.size={8 if request.param == 'smolvlm' else 3}"]


@pytest.fixture
def short(mixed):
    return f"data={mixed}", "batch_size=3", "steps=1", "workers=0"


def test_both_stages_an_export_and_its_answers(family, short, mixed, media, tmp_path, gpu):
    one, two, export = (tmp_path / name for name in ("one", "two", "export"))
    cli("train", "stage1", *family[1], *short, f"out={one}")
    everything = "train=mergers,llm,vision", "checkpoint_layers=all"
    cli("train", "stage2", f"model={one}", *short, *everything, f"out={two}")
    assert all(line["grad_norm"] > 0 and line["mfu"] > 0 for line in metrics(one) + metrics(two))
    cli("export", two, "--out", export)
    cli("eval", export, "--data", mixed, "--limit", 3, *FEW_TOKENS, "--out", one / "e.json")
    assert "H100" in (one / "e.json").read_text()
    cli("ask", export, "--image", media / "a.png", "What?", *FEW_TOKENS)
    cli("inspect", export, "--image", media / "b.png", "--out", tmp_path / "blocks.png")


def test_a_teacher_with_lora_and_cached_features(family, short, tmp_path, gpu):
    stock, merger = family
    cache = f"feature_cache.folder={tmp_path / 'cache'}", "feature_cache.max_gb=1"
    command = "train", "retrofit", *merger, f"teacher={stock}", *short, *cache, "train=mergers,llm", "lora.rank=2"
    for out in ("filling", "cached"):
        cli(*command, f"out={tmp_path / out}")
    assert metrics(tmp_path / "filling", "loss") == metrics(tmp_path / "cached", "loss")


@pytest.mark.parametrize("key", ["attn_implementation", "experts_implementation"])
def test_a_models_config_cannot_choose_a_kernel_from_the_hub(key, short, tmp_path, gpu):
    write_random_model(stock := tmp_path / "stock", "qwen3_vl_moe")
    config = read_json(stock / "config.json")
    kernel = {key: "flash_attention_2" if key == "attn_implementation" else "sonicmoe"}
    (stock / "config.json").write_text(json.dumps(config | kernel | {"text_config": config["text_config"] | kernel}))
    cli("train", "stage1", f"model={stock}", *short, f"out={tmp_path / 'run'}")
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed in range(6):
        noise(96, 96, seed).save(folder / f"{seed}.png")
    return folder


def test_asking_of_a_folder_labelling_it_and_a_sweep(teacher, pictures, tmp_path, gpu):
    cli("ask", teacher, "--each", pictures, "What?", *FEW_TOKENS, "--out", tmp_path / "answers.jsonl")
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 6
    cli("data", "prepare", pictures, "--prompt", "What?", "--unanswered", "--out", tmp_path / "asked")
    cli("data", "answer", tmp_path / "asked", "--model", teacher, *FEW_TOKENS, "--out", tmp_path / "answered")
    cli("sweep", teacher, "--data", tmp_path / "answered", "--tokens", 4, *FEW_TOKENS, "--out", tmp_path / "sweep")
    assert read_json(tmp_path / "sweep/sweep.json")["curves"]


def test_compare_with_data(teacher, talkative, pictures, tmp_path, gpu):
    rows = [{"image": str(path), "question": "What?", "answer": "A cat."} for path in sorted(pictures.iterdir())]
    cli("data", "prepare", write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "data")
    cli(
        "compare", f"a={teacher}", f"b={talkative}", "--data", tmp_path / "data", *FEW_TOKENS, "--out", tmp_path / "out"
    )
    assert [arm["name"] for arm in read_json(tmp_path / "out/results.json")["arms"]] == ["a", "b"]


def test_a_retrofit_trains_in_a_process_of_its_own(teacher, pictures, tmp_path, gpu):
    options = "--prompt", "What?", "--size", 3, "--held-out", 2, *FEW_TOKENS
    cli("retrofit", teacher, pictures, *options, "steps=1", "workers=1", "--out", tmp_path / "out")
    assert metrics(tmp_path / "out/train")[0]["mfu"] > 0  # which only a known GPU has


def test_a_study(tmp_path, gpu):
    stage = {"batch_size": 2, "steps": 1, "workers": 0}
    study = {
        "synthetic": {"rows": {"words": 4}, "held_out": 4},
        "base": {"model": {"vision": "random-qwen3-vl"}, "stages": {"stage2": stage}, "eval": {"max_new_tokens": 2}},
        "arms": {"mlp": {"model": {"merger": "mlp", "size": 2}}, "ttr": {"model": {"merger": "ttr_conv", "size": 3}}},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    cli("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
    assert [arm["name"] for arm in read_json(tmp_path / "out/results.json")["arms"]] == ["mlp", "ttr"]


def test_the_tiny_demo(tmp_path, monkeypatch, gpu):
    """With a shorter config than the one that is shipped."""
    configs = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    demo = yaml.safe_load((configs / "demo/tiny.yaml").read_text())
    demo["held_out"] = dict.fromkeys(demo["held_out"], 2)
    for stage in (demo["stage1"], demo["stage2"]):
        stage["rows"] = dict.fromkeys(stage["rows"], 4)
        stage["changes"] |= {"steps": 1, "batch_size": 2, "workers": 0}
    (configs / "demo/tiny.yaml").write_text(yaml.safe_dump(demo))
    monkeypatch.setattr("vlm_merger.support.settings.CONFIGS", configs)
    assert "accuracy" in cli("demo", "--tiny", "--out", tmp_path / "demo")


def test_a_language_model(tmp_path, gpu):
    (tmp_path / "essays.txt").write_text("\n".join(essays(3, 0)))
    places = f"data={tmp_path / 'essays.txt'}", f"prepared={tmp_path / 'tokens'}", f"out={tmp_path / 'run'}"
    small = "steps=1", "batch_size=2", "length=96", "held_out=2", "validate_every=1", "workers=0", "dtype=auto"
    cli("lm", "train", "lm/tiny", *places, *small)
    assert metrics(tmp_path / "run")[0]["mfu"] > 0
    assert read_json(tmp_path / "run/run.json")["config"]["dtype"] == "bfloat16"
    cli("export", tmp_path / "run", "--out", tmp_path / "export")
    for name in ("run", "export"):
        cli("lm", "eval", tmp_path / name, "--lengths", 128, "--samples", 1, "--out", tmp_path / f"{name}.json")
    assert read_json(tmp_path / "run.json")["rows"] == read_json(tmp_path / "export.json")["rows"]


def test_the_doctor(monkeypatch, gpu):
    monkeypatch.setattr(doctor, "collective", lambda: ("ok", ""))  # the stand-in has no NCCL
    monkeypatch.setattr(doctor, "get_token", lambda: None)
    found = {finding["check"]: finding for finding in json.loads(cli("doctor", "--json"))}
    assert "1 × NVIDIA H100" in found["GPUs"]["detail"]
    assert found["attention"]["verdict"] == "ok" and "varlen" in found["attention"]["detail"]
