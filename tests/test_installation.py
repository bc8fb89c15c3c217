"""The package as a user installs and runs it."""

import ast
import json
import re
import sys
import tomllib
from itertools import chain

import pytest
from typer.main import get_command

import vlm_merger
from tests.helpers import ROOT, cli, run
from vlm_merger.cli.main import app


def test_help_imports_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", "-m", "vlm_merger", "--help", fresh=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "assemble" in done.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pyarrow"}


def commands(command, names=()):
    yield names, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*names, name))


def test_every_command_and_option_is_described_in_full():
    assert cli("--version") == f"vlm-merger {vlm_merger.__version__}\n"
    for names, command in commands(get_command(app)):
        shown = " ".join(cli(*names, "-h").split())
        assert all(parameter.help for parameter in command.params), names
        for inner in getattr(command, "commands", {}).values():
            assert inner.help.splitlines()[0].replace(" ", "") in shown.replace(" ", "")


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    stated = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in stated} | {"PIL", "yaml", "vlm_merger"}
    nodes = [node for file in (ROOT / "vlm_merger").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not {name.partition(".")[0] for name in names} - declared - sys.stdlib_module_names


def test_a_mistake_gives_one_message(tmp_path):
    command = "data", "prepare", "[red]a.json", "--out", "out"
    done = run(sys.executable, "-m", "vlm_merger", *command, check=False, cwd=tmp_path, fresh=True)
    assert (done.returncode, done.stderr) == (1, "Error: [red]a.json does not exist.\n")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Where the wheel is installed. It is built from the source distribution."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, fresh=True)
    options = "--no-deps", "--no-index", "--no-compile", "--target", folder / "site"
    run(sys.executable, "-m", "pip", "install", *options, *folder.glob("*.whl"), fresh=True)
    return folder / "site"


def files_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder) for path in files}


def test_the_wheel_holds_all_code_templates_and_configs(site):
    configs = {"configs" / path for path in files_in(ROOT / "configs")}
    assert files_in(site / "vlm_merger") == files_in(ROOT / "vlm_merger") | configs


def test_the_wheel_runs_the_tiny_demo_offline(site, tmp_path):
    installed = {"cwd": tmp_path, "fresh": True, "PYTHONPATH": site}
    where = run(sys.executable, "-c", "import vlm_merger; print(*vlm_merger.__path__)", **installed).stdout
    assert where.strip() == str(site / "vlm_merger")

    done = run(site / "bin/vlm-merger", "demo", "--tiny", "--out", "demo", **installed)
    result = json.loads((tmp_path / "demo/eval.json").read_text())
    assert result["sources"].keys() == {"words", "charts", "pairs", "videos"} and "−55.6%" in done.stdout
    assert result["accuracy"] > result["blind_accuracy"] + 0.1
    assert (tmp_path / "demo/export/modeling.py").exists()
