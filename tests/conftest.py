import fcntl
import gc
import os
import sys
from functools import cache

import pytest
import torch
import typer.main
import typer.testing
from PIL import Image

from tests.helpers import ENVIRONMENT, chat, cli, noise, page, prepared, write_clip, write_rows
from tests.startup import fork_server
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.export import save_model
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import write_random_qwen3_vl
from vlm_merger.reports import charts
from vlm_merger.reports.drawing import encoded
from vlm_merger.training.config import load_config
from vlm_merger.training.train import train

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk the libraries' half a million objects
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if item.get_closest_marker("vllm") and not os.environ.get("VLLM"):
        pytest.skip("VLLM does not name an environment with vLLM")


@pytest.fixture(autouse=True, scope="session")
def fork_servers(tmp_path_factory):
    """For the Python processes that `run` or a command starts."""
    if sys.platform != "linux" or torch.cuda.is_available():  # neither CUDA nor macOS's libraries survive a fork
        yield
        return
    folder = tmp_path_factory.mktemp("fork-servers")
    with fork_server.servers(folder, ENVIRONMENT), pytest.MonkeyPatch.context() as patch:
        patch.setenv(fork_server.VARIABLE, str(folder))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_random_numbers_for_meta_tensors():
    """They hold no values, yet torch takes a slow path to draw them: most of a tiny model's loading."""

    def unless_meta(fill):
        return lambda tensor, *rest, **options: tensor if tensor.is_meta else fill(tensor, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("kaiming_uniform_", "uniform_", "normal_"):
            patch.setattr(torch.nn.init, name, unless_meta(getattr(torch.nn.init, name)))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_setting_up_again():
    """typer would build every command for each call, and transformers would start threads for each tiny model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.testing, "_get_command", cache(typer.main.get_command))
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
        yield


@pytest.fixture(autouse=True, scope="session")
def short_timings():
    """An evaluation would answer 24 times only to time a model, whose speed means nothing here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vlm_merger.evaluation.prefill.TIMED_PROMPTS", 2)
        patch.setattr("vlm_merger.evaluation.prefill.REPEATS", 2)
        yield


@pytest.fixture(autouse=True, scope="module")
def no_walking_old_objects():
    """Libraries go on being imported, and a study collects garbage after each of its steps."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def blank_pdfs(monkeypatch):
    """A report draws each chart again as a PDF, which is most of its time. `tiny_study` has the real ones."""
    monkeypatch.setattr(charts, "encoded", lambda drawn, kind: b"%PDF" if kind == ".pdf" else encoded(drawn, kind))


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    write_random_qwen3_vl(folder, ["What is this? A red cat sat on the mat."])
    return folder


@pytest.fixture(scope="session")
def model(stock, tmp_path_factory):
    """TTR+conv 3×3."""
    folder = tmp_path_factory.mktemp("assembled") / "model"
    assemble(Assembly(vision=str(stock)), folder)
    return folder


@pytest.fixture(scope="session")
def elastic(talkative, tmp_path_factory):
    """`ttr_multi` at 2×2, 3×3 and 4×4, on the towers of `talkative`."""
    folder = tmp_path_factory.mktemp("elastic") / "model"
    cli("assemble", "--vision", talkative, "--merger", "ttr_multi", "--sizes", "4,2,3", "--out", folder)
    return folder


@pytest.fixture(scope="session")
def teacher(talkative, tmp_path_factory):
    """A stock Qwen3-VL, on the towers of `talkative`."""
    folder = tmp_path_factory.mktemp("teacher") / "model"
    assemble(Assembly(vision=str(talkative), merger="mlp", size=2), folder)
    return folder


@pytest.fixture(scope="session")
def talkative(model, tmp_path_factory):
    """With small random weights a model says the same to everything. This one's answers follow its input."""
    folder, source = tmp_path_factory.mktemp("talkative") / "model", ModelSource(str(model))
    vlm = source.load()
    for parameter in vlm.model.language_model.layers.parameters():
        parameter.data *= 8 if parameter.ndim == 2 else 1
    save_model(vlm, source.preprocessing, folder, history=None)
    return folder


@pytest.fixture(scope="session")
def encoder(model):
    return ModelSource(str(model)).preprocessing.encoder()


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for seed, (name, size) in enumerate({"a": (96, 48), "b": (100, 150), "c": (200, 90)}.items()):
        noise(*size, seed).save(folder / f"{name}.png")
    write_clip(folder / "clip.mp4", frames=25)
    return folder


@pytest.fixture(scope="session")
def mixed(media, tmp_path_factory):
    """Ten prepared rows of every modality, whose answers differ widely in length."""
    rows = [
        chat("<image>What is this?", "A red cat.", images=["a.png"]),
        chat("Hello", "The cat sat on the mat. " * 6),
        chat("<image> or <video>?", "Both", images=["b.png"], videos=["clip.mp4"]),
        chat("One", "1", "Two", "2", "Three", "3"),
        chat("<video>What moves?", "Bars, from left to right.", videos=["clip.mp4"]),
        chat("<image><image>Same?", "No", "And <image>?", "Not that either.", images=["a.png", "b.png", "c.png"]),
        chat("What is this?<image>", "Noise", images=["c.png"]),
        chat("Say no", "no"),
        chat("<image>Colour?", "Many of them, blurred into each other.", images=["b.png"]),
        chat("Count", "1 2 3 4 5 6 7 8 9"),
    ]
    folder = tmp_path_factory.mktemp("mixed")
    prepared(write_rows(folder / "rows.jsonl", rows), folder / "data", media_root=media)
    return folder / "data"


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    """A prepared set with much that repeats, beside its files."""
    folder = tmp_path_factory.mktemp("pages")
    page().save(folder / "page.png")
    Image.new("RGB", (256, 256), "white").save(folder / "blank.png")
    noise(256, 256).save(folder / "noise.png")
    frames = [page(10 + 8 * time) for time in range(6)]
    frames[0].save(folder / "clip.webp", save_all=True, append_images=frames[1:], duration=700, lossless=True)
    rows = [
        chat("<image>What is this?", "A red cat", images=["page.png"]),
        chat("<image>What?", "A cat sat.", images=["blank.png"]),
        chat("<video>What is this?", "A cat", videos=["clip.webp"]),
        chat("<image> is <video> this <image>?", "red", images=["blank.png", "page.png"], videos=["clip.webp"]),
        chat("<image>What?", "A cat", images=["noise.png"]),
        chat("What is this?", "A cat sat."),
    ]
    prepared(write_rows(folder / "rows.jsonl", rows), folder / "set")
    return folder / "set"


@pytest.fixture(scope="session")
def settings(model, mixed):
    """Overrides for a short run: three steps make an epoch, and its last one is short."""
    return [f"model={model}", f"data={mixed}", "batch_size=4", "steps=4", "dtype=float32", "lr=1e-3", "workers=0"]


@pytest.fixture(scope="session")
def trained(settings, tmp_path_factory):
    """A finished second stage."""
    out = tmp_path_factory.mktemp("trained") / "run"
    train(load_config("stage2", [*settings, f"out={out}", "save_every=2", "image.max_pixels=20000"]))
    return out


@pytest.fixture(scope="session")
def tiny_study(tmp_path_factory, worker_id):
    """Made once for all of pytest's processes."""
    own = tmp_path_factory.getbasetemp()
    out = (own if worker_id == "master" else own.parent) / "tiny-study"
    with out.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (out / "report.html").exists():
            cli("study", "study/tiny", "--out", out)
    return out
