"""What can be checked without vLLM."""

import sys

import torch
from transformers import SmolVLMVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionEmbeddings

from tests.helpers import ROOT, run
from vlm_merger.model.smolvlm import with_exact_positions

# In vLLM's environment the plugin is installed without its dependencies.
WITHOUT_DEPENDENCIES = """
import ast, importlib, pathlib, sys
for name in ("deepspeed", "peft", "pyarrow", "av", "accelerate", "matplotlib", "pillow_heif", "rapidfuzz", "num2words"):
    sys.modules[name] = None
from vlm_merger.model.modeling import model_class
from vlm_merger.model.variants import VARIANTS
assert all(model_class(variant).__name__ == variant.own_architecture for variant in VARIANTS)
needed = set()
for file in pathlib.Path(sys.argv[1]).glob("*.py"):
    needed |= {node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)}
needed = {name for name in needed if name.startswith("vlm_merger") and ".serving" not in name}
print(len([importlib.import_module(name) for name in {*needed, "vlm_merger.checkpoints.custom"}]))
"""


def test_the_plugin_needs_nothing_of_training():
    assert int(run(sys.executable, "-c", WITHOUT_DEPENDENCIES, ROOT / "vlm_merger/serving", fresh=True).stdout) > 10


def test_vllm_is_given_the_positions_that_transformers_finds_for_a_tile_of_27():
    embeddings = SmolVLMVisionEmbeddings(SmolVLMVisionConfig(hidden_size=4, image_size=384, patch_size=14))
    tiles = torch.randn(2, 3, 384, 384)
    _, given = with_exact_positions(embeddings, (), {"pixel_values": tiles, "position_ids": None})
    served = embeddings.patch_embedding(tiles).flatten(2).mT + embeddings.position_embedding(given["position_ids"])
    assert served.equal(embeddings(tiles, torch.ones(2, 27, 27, dtype=torch.bool)))
