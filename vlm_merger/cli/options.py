"""Options that several commands share. Nothing heavy is imported until a command runs."""

import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from vlm_merger.api.arguments import Dtype
from vlm_merger.api.arguments import caps_of as caps_of
from vlm_merger.api.arguments import given as given
from vlm_merger.api.results import Shown
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import out as terminal

if TYPE_CHECKING:
    from vlm_merger.checkpoints.loading import ModelSource

SplitName = Literal["train", "held_out"]
DEFAULT_GPU, DEFAULT_GPUS = "H100", 8

ModelArgument = Annotated[str, Argument(help="A model's folder, a run, a checkpoint or a hub id.")]
OutFolder = Annotated[Path, Option("--out", help="The folder to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the custom compressor that the model carries.")]
DtypeOption = Annotated[Dtype | None, Option(help="The default is the model's own, or float32 on a CPU without bf16.")]
MediaRoot = Annotated[str | None, Option(help="Where the media are now, if they have moved.")]
MinPixels = Annotated[int | None, Option(min=1, help="Smaller pictures are enlarged.")]
MaxPixels = Annotated[int | None, Option(min=1, help="Larger pictures are shrunk; for SmolVLM, to fewer tiles.")]
Size = Annotated[int | None, Option(help="An elastic model's block size.")]
VideoSize = Annotated[int | None, Option(help="Another block size for videos.")]
AnswerLimit = Annotated[int | None, Option(min=1, help="The longest answer. By default it follows the references.")]
BatchSize = Annotated[int, Option(min=1, help="Questions that are answered together.")]
RanksOption = Annotated[int | None, Option(min=1, help="Processes on this node. The default is one for each GPU.")]
PicturesOption = Annotated[bool, Option(help="Embed small copies of the examples' pictures in the report.")]
DryRunOption = Annotated[bool, Option("--dry-run", help="Only estimate hours, memory, downloads and disk.")]
Gpu = Annotated[str | None, Option(help=f"The kind of GPU, for --dry-run. The default is {DEFAULT_GPU}.")]
Gpus = Annotated[int | None, Option(min=1, help=f"The number of GPUs, for --dry-run. The default is {DEFAULT_GPUS}.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Fps = Annotated[float | None, Option(help="The frames read of each second of a video. The default is the model's.")]
SkipRepeats = Annotated[bool, Option("--skip-repeats", help="Compute flat and unchanged parts of media only once.")]
Boldness = Annotated[int | None, Option(help="How boldly repeats are skipped: 1 is careful, 2 usual and 3 bold.")]
MaxFrames = Annotated[int | None, Option(min=1, help="The most frames read of a video.")]


def open_model(name: str, trust_remote_code: bool = False, size: int | None = None) -> "ModelSource":
    from vlm_merger.checkpoints.loading import ModelSource

    return ModelSource(name, trust_remote_code, size)


def planned_gpus(gpu: str | None, gpus: int | None) -> tuple[str, int]:
    return gpu or DEFAULT_GPU, gpus or DEFAULT_GPUS


def print_estimate(estimate: Any, describe: Callable[[Any], str], as_json: bool) -> None:
    if as_json:
        print_json(estimate)
    else:
        terminal.print(describe(estimate))


def show(result: Shown) -> None:
    for part in result.parts():
        terminal.print(part)


def require_dry_run(dry_run: bool, **options: object) -> None:
    for name, value in options.items():
        if value and not dry_run:
            raise UserError(f"--{name} goes with --dry-run.")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def require_own_processes(gpus: int | None, command: list[str]) -> None:
    if gpus not in (None, int(os.environ.get("WORLD_SIZE", 1))):
        advice = f"To train on {gpus}, run: NPROC={gpus} {shlex.join(['train/launch.sh', *command])}"
        raise UserError(f"--gpus starts no processes: it is for --dry-run. {advice}")
