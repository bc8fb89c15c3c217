"""Train and compare the visual token merger of a vision-language model."""

import sys
from importlib import import_module
from typing import Any

from vlm_merger.errors import UserError
from vlm_merger.moved import OldModules

sys.meta_path.append(OldModules())

# Imported on first use, so that the command line starts without torch.
_HOMES = {"ridge_compress": "vlm_merger.model.ridge", "build_compressor": "vlm_merger.model.compressors"}
__all__ = ["UserError", "build_compressor", "ridge_compress"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
