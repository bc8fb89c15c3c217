"""From what Python users pass to what the schemas take."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from vlm_merger.model.errors import UserError

if TYPE_CHECKING:
    import torch

PathArgument = str | os.PathLike[str]
Dtype = Literal["bfloat16", "float32"]


def given(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def plain(value: Any) -> Any:
    """With paths as text, at any depth."""
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


def path_of(place: PathArgument) -> Path:
    return Path(place).expanduser()


def several(items: Any) -> list[Any]:
    """One path or picture is as good as a list of one."""
    return [items] if isinstance(items, str | os.PathLike) or not hasattr(items, "__iter__") else list(items)


def require_positive(**counts: int | None) -> None:
    for name, count in given(**counts).items():
        if count < 1:
            raise UserError(f"{name} must be at least 1, and is {count}.")


def caps_of(
    max_pixels: int | None, max_frames: int | None, fps: float | None, boldness: int | None = None
) -> dict[str, Any]:
    """Those that were given, as changes to a model's resolution."""
    require_positive(max_pixels=max_pixels, max_frames=max_frames)
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"fps must be a number above 0, and is {fps}.")
    return given(max_pixels=max_pixels, max_frames=max_frames, fps=fps, boldness=boldness)


def torch_dtype(name: "str | torch.dtype | None") -> "torch.dtype | None":
    import torch

    if name is None:
        return None
    key = str(name).removeprefix("torch.")
    if key not in get_args(Dtype):
        raise UserError(f"dtype must be bfloat16 or float32, and not {name}.")
    return getattr(torch, key)
