"""The commands that compare: budget, sweep, retrofit, study, compare and inspect."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_merger.cli import options as shared
from vlm_merger.cli.options import Json, MaxFrames, MaxPixels, Model, OutFolder, Trust
from vlm_merger.comparison.summary import Comparison
from vlm_merger.errors import UserError
from vlm_merger.terminal import out as terminal


class Metric(StrEnum):
    exact_match = "exact_match"
    anls = "anls"
    relaxed_accuracy = "relaxed_accuracy"
    word_f1 = "word_f1"
    character_accuracy = "character_accuracy"


def budget(
    image: Annotated[str | None, Option(help="WxH.")] = None,
    video: Annotated[str | None, Option(help="WxHxFRAMES, where FRAMES are those sampled.")] = None,
    data: Annotated[str | None, Option(help="A prepared data set.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, max=10**7, help="Ask how much fits under this many tokens.")
    ] = None,
    model: Annotated[str | None, Option(help="Take shapes and caps from here. The default is the 4B recipe.")] = None,
    merger: Annotated[list[str] | None, Option(help="A kind to list. May be repeated; default the paper's.")] = None,
    size: Annotated[list[int] | None, Option(help="A block size to list. May be repeated.")] = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    plot: Annotated[Path | None, Option(help="Also draw it, as .png, .svg or .pdf.")] = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Compare the mergers at equal pixels and at equal tokens, with no weights."""
    inputs = shared.given(image=image, video=video, data=data)
    if len(inputs) > 1 or not (inputs or max_tokens):
        raise UserError("Give one of --image WxH, --video WxHxFRAMES and --data DIR, or --max-tokens N alone.")
    from vlm_merger.comparison import budget as budgeting
    from vlm_merger.comparison import budget_views
    from vlm_merger.comparison.workload import Workload, parse_size
    from vlm_merger.costs import Shapes
    from vlm_merger.data.store import Store
    from vlm_merger.model.sizing import Resolution

    if plot:
        from vlm_merger.comparison.drawing import require_picture_file

        require_picture_file(plot)
    shapes, resolution = Shapes(), Resolution()
    if model:
        source = shared.open_model(model, trust_remote_code)
        shapes, resolution = source.shapes, source.pixels.resolution
    resolution = replace(resolution, **shared.given(max_pixels=max_pixels, max_frames=max_frames))
    kind, what = next(iter(inputs.items()), ("image", "1152x1152"))
    if kind == "data":
        store = Store(what, "train") if len(Store(what, "train")) else Store(what, "held_out")
        workload = Workload.of(store[position].sample.media for position in range(len(store)))
    else:
        workload = Workload.of([[parse_size(what, "video" if kind == "video" else "image", resolution.fps)]])
    rows = budgeting.budget(workload, shapes, resolution, size, merger or budgeting.PAPER_KINDS, max_tokens)
    if plot:
        budget_views.plot(rows, f"{kind} {what}, at the shapes of {model or 'the 4B recipe'}", plot)
    if as_json:
        shared.print_json(rows)
        return
    if inputs:
        terminal.print(budget_views.render(rows), "")
    if rows[0]["max_tokens"]:
        terminal.print(budget_views.render_equal_tokens(rows))


def sweep(
    models: Annotated[list[str], Argument(help="Models' folders, runs or hub ids. Each gets a curve.")],
    data: Annotated[str, Option(help="A prepared set, with or without answers. Its held-out rows, if it has any.")],
    out: OutFolder,
    keep: Annotated[float, Option(min=0.01, max=1, help="The share of the score to keep.")] = 0.95,
    metric: Metric = Metric.word_f1,
    tokens: Annotated[list[int] | None, Option(min=1, help="A budget to try, for a sample. May be repeated.")] = None,
    limit: Annotated[int, Option(min=1, help="The most rows to ask.")] = 500,
    batch_size: Annotated[int, Option(min=1)] = 16,
    max_new_tokens: shared.AnswerLimit = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    media_root: shared.MediaRoot = None,
    dtype: shared.Dtype = None,
    trust_remote_code: Trust = False,
) -> None:
    """Find how small a model's pictures can be, with no training."""
    from vlm_merger.comparison import sweep as sweeping
    from vlm_merger.comparison.sweep_views import table
    from vlm_merger.evaluation.scoring import Protocol, evaluation_split

    caps, protocol = (
        shared.given(max_pixels=max_pixels, max_frames=max_frames),
        Protocol(batch_size, max_new_tokens, limit),
    )
    settings = sweeping.Sweep(metric.value, keep, tokens or (), caps, protocol, shared.torch_dtype(dtype))
    sources = [shared.open_model(model, trust_remote_code) for model in dict.fromkeys(models)]
    result = sweeping.sweep(sources, evaluation_split(data, None, media_root), out, settings)
    for shown in (table(curve, result) for curve in result["curves"]):
        for text in (shown.title, shown.plain(), shown.note, ""):
            terminal.print(text)
    for line in [*(f"Warning: {text}" for text in result["warnings"]), f"Open {out / 'sweep.png'}."]:
        terminal.print(line)


