"""The commands that make models: demo, assemble, train and export."""

import atexit
import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_merger.cli import options as shared
from vlm_merger.cli.options import Dtype, Json, MaxPixels, MinPixels, Model, OutFolder, Trust
from vlm_merger.errors import UserError
from vlm_merger.processes import die_with_launcher
from vlm_merger.terminal import out as terminal

MERGERS = "mlp, ttr, ttr_conv, ttr_multi, mean, attention, ldp, drop, or FILE.py:CLASS."


class Layout(StrEnum):
    auto = "auto"
    authors = "authors"


def demo(
    out: OutFolder, tiny: Annotated[bool, Option("--tiny", help="Offline, with a tiny random model.")] = False
) -> None:
    """Run the whole job on small models and synthetic data."""
    from vlm_merger.demo import run_demo

    run_demo(out, tiny)


def assemble(
    vision: Annotated[str, Option(help="A vision-language model, or SigLIP: a folder or a hub id.")],
    out: OutFolder,
    llm: Annotated[str | None, Option(help="A Qwen3 or Llama-style LM, for a Qwen3-VL or SigLIP tower.")] = None,
    merger: Annotated[str, Option(help=MERGERS)] = "ttr_conv",
    size: Annotated[int, Option(help="A block's side in patches, from 2 to 8.")] = 3,
    sizes: Annotated[str | None, Option(help="Such as 2,3,4: an elastic model, whose default is --size.")] = None,
    projector_width: Annotated[int | None, Option(help="The hidden width. Each merger has a default.")] = None,
    projector_init: Annotated[str | None, Option(help="torch or fan_in. Each merger has a default.")] = None,
    option: Annotated[list[str] | None, Option(help="KEY=VALUE for the compressor, such as ridge_init=0.1.")] = None,
    min_pixels: MinPixels = None,
    max_pixels: MaxPixels = None,
    shrink: Annotated[float | None, Option(help="Divide pictures' sides: 1.5 gives 2×2 the tokens of 3×3.")] = None,
    seed: int = 0,
    trust_remote_code: Trust = False,
    inherit: Annotated[bool, Option("--inherit", help="Start as the source's own mergers, not from noise.")] = False,
) -> None:
    """Join a vision tower, a language model and new mergers into one checkpoint."""
    from vlm_merger.checkpoints import assemble as assembling
    from vlm_merger.settings import override, validate

    settings = shared.given(
        vision=vision, llm=llm, merger=merger, size=size, options=override({}, option or []), shrink=shrink, seed=seed,
        projector_width=projector_width, projector_init=projector_init, min_pixels=min_pixels, max_pixels=max_pixels,
        sizes=sizes, inherit=inherit, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    assembling.assemble(validate(assembling.Assembly, settings, "assemble"), out)
    terminal.print(f"Wrote {out}.")


def train(
    config: Annotated[str, Argument(help="A YAML file, or a shipped config such as stage1.")],
    overrides: Annotated[list[str] | None, Argument(help="key=value, such as steps=100.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate tokens, memory and hours.")] = False,
    gpu: Annotated[str | None, Option(help="The kind of GPU, for --dry-run. The default is H100.")] = None,
    gpus: Annotated[int | None, Option(min=1, help="The number of GPUs, for --dry-run. The default is 8.")] = None,
    as_json: Json = False,
) -> None:
    """Run a training stage. The same command again resumes it."""
    if not dry_run and gpus not in (None, int(os.environ.get("WORLD_SIZE", 1))):
        command = shlex.join(["train/launch.sh", config, *(overrides or [])])
        raise UserError(
            f"--gpus starts no processes: it is for --dry-run. To train on {gpus}, run: NPROC={gpus} {command}"
        )
    die_with_launcher()  # before the slow imports
    from vlm_merger.engine.ranks import leave
    from vlm_merger.training import forecast
    from vlm_merger.training import train as training
    from vlm_merger.training.config import load_config

    stage = load_config(config, overrides or [])
    if not dry_run:
        training.train(stage)
        atexit.register(leave)  # not after an error, where it could wait for the other ranks
        return
    estimate = training.dry_run(stage, gpu or "H100", gpus or 8)
    if as_json:
        shared.print_json(estimate)
    else:
        terminal.print(forecast.describe(estimate))


def export(
    source: Model,
    out: OutFolder,
    dtype: Dtype = None,
    size: Annotated[int | None, Option(help="Fix an elastic model at this block size.")] = None,
    layout: Annotated[Layout, Option(help="`authors` writes the layout of TTR's authors.")] = Layout.auto,
    push_to_hub: Annotated[str | None, Option(help="Also upload to this repository.")] = None,
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
    trust_remote_code: Trust = False,
    base: Annotated[Path | None, Option(help="Where the model that the run began from is now.")] = None,
) -> None:
    """Write a run, a checkpoint or the authors' layout as a Hugging Face folder."""
    from vlm_merger.checkpoints import export as exporting
    from vlm_merger.checkpoints.loading import ModelSource
    from vlm_merger.checkpoints.runs import holds_language_model

    if holds_language_model(source):
        from vlm_merger.language import source as language

        if size or base or layout != Layout.auto:
            raise UserError(f"{source} is a language model, which has no --size, no --base and no other --layout.")
        language.export(language.LanguageSource(source), out, shared.torch_dtype(dtype))
    else:
        model = ModelSource(source, trust_remote_code, size, str(base) if base else None)
        exporting.export(model, out, shared.torch_dtype(dtype), layout.value)  # type: ignore[arg-type]
    terminal.print(f"Wrote {out}.")
    if push_to_hub:
        terminal.print(f"Uploaded to {exporting.upload(out, push_to_hub, private=not public)}")
