"""What the families share in vLLM: our mergers, inside its own classes."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file
from vllm import ModelRegistry

from vlm_merger.checkpoints import custom
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import MergerSpec
from vlm_merger.serving.plugin import stock_architecture


def merger_spec(vllm_config: Any) -> MergerSpec:
    """Loads the compressor that the export carries, if it is not one of ours."""
    if vllm_config.compilation_config.cudagraph_mm_encoder:
        raise UserError("cudagraph_mm_encoder would leave out this model's mergers. Turn it off.")
    model = vllm_config.model_config
    spec = MergerSpec(**model.hf_config.merger)
    if custom.is_custom(spec.kind):
        folder = Path(cached_file(model.model, custom.FILE_NAME, revision=model.revision)).parent
        custom.register_carried(spec.kind, folder, model.trust_remote_code)
    return spec


def served_class(architecture: str, mixin: type) -> type:
    """Made on demand, since vLLM's class for a family depends on the device, and may not import on another."""
    if not architecture.startswith("Merger"):
        raise AttributeError(architecture)
    stock = ModelRegistry.models[stock_architecture(architecture)].load_model_cls()
    return type(architecture, (mixin, stock), {"__module__": mixin.__module__})
