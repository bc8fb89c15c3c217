"""Options that several commands share. Nothing heavy is imported until a command runs."""

import json
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    import torch

    from vlm_merger.checkpoints.loading import ModelSource


class Precision(StrEnum):
    bfloat16 = "bfloat16"
    float32 = "float32"


class SplitName(StrEnum):
    train = "train"
    held_out = "held_out"


Model = Annotated[str, Argument(help="A model's folder, a run, a checkpoint or a hub id.")]
OutFolder = Annotated[Path, Option("--out", help="The folder to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the custom compressor that the model carries.")]
Dtype = Annotated[Precision | None, Option(help="The default is the model's own.")]
MediaRoot = Annotated[str | None, Option(help="Where the media are now, if they have moved.")]
MinPixels = Annotated[int | None, Option(min=1, help="Smaller pictures are enlarged.")]
MaxPixels = Annotated[int | None, Option(min=1, help="Larger pictures are shrunk; for SmolVLM, to fewer tiles.")]
Size = Annotated[int | None, Option(help="An elastic model's block size.")]
VideoSize = Annotated[int | None, Option(help="Another block size for videos.")]
AnswerLimit = Annotated[int | None, Option(min=1, help="The longest answer. By default it follows the references.")]
MaxFrames = Annotated[int | None, Option(min=1, help="The most frames read of a video.")]


def given(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def open_model(name: str, trust_remote_code: bool = False, size: int | None = None) -> "ModelSource":
    from vlm_merger.checkpoints.loading import ModelSource

    return ModelSource(name, trust_remote_code, size)


def torch_dtype(precision: Precision | None) -> "torch.dtype | None":
    import torch

    return getattr(torch, precision) if precision else None


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def with_home_expanded(command: Callable[..., None]) -> Callable[..., None]:
    """A shell leaves the ~ of --out=~/x as it is."""

    @wraps(command)
    def run(**options: Any) -> None:
        command(**{key: value.expanduser() if isinstance(value, Path) else value for key, value in options.items()})

    return run
