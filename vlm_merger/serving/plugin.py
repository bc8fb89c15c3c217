"""What vLLM calls, in each of its processes, through the entry point."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from vlm_merger.families import IN_VLLM
from vlm_merger.model.smolvlm import SmolConfig
from vlm_merger.model.vlm import VLM, stock_base
from vlm_merger.serving.frames import sample_as_trained


def model_classes() -> Iterator[type[VLM]]:
    """transformers' side of each family that this installation has."""
    for name in IN_VLLM:
        try:
            modeling = import_module(f"vlm_merger.families.{name}.modeling")
        except ImportError as error:
            if not str(error.name).startswith("transformers."):
                raise
        else:
            classes = (found for found in vars(modeling).values() if isinstance(found, type))
            yield next(kind for kind in classes if issubclass(kind, VLM) and kind.__module__ == modeling.__name__)


def stock_architecture(architecture: str) -> str:
    return next(stock_base(kind).__name__ for kind in model_classes() if kind.__name__ == architecture)


class LikeStock(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        """vLLM sets up caches and kernels by an architecture's name, and builds the first of those listed."""
        ours = model_config.architecture
        model_config._architecture = stock = stock_architecture(ours)
        model_config.hf_config.architectures = [ours, stock]
        model_config.model_arch_config = model_config.get_model_arch_config()
        MODELS_CONFIG_MAP.get(stock, VerifyAndUpdateConfig).verify_and_update_model_config(model_config)
        sample_as_trained(model_config)


def register() -> None:
    """Stock models are left as they are. An export's own code is not run, so it needs no trust."""
    for kind in model_classes():
        if stock_base(kind).__name__ in ModelRegistry.get_supported_archs():
            module = "smolvlm" if issubclass(kind.config_class, SmolConfig) else "qwen"
            AutoConfig.register(kind.config_class.model_type, kind.config_class, exist_ok=True)
            ModelRegistry.register_model(kind.__name__, f"{__package__}.{module}:{kind.__name__}")
            MODELS_CONFIG_MAP[kind.__name__] = LikeStock
