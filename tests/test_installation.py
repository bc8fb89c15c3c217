"""The package as a user installs and runs it."""

import ast
import json
import re
import sys
import tomllib
from itertools import chain

from typer.main import get_command

import vlm_merger
from tests.helpers import ROOT, cli, run
from vlm_merger.cli.main import app


def test_help_imports_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", "-m", "vlm_merger", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (
        "assemble" in done.stdout
        and "typer" in imported
        and not imported & {"torch", "transformers", "numpy", "pyarrow"}
    )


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
    done = run(
        sys.executable, "-m", "vlm_merger", "data", "prepare", "[red]a.json", "--out", "out", check=False, cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (1, "Error: [red]a.json does not exist.\n")


def test_the_wheel_runs_the_tiny_demo_offline(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source distribution
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    installed = {"cwd": tmp_path, "PYTHONPATH": tmp_path / "site"}
    where = run(
        sys.executable, "-c", "from vlm_merger.support.settings import CONFIGS; print(CONFIGS)", **installed
    ).stdout
    assert where.strip() == str(tmp_path / "site/vlm_merger/configs")

    done = run(tmp_path / "site/bin/vlm-merger", "demo", "--tiny", "--out", "demo", **installed)
    result = json.loads((tmp_path / "demo/eval.json").read_text())
    assert result["sources"].keys() == {"words", "charts", "pairs", "videos"} and "−55.6%" in done.stdout
    assert result["accuracy"] > result["blind_accuracy"] + 0.1
    assert (tmp_path / "demo/export/modeling.py").exists()
