"""Fewer visual tokens for a vision-language model: train and compare its merger. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlm_merger.model.errors import UserError

if TYPE_CHECKING:
    from vlm_merger.api.asking import load
    from vlm_merger.api.budgeting import budget
    from vlm_merger.api.data import prepare
    from vlm_merger.api.judging import compare, evaluate, retrofit, sweep
    from vlm_merger.api.making import assemble, export, train
    from vlm_merger.model.compressors import build_compressor
    from vlm_merger.model.ridge import ridge_compress


__version__ = "0.1.0"
__all__ = [
    "UserError", "assemble", "budget", "build_compressor", "compare", "evaluate", "export", "load", "prepare",
    "retrofit", "ridge_compress", "sweep", "train",
]  # fmt: skip
# Imported on first use, so that the package and the command line start without torch.
_HOMES = {
    "load": "api.asking",
    "budget": "api.budgeting",
    "prepare": "api.data",
    **dict.fromkeys(["compare", "evaluate", "retrofit", "sweep"], "api.judging"),
    **dict.fromkeys(["assemble", "export", "train"], "api.making"),
    "build_compressor": "model.compressors",
    "ridge_compress": "model.ridge",
}


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
