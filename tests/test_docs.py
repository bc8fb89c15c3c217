"""Runs the manual's commands and Python: each page in order, in a fresh folder, on tiny stand-ins."""

import json
import re
import shlex
import shutil
import sys
import tomllib
from importlib.util import find_spec
from itertools import dropwhile

import pytest
from typer.main import get_command

import vlm_merger
from tests.helpers import ROOT, cli, noise, run, write_clip, write_rows
from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.cli.main import app

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE_SUFFIXES = (".py", ".yaml", ".sh", ".jinja")
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN = "Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen3-VL-2B-Instruct", "Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-1.7B"

SCRIPTS = {
    "train/stage1.sh": "vlm-merger train stage1",
    "train/stage2.sh": "vlm-merger train stage2",
    "train/launch.sh lm": "vlm-merger lm train",
}
# These install, download, or start other programs. All but the first line's have tests of their own.
NOT_RUN = re.compile(
    r"pip |source |hf |python -m benchmarks|vllm "
    r"|make |data_prep/|python data_prep/|eval/paper.sh|lmms-eval |lm_eval |transformers serve|.* --tasks "
    r"|vlm-merger (doctor|fetch|study study/tiny|(ask|eval) http|compare .*(=logs/|paper.json|served.json))"
)
SHORT_STAGE = "steps=1 batch_size=2 workers=0 dtype=float32"
TINY_LM = "model.layers=1 model.width=32 model.mlp_width=32 model.heads=2 batch_size=2 dtype=float32"
# A later option replaces an earlier one.
SHORTENED = {
    r"study study/|study my.yaml": "--dry-run",
    r"train ": SHORT_STAGE,
    r"retrofit ": "--max-new-tokens 2 --max-pixels 4096 epochs=1 workers=0",
    r"sweep ": "--max-new-tokens 2 --max-pixels 16384",
    r"eval Hug": "--max-new-tokens 2 --max-pixels 4096",
    r"ask |eval |compare .*--data|data answer ": "--max-new-tokens 2",
    r"data synth ": "--rows 10",
    r"lm (train|prepare) lm/345m": f"{TINY_LM} data=books/ tokenizer=null length=128 steps=1",
    r"lm train ": "data=books/ steps=1 batch_size=2",
    r"lm eval ": "--lengths 256 --samples 1",
}
# What a page takes from an earlier one, and the fixture that stands in for it.
GIVEN = {
    "comparing.md": {"runs/model": "model", "runs/mlp": "teacher", "runs/ttr": "talkative"},
    "data.md": {"runs/model": "model"},
    "evaluation.md": {"runs/export": "model"},
    "exports.md": {"runs/stage2": "trained"},
    "inspecting.md": {"runs/export": "model"},
    "training.md": {"runs/model": "model"},
}
LOADED = """
from transformers import AutoProcessor
processor = AutoProcessor.from_pretrained("runs/export", trust_remote_code=True)
messages = [{"role": "user", "content": [{"type": "image", "image": "photo.jpg"}]}]
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def shell_commands(block):
    """Each as a list of words, once a shell has gone through the variables and loops. Nothing is run."""
    script = ['say() { printf "%q " "$@"; echo; }', "set -eu"]
    for line in block.replace("\\\n", " ").splitlines():
        line = re.sub(r"(^| +)#.*", "", line).strip()
        is_the_shells = not line or re.fullmatch(r"for .*; do|done|\w+=\(.*\)", line)
        script += [line] if is_the_shells else [f"say {command}" for command in line.split(" && ")]
    return [shlex.split(line) for line in run("bash", "-fc", "\n".join(script), LC_ALL="C.UTF-8").stdout.splitlines()]


def without_variables(words):
    return list(dropwhile(re.compile(r"[A-Z_]+=").match, words))


def commands(block):
    for words in shell_commands(block):
        command = shlex.join(without_variables(words))
        for script, meaning in SCRIPTS.items():
            command = command.replace(script, meaning)
        if not NOT_RUN.match(command):
            program, rest = command.split(" ", 1)
            assert program == "vlm-merger", f"Say in this test how to run: {command}"
            more = next((more for start, more in SHORTENED.items() if re.match(start, rest)), "")
            yield shlex.split(rest if "--dry-run" in rest else f"{rest} {more}")


def has_something_to_run(page):
    return blocks(page, "python") or any(next(commands(block), None) for block in blocks(page, "sh"))


@pytest.fixture(scope="module")
def home(teacher, tmp_path_factory):
    """What the reader has: models under their hub names, pictures, rows and text."""
    folder = tmp_path_factory.mktemp("home")
    write_random_model(folder / SMOL, "idefics3")
    for name in QWEN:
        shutil.copytree(teacher, folder / name)
    (folder / "photos").mkdir()
    for seed, name in enumerate(["photo.jpg", "a.jpg", "b.jpg", *(f"photos/{n}.jpg" for n in range(10))]):
        noise(64, 48, seed).save(folder / name)
    write_clip(folder / "clip.mp4", frames=10, width=64)
    asked = [{"image": f"photos/{n}.jpg", "question": "What is this?"} for n in range(10)]
    write_rows(folder / "prompts.jsonl", asked)
    write_rows(folder / "rows.jsonl", [row | {"answer": "A cat."} for row in asked])
    (folder / "books").mkdir()
    (folder / "books/cats.txt").write_text("A red cat sat on the mat. " * 2000)
    for name in ("stage1", "stage2", "mine", "chartqa"):
        cli("data", "prepare", folder / "rows.jsonl", "--held-out", 2, "--workers", 1, "--out", folder / "data" / name)
    (folder / "pool.py").write_text(blocks(PAGES["custom-compressors.md"], "python")[0])
    return folder


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if has_something_to_run(page)])
def test_a_page_can_be_followed(name, home, tmp_path, monkeypatch, request):
    page = PAGES[name]
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for place, fixture in GIVEN.get(name, {}).items():
        shutil.copytree(request.getfixturevalue(fixture), place)
    if name in ("data.md", "python.md"):
        shutil.rmtree("data/mine")
    stage = (ROOT / "configs/stage1.yaml").read_text().replace("runs/stage1", "runs/mine")
    (tmp_path / "my.yaml").write_text(blocks(page, "yaml")[0] if name == "comparing.md" else stage)

    for block in blocks(page, "sh"):
        for command in commands(block):
            print(command)
            cli(*command)
    if name == "README.md":
        report = json.loads((tmp_path / "runs/report/results.json").read_text())
        assert [(arm["name"], arm["merger"]) for arm in report["arms"]] == [("ttr", "ttr_conv 3×3"), ("mlp", "mlp 2×2")]
        assert report["baseline"] == "mlp"
    code = "".join(blocks(page, "python"))
    if "processor" in code or "pipeline" in code:  # an export's own classes must not meet ours
        run(sys.executable, "-c", LOADED * (name == "elastic.md") + code, HF_MODULES_CACHE=tmp_path / "modules")
    else:
        exec(code, {})


def faults_of(words):
    """What a command names, and the project does not have."""
    program, *rest = without_variables(words) or [""]
    if program == "vlm-merger":
        command = get_command(app)
        while rest and rest[0].isalpha() and hasattr(command, "commands"):
            if rest[0] not in command.commands:
                return [rest[0]]
            command, rest = command.commands[rest[0]], rest[1:]
        flags = {"--help"} | {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        return [word for word in rest if word.startswith("--") and word.partition("=")[0] not in flags]
    if program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
        return [word for word in rest if "=" not in word and word not in targets]
    if program == "pip":
        extras = PROJECT["project"]["optional-dependencies"]
        return [word for word in rest if word.startswith(".[") and set(word[2:-1].split(",")) - extras.keys()]
    if program == "python" and rest[:1] == ["-m"]:
        return [] if find_spec(rest[1]) else [rest[1]]
    return []


def missing_files(words):
    own = re.compile(r"(benchmarks|configs|data_prep|docs|eval|tests|train|vlm_merger|\.ci)/[\w./-]*")
    return [word for word in words if own.fullmatch(word) and not (ROOT / word).exists()]


@pytest.mark.parametrize("name", PAGES)
def test_what_a_page_names_is_there(name):
    """Also in the commands that cannot run here, and in those of the prose."""
    named = [words for block in blocks(PAGES[name], "sh") for words in shell_commands(block)]
    spans = re.findall(r"`([^`\n]+)`", prose_of(PAGES[name]))
    named += [re.sub(r"\"[^\"]*\"|'", "", span).split() for span in spans]
    assert [fault for words in named for fault in faults_of(words) + missing_files(words)] == []


@pytest.mark.parametrize(
    "command",
    ["vlm-merger trian", "A=1 vlm-merger data prepare --otu x", "make tests", "python -m benchmarks.gone",
     "pip install .[evals]", "train/stage3.sh"],
)  # fmt: skip
def test_a_slip_in_a_page_would_be_found(command):
    assert len(faults_of(command.split()) + missing_files(command.split())) == 1


def test_the_layers_are_those_that_the_linter_holds():
    rows = re.findall(r"^\| (`\w+/`.*?) \|", PAGES["development.md"].read_text(), re.M)
    listed = [" | ".join(re.findall(r"\w+", row)) for row in rows]
    assert listed == PROJECT["tool"]["importlinter"]["contracts"][0]["layers"]


def test_the_way_from_a_file_to_a_loss_names_real_modules():
    modules = re.findall(r"[\w/]+\.py", blocks(PAGES["development.md"], "text")[0])
    assert modules
    assert missing_files(f"vlm_merger/{module}" for module in modules) == []


def test_the_example_rows_are_usable(tmp_path):
    for seed, name in enumerate(["kettle.jpg", "a.jpg", "b.jpg"]):
        noise(seed=seed).save(tmp_path / name)
    (tmp_path / "rows.jsonl").write_text(blocks(PAGES["data.md"], "json")[0])
    assert vlm_merger.prepare(tmp_path / "rows.jsonl", tmp_path / "data", workers=1).kept == 2


@pytest.mark.parametrize("name", PAGES)
def test_a_page_opens_with_its_purpose_and_a_command(name):
    title, purpose, example = PAGES[name].read_text().split("\n\n")[:3]
    assert title.startswith("# ")
    assert purpose.endswith((".", ":"))
    assert example.startswith(("```sh", "```python"))


def test_the_pages_that_the_code_cites_are_there():
    folders = ("vlm_merger", "configs", "data_prep", "train", "benchmarks")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in SOURCE_SUFFIXES]
    cited = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert cited
    assert missing_files(cited) == []


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    prose = prose_of(page)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
