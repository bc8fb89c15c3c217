"""Loading a model fetches and runs no code that the user did not choose.

Left alone, transformers swaps layers for kernels from the hub whenever a model on a GPU changes between `train()` and
`eval()`. A config.json can ask for more of them.
"""

from typing import Any

# For every call of `from_pretrained`. Packages that the user installed, such as flash-linear-attention, are still used.
LOAD_OPTIONS = {"use_kernels": False, "use_safetensors": True}
# Each can name a kernel on the hub, a pickle, or a model's own code.
UNSAFE_KEYS = (
    "attn_implementation",
    "_attn_implementation",
    "experts_implementation",
    "_experts_implementation",
    "quantization_config",
    "transformers_weights",
    "auto_map",
)


def without_code(config: dict[str, Any]) -> dict[str, Any]:
    """The content of a config.json, without the unsafe keys at any depth."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in UNSAFE_KEYS
    }
