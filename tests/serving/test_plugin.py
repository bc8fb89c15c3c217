"""What can be checked without vLLM."""

import sys

from tests.helpers import ROOT, run

# In vLLM's environment the plugin is installed without its dependencies.
WITHOUT_DEPENDENCIES = """
import ast, importlib, pathlib, sys
for name in ("deepspeed", "peft", "pyarrow", "av", "accelerate", "matplotlib", "pillow_heif", "rapidfuzz", "num2words"):
    sys.modules[name] = None
from vlm_merger.families import IN_VLLM
needed = {f"vlm_merger.families.{name}.modeling" for name in IN_VLLM}
for file in pathlib.Path(sys.argv[1]).glob("*.py"):
    needed |= {node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)}
needed = {name for name in needed if name.startswith("vlm_merger") and ".serving" not in name}
print(len([importlib.import_module(name) for name in {*needed, "vlm_merger.checkpoints.custom"}]))
"""


def test_the_plugin_needs_nothing_of_training():
    assert int(run(sys.executable, "-c", WITHOUT_DEPENDENCIES, ROOT / "vlm_merger/serving").stdout) > 15