def retrofit(
    model: Annotated[str, Argument(help="The model that you have: a folder or a hub id.")],
    data: Annotated[str, Argument(help="A prepared set, an annotation file, or a folder of pictures with --prompt.")],
    size: Annotated[int, Option(help="The new blocks' side in patches: above 2 for Qwen, above 4 for SmolVLM.")],
    out: OutFolder,
    overrides: Annotated[list[str] | None, Argument(help="key=value for the training, such as epochs=2.")] = None,
    prompt: Annotated[str | None, Option(help="The question, for pictures and rows that have none.")] = None,
    held_out: Annotated[float | None, Option(help="Rows to hold out, or a share. The default is a tenth.")] = None,
    metric: Metric = Metric.word_f1,
    limit: Annotated[int, Option(min=1, help="The most held-out rows to score.")] = 500,
    max_new_tokens: shared.AnswerLimit = None,
    max_pixels: MaxPixels = None,
    media_root: shared.MediaRoot = None,
    ranks: Annotated[int | None, Option(min=1, help="Processes for the training. The default is one a GPU.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Give your model fewer tokens, and see whether that paid."""
    from vlm_merger.settings import validate
    from vlm_merger.study import retrofit as retrofitting

    settings = shared.given(
        model=model, data=data, size=size, prompt=prompt, held_out=held_out, metric=metric.value, limit=limit,
        max_new_tokens=max_new_tokens, max_pixels=max_pixels, media_root=media_root, overrides=overrides,
        trust_remote_code=trust_remote_code,
    )  # fmt: skip
    summary = retrofitting.retrofit(validate(retrofitting.Retrofit, settings, "retrofit"), out, ranks)
    show(summary, out)
    terminal.print("\n" + summary["verdict"][0], style="bold")
    for reason in summary["verdict"][1:]:
        terminal.print(reason)


def study(
    config: Annotated[str, Argument(help="A YAML file, or study/paper, study/cpu or study/tiny.")],
    out: OutFolder,
    overrides: Annotated[list[str] | None, Argument(help="key=value, such as base.seeds=0,1,2.")] = None,
    ranks: Annotated[int | None, Option(min=1, help="Processes for each run. The default is one a GPU.")] = None,
) -> None:
    """Train, export and evaluate several mergers alike, and compare them. The same command again resumes."""
    from vlm_merger.study.config import load_study
    from vlm_merger.study.study import run_study

    if summary := run_study(*load_study(config, overrides or [], out), out, ranks):
        show(summary, out)


def compare(
    runs: Annotated[list[str], Argument(help="Studies, runs, models, results or sweeps. NAME=PATH names an arm.")],
    out: OutFolder,
    data: Annotated[str | None, Option(help="Evaluate the runs and models on this prepared set.")] = None,
    baseline: Annotated[
        str | None, Option(help="An arm's name. By default the stock MLP, or attention pooling.")
    ] = None,
    metric: Annotated[Metric, Option(help="For results on a prepared set.")] = Metric.exact_match,
    paper: Annotated[bool, Option("--paper", help="Lay the paper's table beside them.")] = False,
    max_new_tokens: shared.AnswerLimit = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write results.json, results.md and report.html."""
    from vlm_merger.comparison import report

    show(report.compare(runs, out, data, metric.value, baseline, paper, max_new_tokens, trust_remote_code), out)


def show(summary: Comparison, out: Path) -> None:
    from vlm_merger.comparison.tables import overview

    table = overview(summary)
    terminal.print(table.plain())
    for line in [table.note, *(f"Warning: {text}" for text in summary["warnings"]), f"Open {out / 'report.html'}."]:
        terminal.print(line)


def inspect(
    model: Model,
    image: Annotated[list[str] | None, Option(help="A picture. May be repeated.")] = None,
    data: Annotated[str | None, Option(help="A prepared data set.")] = None,
    out: Annotated[Path | None, Option(help="Draw the first picture here, as .png, .svg or .pdf.")] = None,
    limit: Annotated[int, Option(min=1, help="The most rows of the set to use.")] = 100,
    size: shared.Size = None,
    max_pixels: MaxPixels = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Draw and measure the weight that TTR gives each patch."""
    if bool(image) == bool(data):
        raise UserError("Give either --image FILE or --data DIR.")
    from vlm_merger.comparison import inspection, inspection_views
    from vlm_merger.comparison.drawing import require_picture_file

    if out:
        if any(Path(file).resolve() == out.resolve() for file in image or []):
            raise UserError(f"--out would overwrite the picture {out}.")
        require_picture_file(out)
    samples = inspection.samples_of(image or [], data, limit)
    inspector = inspection.Inspector(
        shared.open_model(model, trust_remote_code, size), **shared.given(max_pixels=max_pixels)
    )
    pictures = inspector.inspect(samples)
    if out:
        inspection_views.draw(pictures[0], inspector.name, inspector.encoder.size, out)
    if as_json:
        shared.print_json(inspection.measure(pictures))
    else:
        terminal.print(inspection_views.render(inspection.measure(pictures)))
