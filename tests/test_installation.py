"""The package as a user installs and runs it."""

import json
import sys

from tests.helpers import ROOT, run


def test_help_imports_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", "-m", "vlm_merger", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (
        "assemble" in done.stdout
        and "typer" in imported
        and not imported & {"torch", "transformers", "numpy", "pyarrow"}
    )


def test_a_mistake_gives_one_message(tmp_path):
    done = run(
        sys.executable, "-m", "vlm_merger", "data", "prepare", "[red]a.json", "--out", "out", check=False, cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (1, "Error: [red]a.json does not exist.\n")


def test_the_wheel_runs_the_tiny_demo_offline(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source distribution
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    installed = {"cwd": tmp_path, "PYTHONPATH": tmp_path / "site"}
    where = run(sys.executable, "-c", "from vlm_merger.settings import CONFIGS; print(CONFIGS)", **installed).stdout
    assert where.strip() == str(tmp_path / "site/vlm_merger/configs")

    done = run(tmp_path / "site/bin/vlm-merger", "demo", "--tiny", "--out", "demo", **installed)
    result = json.loads((tmp_path / "demo/eval.json").read_text())
    assert result["sources"].keys() == {"words", "charts", "pairs", "videos"} and "−55.6%" in done.stdout
    assert result["accuracy"] > result["blind_accuracy"] + 0.1
    assert (tmp_path / "demo/export/modeling.py").exists()
