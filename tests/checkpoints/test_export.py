import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from qwen_vl_utils import process_vision_info
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.dynamic_module_utils import get_imports
from transformers.video_utils import load_video

from tests.helpers import OLDEST, ROOT, cli, noise, run, write_clip
from vlm_merger import assemble, train
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import write_random_qwen3_vl
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.model.compressors import COMPRESSORS
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.packs import pack


@pytest.fixture(scope="module")
def runs(trained, stock, settings, tmp_path_factory):
    """TTR, a stock MLP with an untied head, the shrunk control, and the compressor that the docs show."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "mine.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/custom-compressors.md").read_text(), re.S)[1]
    )
    write_random_qwen3_vl(folder / "untied", tied=False)
    models = {"mlp": {"vision": str(folder / "untied"), "merger": "mlp", "size": 3}}
    models["custom"] = {"vision": str(stock), "merger": f"{folder / 'mine.py'}:SoftmaxPool", "size": 2}
    models["shrunk"] = {"vision": str(stock), "merger": "mlp", "size": 2, "shrink": 1.5}
    for name, model in models.items():
        train("stage2", [*settings, f"model={json.dumps(model)}", f"out={folder / name}", "steps=2"])
    return {"ttr": trained} | {name: folder / name for name in models}


@pytest.fixture(scope="module")
def exports(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, source in runs.items():
        cli("export", source, "--out", folder / "first" / name)
    (folder / "first").rename(folder / "moved")
    return {name: folder / "moved" / name for name in runs}


@pytest.fixture(scope="module")
def prompts(media, tmp_path_factory):
    """Lists of (kind, file). The stock processor reads only the ordinary ones as we do."""
    folder = tmp_path_factory.mktemp("prompts")
    noise(4000, 3000).save(folder / "large.bmp")
    noise(2010, 10).save(folder / "thin.png")
    see_through = noise().convert("RGBA")
    see_through.putalpha(100)
    exif = Image.Exif()
    exif[0x0112] = 6
    see_through.save(folder / "turned.png", exif=exif)
    write_clip(folder / "uneven.mp4", frames=9, milliseconds=[0, 50, 100, 150, 200, 1000, 2500, 2600, 4000])
    write_clip(folder / "single.mp4", frames=1)
    ordinary = [[("image", media / "a.png"), ("image", media / "b.png")], []]
    awkward = [[("image", folder / name)] for name in ("large.bmp", "thin.png", "turned.png")]
    awkward += [[("video", folder / "uneven.mp4")], [("video", folder / "single.mp4")]]
    return ordinary, [*ordinary, *awkward, [("image", media / "c.png"), ("video", media / "clip.mp4")]]


def messages_of(files):
    content = [{"type": kind, kind: str(path)} for kind, path in files]
    return [{"role": "user", "content": [*content, {"type": "text", "text": "What is this?"}]}]


def encoded(answerer, files):
    paths = ([path for found, path in files if found == kind] for kind in ("image", "video"))
    return answerer.encode(question_about("What is this?", *paths))


@pytest.mark.parametrize("release", ["current", "oldest"])
def test_exports_give_the_training_logits_without_our_package(runs, exports, prompts, tmp_path, release):
    if release == "oldest" and not OLDEST.is_dir():
        pytest.skip("transformers 5.17 is not installed beside this environment")
    asked = {name: prompts[name != "mlp"] for name in runs}
    cases = {
        name: {"folder": str(folder), "remote": name != "mlp", "conversations": list(map(messages_of, asked[name]))}
        for name, folder in exports.items()
    }
    (file := tmp_path / "cases").write_text(json.dumps(cases))
    path = OLDEST if release == "oldest" else ""
    run(
        sys.executable,
        "-P",
        Path(__file__).with_name("outsider.py"),
        file,
        PYTHONPATH=path,
        HF_MODULES_CACHE=tmp_path / "code",
        fresh=True,
    )
    found = load_file(f"{file}.safetensors")
    with safe_open(f"{file}.safetensors", "pt") as stored:
        facts = json.loads(stored.metadata()["facts"])
    assert facts["version"] == ("5.17.0" if release == "oldest" else transformers.__version__)

    for name, source in runs.items():
        answerer = Answerer(ModelSource(str(source)), device="cpu")
        training = PackedModel(ModelSource(str(source)).load(), answerer.preprocessing.pixels)
        for number, files in enumerate(asked[name]):
            sample = encoded(answerer, files)
            expected = training.vlm.lm_head(training.hidden_states(pack([sample], answerer.encoder)))[
                : len(sample.input_ids)
            ]
            torch.testing.assert_close(
                found[f"{name} {number}"], expected, msg=lambda m, at=(name, files): f"{at}: {m}"
            )
            torch.testing.assert_close(found[f"{name} {number} pipeline"], expected[-1])
            assert facts[name]["answers"][number].strip() == answerer.answer([sample], 4)[0]
    assert facts["mlp"]["class"] == "Qwen3VLForConditionalGeneration"
    for name in ("ttr", "custom"):
        assert facts[name]["base"] == "Merger" and "trust_remote_code=True" in facts[name]["stock"]
    assert ModelSource(f"{file}-ttr").pixels == ModelSource(str(runs["ttr"])).pixels  # saved again by transformers


def test_an_export_on_the_hub_demands_only_what_transformers_models_need():
    """There transformers checks the imports of every file in advance, also of those that never run."""
    allowed = {"torch", "torchvision", "transformers", "numpy", "PIL", *sys.stdlib_module_names}
    demanded = {file.name: set(get_imports(file)) - allowed for file in (ROOT / "vlm_merger/model").glob("*.py")}
    assert "ttr_triton.py" in demanded and not any(demanded.values()), demanded


def test_the_stock_processor_gives_our_video_tensors(exports, media):
    processor, answerer = (
        transformers.AutoProcessor.from_pretrained(exports["mlp"]),
        Answerer(ModelSource(str(exports["mlp"]))),
    )
    frames, metadata = load_video(str(media / "clip.mp4"), backend="pyav")
    text = processor.apply_chat_template(messages_of([("video", "clip")]), add_generation_prompt=True)
    inputs = processor(text=text, videos=[frames], video_metadata=[metadata], return_tensors="pt")
    expected = answerer.preprocessing.model_inputs([encoded(answerer, [("video", media / "clip.mp4")])])
    torch.testing.assert_close(dict(inputs), expected)


def test_what_the_folders_hold(exports):
    files = {name: {path.name for path in folder.iterdir()} for name, folder in exports.items()}
    assert {"README.md", "chat_template.jinja", "tokenizer.json", "video_preprocessor_config.json"} <= files[
        "mlp"
    ] & files["ttr"]
    assert (
        not any(name.endswith(".py") for name in files["mlp"])
        and "auto_map" not in (exports["mlp"] / "config.json").read_text()
    )
    card = (exports["ttr"] / "README.md").read_text()
    assert "trust_remote_code=True" in card and "| mergers, llm | 4 of 4 |" in card and "20,000 pixels" in card
    assert "lm_head.weight" in load_file(exports["mlp"] / "model.safetensors")
    assert "lm_head.weight" not in load_file(exports["ttr"] / "model.safetensors")


def test_the_stock_class_fails_even_when_handed_our_config(exports):
    with pytest.raises(RuntimeError, match="mismatch"):
        config = ModelSource(str(exports["ttr"])).config
        transformers.Qwen3VLForConditionalGeneration.from_pretrained(exports["ttr"], config=config)


def test_a_carried_compressor_runs_only_when_trusted(exports, monkeypatch):
    kind = json.loads((exports["custom"] / "config.json").read_text())["merger"]["kind"]
    monkeypatch.delitem(COMPRESSORS, kind)
    with pytest.raises(ValueError, match="--trust-remote-code"):
        cli("ask", exports["custom"], "Hello")
    cli("ask", exports["custom"], "Hello", "--trust-remote-code", "--max-new-tokens", 1)
    assert kind in COMPRESSORS


@pytest.mark.parametrize("command", ["assemble", "compare"])
def test_every_command_that_advises_trust_takes_it(exports, mixed, tmp_path, monkeypatch, command):
    monkeypatch.delitem(COMPRESSORS, json.loads((exports["custom"] / "config.json").read_text())["merger"]["kind"])
    options = {"assemble": ["--vision"], "compare": ["--data", mixed, "--max-new-tokens", 1]}[command]
    with pytest.raises(ValueError, match="--trust-remote-code"):
        cli(command, *options, exports["custom"], "--out", tmp_path / "out")
    cli(command, *options, exports["custom"], "--out", tmp_path / "out", "--trust-remote-code")


@pytest.mark.parametrize(
    "code, message",
    [
        ("from vlm_merger import ridge_compress", "must stand alone"),
        ("class Other: ...", "defines no Mine"),
        ("def (", "line 1"),
    ],
)
def test_a_compressor_that_cannot_be_carried_is_refused(stock, tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(ValueError, match=message):
        assemble(stock, tmp_path / "out", merger=f"{tmp_path / 'mine.py'}:Mine")


def test_messages_for_qwen_vl_utils_work_at_3x3(exports, media):
    """As docs/exports.md shows."""
    processor = transformers.AutoProcessor.from_pretrained(exports["ttr"], trust_remote_code=True)
    messages = messages_of([("image", f"file://{media / 'b.png'}")])
    messages[0]["content"][0] |= {"min_pixels": 1024, "max_pixels": 20_000}
    messages[0]["content"].insert(
        1, {"type": "video", "video": [str(media / "c.png")] * 4, "max_pixels": 140_000, "min_pixels": 1024}
    )
    images, videos, options = process_vision_info(messages, True, True, image_patch_size=24)
    frames, metadata = zip(*videos, strict=True)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=text,
        images=images,
        videos=list(frames),
        video_metadata=list(metadata),
        do_resize=False,
        return_tensors="pt",
        **options,
    )
    assert inputs["image_grid_thw"].tolist() == [[1, 9, 6]]
    assert ModelSource(str(exports["ttr"])).load()(**inputs).logits.isfinite().all()


def test_the_processor_counts_tokens_in_advance(exports, media):
    processor = transformers.AutoProcessor.from_pretrained(exports["ttr"], trust_remote_code=True)
    inputs = processor.image_processor([Image.open(media / "c.png")], return_tensors="pt")
    (tokens,) = ModelSource(str(exports["ttr"])).load().model.get_image_features(**inputs).pooler_output
    assert processor._get_num_multimodal_tokens(image_sizes=[(90, 200)]).num_image_tokens == [len(tokens)]


def write_authors_layout(stock, folder, variant):
    """Built by hand from a stock checkpoint. Returns the main merger's tensors."""
    shutil.copytree(stock, folder)
    config = json.loads((stock / "config.json").read_text())
    rope = config["text_config"].pop("rope_parameters")
    config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    del config["vision_config"]["rope_parameters"]
    config["vision_config"] |= {"model_type": "qwen3_vl", "spatial_merge_size": 3, "vision_merger_variant": variant}
    config["vision_config"] |= {"merger_ttr_ridge_floor": 0.02, "merger_ttr_ridge_init": 0.1}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: tensor for name, tensor in load_file(stock / "model.safetensors").items() if "merger" not in name}
    for place in ["deepstack_merger_list.0", "deepstack_merger_list.1", "deepstack_merger_list.2", "merger"]:
        span = 64 if place == "merger" else 576
        shapes = {"input_norm.weight": [span], "input_norm.bias": [span], "value_weight": [64], "ridge_rho": [64]}
        shapes |= {"norm.weight": [64], "norm.bias": [64]} | (
            {"value_conv_weight": [64, 1, 3, 3]} if variant == "ttr_conv" else {}
        )
        shapes |= {
            f"linear_fc{n}.{part}": shape for n in (1, 2) for part, shape in [("weight", [64, 64]), ("bias", [64])]
        }
        weights |= {f"model.visual.{place}.{name}": torch.randn(shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights, config


@pytest.mark.parametrize("variant", ["ttr", "ttr_conv"])
def test_the_authors_layout_both_ways(stock, media, tmp_path, variant):
    weights, config = write_authors_layout(stock, tmp_path / "theirs", variant)
    cli("export", tmp_path / "theirs", "--out", tmp_path / "ours")
    answerer = Answerer(ModelSource(str(tmp_path / "ours")), device="cpu")
    compressor = answerer.model.model.visual.deepstack_merger_list[1].compressor
    assert torch.equal(compressor.ridge_rho, weights["model.visual.deepstack_merger_list.1.ridge_rho"])
    assert compressor.ridge_floor == 0.02 and answerer.model.config.text_config.rope_parameters["rope_theta"] == 5e6
    assert (
        answerer.model(**answerer.preprocessing.model_inputs([encoded(answerer, [("image", media / "a.png")])]))
        .logits.isfinite()
        .all()
    )

    cli("export", tmp_path / "ours", "--layout", "authors", "--out", tmp_path / "back")
    torch.testing.assert_close(load_file(tmp_path / "back/model.safetensors"), weights, rtol=0, atol=0)
    back = json.loads((tmp_path / "back/config.json").read_text())
    assert back["model_type"] == "qwen3_vl"
    for part in ("vision_config", "text_config"):
        assert config[part].items() <= back[part].items()


@pytest.mark.parametrize("name", ["custom", "shrunk"])
def test_the_authors_layout_refuses_what_it_cannot_hold(exports, tmp_path, name):
    with pytest.raises(ValueError, match="holds only"):
        cli("export", exports[name], "--layout", "authors", "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_export_overwrites_nothing_and_uploads_only_on_request(trained, tmp_path, monkeypatch):
    calls = []
    hub = SimpleNamespace(
        create_repo=lambda name, **options: calls.append(options) or SimpleNamespace(repo_id=name),
        upload_folder=lambda **options: calls.append(options),
    )
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: hub)
    cli("export", trained / "checkpoint-2", "--out", tmp_path / "mid")
    assert not calls and "| 2 of 4 |" in (tmp_path / "mid/README.md").read_text()
    with pytest.raises(ValueError, match="already exists"):
        cli("export", trained, "--out", tmp_path / "mid")
    cli("export", trained, "--out", tmp_path / "end", "--push-to-hub", "some/model")
    assert calls == [{"private": True, "exist_ok": True}, {"repo_id": "some/model", "folder_path": tmp_path / "end"}]


def test_a_run_follows_its_moved_model_and_notices_a_changed_one(stock, settings, tmp_path):
    assemble(stock, tmp_path / "a/model")
    train("stage1", [*settings, f"model={tmp_path / 'a/model'}", f"out={tmp_path / 'a/run'}", "steps=1"])
    (tmp_path / "a").rename(moved := tmp_path / "b")
    cli("export", moved / "run", "--out", tmp_path / "export")
    for assembly, message in [
        ({"size": 2}, "with ttr_conv 3×3, but .* now has ttr_conv 2×2"),
        ({"seed": 1}, "weights differ"),
    ]:
        shutil.rmtree(moved / "model")
        assemble(stock, moved / "model", **assembly)
        with pytest.raises(ValueError, match=message):
            ModelSource(str(moved / "run")).load()
