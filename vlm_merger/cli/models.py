"""The commands that get or make models: demo, fetch, assemble, train and export."""

import atexit
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import vlm_merger
from vlm_merger.api.arguments import Dtype
from vlm_merger.cli import options as shared
from vlm_merger.cli.options import Json, MaxPixels, MinPixels, OutFolder, Trust
from vlm_merger.model.errors import UserError
from vlm_merger.support.processes import die_with_launcher
from vlm_merger.support.terminal import out as terminal

MERGERS = "mlp, ttr, ttr_conv, ttr_multi, mean, attention, ldp, drop, or FILE.py:CLASS."
LayoutName = Literal["auto", "code", "authors"]


def demo(
    out: OutFolder,
    tiny: Annotated[bool, Option("--tiny", help="Offline, with a tiny random model.")] = False,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Join SigLIP2 and SmolLM2 with a new merger.")] = False,
    image: Annotated[Path | None, Option(help="Your own photograph, to ask about at the end.")] = None,
    question: Annotated[str | None, Option(help="What to ask about it.")] = None,
) -> None:
    """Put TTR+conv into a small pretrained model, and try it.

    The same command again resumes, and may ask about another photograph.
    """
    from vlm_merger.workflows.demo import began_from_scratch, run_demo
    from vlm_merger.workflows.photo_demo import run_photo_demo

    if not (tiny or from_scratch or began_from_scratch(out)):
        run_photo_demo(out, image, question)
    elif image or question:
        raise UserError("This demo's model cannot answer about photographs. Run the default one, in another folder.")
    else:
        run_demo(out, tiny)


def fetch(
    names: Annotated[
        list[str] | None, Argument(help="Studies, configs or models' hub ids. key=value changes a study or a config.")
    ] = None,
    tasks: Annotated[str | None, Option(help="Benchmarks too: lmms-eval's tasks, or `paper`.")] = None,
    include_path: Annotated[Path | None, Option(help="A folder with tasks of your own.")] = None,
) -> None:
    """Download models and benchmarks ahead, for a machine with no network.

    They go to HF_HOME, which that machine must share.
    """
    from vlm_merger.workflows import fetch as fetching

    overrides = [name for name in names or [] if "=" in name and not Path(name).exists()]
    fetching.fetch([name for name in names or [] if name not in overrides], overrides, tasks, include_path)


def assemble(
    vision: Annotated[str, Option(help="A vision-language model, or SigLIP: a folder or a hub id.")],
    out: OutFolder,
    llm: Annotated[str | None, Option(help="A Qwen3 or Llama-style LM, for a Qwen3-VL or SigLIP tower.")] = None,
    merger: Annotated[str | None, Option(help=f"{MERGERS} The default is ttr_conv.")] = None,
    size: Annotated[int | None, Option(help="A block's side in patches, from 2 to 8. The default is 3.")] = None,
    sizes: Annotated[str | None, Option(help="Such as 2,3,4: an elastic model, whose default is --size.")] = None,
    projector_width: Annotated[int | None, Option(help="The hidden width. Each merger has a default.")] = None,
    projector_init: Annotated[str | None, Option(help="torch or fan_in. Each merger has a default.")] = None,
    option: Annotated[list[str] | None, Option(help="KEY=VALUE for the compressor, such as ridge_init=0.1.")] = None,
    min_pixels: MinPixels = None,
    max_pixels: MaxPixels = None,
    shrink: Annotated[float | None, Option(help="Divide pictures' sides: 1.5 gives 2×2 the tokens of 3×3.")] = None,
    seed: shared.Seed = 0,
    trust_remote_code: Trust = False,
    inherit: Annotated[bool, Option("--inherit", help="Start as the source's own mergers, not from noise.")] = False,
    skip_repeats: shared.SkipRepeats = False,
    boldness: shared.Boldness = None,
) -> None:
    """Join a vision tower, a language model and new mergers into one checkpoint.

    With --skip-repeats, and no --merger, --size or --llm, the model keeps its own mergers and needs no training.
    """
    from vlm_merger.support.settings import override

    settings = shared.given(
        llm=llm, merger=merger, size=size, options=override({}, option or []), shrink=shrink, seed=seed,
        projector_width=projector_width, projector_init=projector_init, min_pixels=min_pixels, max_pixels=max_pixels,
        sizes=sizes, inherit=inherit, skip_repeats=skip_repeats, boldness=boldness, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    shared.show(vlm_merger.assemble(vision, out, **settings))


def train(
    config: Annotated[str, Argument(help="A YAML file, or a shipped config such as stage1.")],
    overrides: Annotated[list[str] | None, Argument(help="key=value, such as steps=100.")] = None,
    dry_run: shared.DryRunOption = False,
    gpu: shared.Gpu = None,
    gpus: shared.Gpus = None,
    as_json: Json = False,
) -> None:
    """Run a training stage.

    The same command again resumes.
    """
    if dry_run:
        from vlm_merger.estimates import stage
        from vlm_merger.training.config import load_config

        estimate = stage.dry_run(load_config(config, overrides or []), *shared.planned_gpus(gpu, gpus))
        shared.print_estimate(estimate, stage.describe, as_json)
        return
    shared.require_own_processes(gpus, [config, *(overrides or [])])
    die_with_launcher()  # before the slow imports
    from vlm_merger.engine.ranks import leave

    vlm_merger.train(config, overrides or [])
    atexit.register(leave)  # not after an error, where it could wait for the other ranks


def export(
    source: Annotated[str, Argument(metavar="MODEL", help="A model's folder, a run, a checkpoint or a hub id.")],
    out: OutFolder,
    dtype: Annotated[Dtype | None, Option(help="The default is the model's own.")] = None,
    size: Annotated[int | None, Option(help="Fix an elastic model at this block size.")] = None,
    boldness: Annotated[int | None, Option(help="Skip repeats: from 1, careful, to 3, bold. 0 skips none.")] = None,
    layout: Annotated[LayoutName, Option(help="`code` always has our code; `authors` is the paper's.")] = "auto",
    push_to_hub: Annotated[str | None, Option(help="Also upload to this repository.")] = None,
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
    trust_remote_code: Trust = False,
    base: Annotated[Path | None, Option(help="Where the model that the run began from is now.")] = None,
) -> None:
    """Write a run, a checkpoint or the authors' layout as a Hugging Face folder."""
    from vlm_merger.checkpoints import export as exporting

    options = shared.given(dtype=dtype, size=size, layout=layout, base=base, trust_remote_code=trust_remote_code)
    shared.show(vlm_merger.export(source, out, boldness=boldness, **options))
    if push_to_hub:
        terminal.print(f"Uploaded to {exporting.upload(out, push_to_hub, private=not public)}")
