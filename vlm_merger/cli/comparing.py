"""The commands that compare: budget, sweep, retrofit, study, compare and inspect."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import vlm_merger
from vlm_merger.api.results import Compared
from vlm_merger.cli import options as shared
from vlm_merger.cli.options import Json, MaxFrames, MaxPixels, ModelArgument, OutFolder, Trust
from vlm_merger.model.errors import UserError
from vlm_merger.reports.summary import Comparison
from vlm_merger.support.terminal import out as terminal

MetricName = Literal["exact_match", "anls", "relaxed_accuracy", "word_f1", "character_accuracy"]
MetricOption = Annotated[MetricName, Option(help="How answers on a prepared set are scored.")]
PromptOption = Annotated[str | None, Option(help="The question, for pictures and rows that have none.")]
OutUnlessDry = Annotated[Path | None, Option("--out", help="The folder to write. A dry run needs none.")]


def budget(
    image: Annotated[str | None, Option(help="WxH, or a picture.")] = None,
    video: Annotated[str | None, Option(help="WxHxFRAMES, where FRAMES are those sampled; or a video.")] = None,
    data: Annotated[str | None, Option(help="A prepared set.")] = None,
    max_tokens: Annotated[
        int | None,
        Option("--max-visual-tokens", "--max-tokens", min=1, max=10**7, help="Ask how much fits under this many."),
    ] = None,
    model: Annotated[str | None, Option(help="Take shapes and caps from here. The default is the 4B recipe.")] = None,
    merger: Annotated[list[str] | None, Option(help="A kind to list. May be repeated; default the paper's.")] = None,
    size: Annotated[list[int] | None, Option(help="A block size to list. May be repeated.")] = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    skip_repeats: shared.SkipRepeats = False,
    boldness: shared.Boldness = None,
    plot: Annotated[Path | None, Option(help="Also draw it, as .png, .svg or .pdf.")] = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Compare the mergers at equal pixels and at equal tokens, with no weights."""
    options = shared.given(
        video=video, data=data, max_visual_tokens=max_tokens, model=model, mergers=merger, sizes=size, plot=plot,
        max_pixels=max_pixels, max_frames=max_frames, fps=fps, skip_repeats=skip_repeats, boldness=boldness,
        trust_remote_code=trust_remote_code,
    )  # fmt: skip
    found = vlm_merger.budget(image, **options)
    if as_json:
        shared.print_json(found.rows)
    else:
        shared.show(found)


def sweep(
    models: Annotated[list[str], Argument(help="The model that you have. Any further ones join the search.")],
    data: Annotated[str, Option(help="A prepared set, an annotation file, or a folder of media with --prompt.")],
    out: OutUnlessDry = None,
    prompt: PromptOption = None,
    keep: Annotated[float, Option(min=0.01, max=1, help="The share of the full model's score to keep.")] = 0.95,
    minimise: Annotated[Literal["time", "tokens"], Option(help="The time to the first token, or the tokens.")] = "time",
    metric: Annotated[MetricName | None, Option(help="The default is word_f1, or agreement without labels.")] = None,
    split_by: Annotated[
        Literal["picture", "source"] | None, Option(help="What counts as one case. The source, if there are many.")
    ] = None,
    tokens: Annotated[
        list[int] | None,
        Option("--visual-tokens", "--tokens", min=1, help="Try only this budget for a sample. May be repeated."),
    ] = None,
    limit: Annotated[int, Option(min=1, help="The most rows to ask.")] = 500,
    max_minutes: Annotated[float | None, Option(help="Stop after this long, and show what there is.")] = None,
    batch_size: shared.BatchSize = 16,
    max_new_tokens: shared.AnswerLimit = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    media_root: shared.MediaRoot = None,
    dtype: shared.DtypeOption = None,
    pictures: shared.PicturesOption = True,
    trust_remote_code: Trust = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count the rows, list the sizes and estimate.")] = False,
) -> None:
    """Find the fastest way to run your model that keeps its answers, and export it.

    It needs no training and no labels. The same command again resumes.
    """
    settings = shared.given(
        data=data, prompt=prompt, keep=keep, minimise=minimise, metric=metric, split_by=split_by,
        visual_tokens=tokens, limit=limit, max_minutes=max_minutes, batch_size=batch_size,
        max_new_tokens=max_new_tokens, max_pixels=max_pixels, max_frames=max_frames, fps=fps, media_root=media_root,
        dtype=dtype, pictures=pictures, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    if dry_run:
        from vlm_merger.api.judging import sweep_settings
        from vlm_merger.workflows.sweep_forecast import forecast

        terminal.print("\n".join(forecast(sweep_settings(models=models, **settings))))
    else:
        shared.show(vlm_merger.sweep(models, out=required(out), **settings))


def retrofit(
    model: Annotated[str, Argument(help="The model that you have: a folder or a hub id.")],
    data: Annotated[str, Argument(help="A prepared set, an annotation file, or a folder of pictures with --prompt.")],
    size: Annotated[int | None, Option(help="The new blocks' side: above 2 for Qwen, above 4 for SmolVLM.")] = None,
    skip_repeats: shared.SkipRepeats = False,
    boldness: shared.Boldness = None,
    out: OutUnlessDry = None,
    overrides: Annotated[list[str] | None, Argument(help="key=value for the training, such as epochs=2.")] = None,
    prompt: PromptOption = None,
    held_out: Annotated[float | None, Option(help="Rows to hold out, or a share. The default is a tenth.")] = None,
    metric: MetricOption = "word_f1",
    limit: Annotated[int, Option(min=1, help="The most held-out rows to score.")] = 500,
    max_new_tokens: shared.AnswerLimit = None,
    max_pixels: MaxPixels = None,
    media_root: shared.MediaRoot = None,
    ranks: shared.RanksOption = None,
    trust_remote_code: Trust = False,
    pictures: shared.PicturesOption = True,
    dry_run: shared.DryRunOption = False,
    gpu: shared.Gpu = None,
    gpus: shared.Gpus = None,
    as_json: Json = False,
) -> None:
    """Give your model larger blocks, or let it skip repeats, and see whether that paid.

    The same command again resumes.
    """
    shared.require_dry_run(dry_run, gpu=gpu, gpus=gpus, json=as_json)
    settings = shared.given(
        model=model, data=data, size=size, prompt=prompt, held_out=held_out, metric=metric, limit=limit,
        max_new_tokens=max_new_tokens, max_pixels=max_pixels, media_root=media_root, overrides=overrides,
        pictures=pictures, skip_repeats=skip_repeats, boldness=boldness, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    if dry_run:
        from vlm_merger.estimates.stage import describe
        from vlm_merger.support.settings import validate
        from vlm_merger.workflows.dry_run import plan_retrofit
        from vlm_merger.workflows.retrofit import Retrofit

        planned = validate(Retrofit, settings, "retrofit"), out or Path("retrofit")
        shared.print_estimate(plan_retrofit(*planned, *shared.planned_gpus(gpu, gpus or ranks)), describe, as_json)
    else:
        shared.show(vlm_merger.retrofit(out=required(out), ranks=ranks, **settings))


def study(
    config: Annotated[str, Argument(help="A YAML file, or a shipped study such as study/weekend or study/tiny.")],
    out: OutUnlessDry = None,
    overrides: Annotated[list[str] | None, Argument(help="key=value, such as vary.model.size=2,3,4.")] = None,
    arms: Annotated[str | None, Option(help="Run only these arms, such as mlp-2x2,ttr_conv-3x3.")] = None,
    ranks: shared.RanksOption = None,
    dry_run: shared.DryRunOption = False,
    gpu: shared.Gpu = None,
    gpus: shared.Gpus = None,
    as_json: Json = False,
) -> None:
    """Train, export and evaluate several mergers alike, and compare them.

    The same command again resumes.
    """
    shared.require_dry_run(dry_run, gpu=gpu, gpus=gpus, json=as_json)
    out = (out or Path("study")) if dry_run else required(out)
    from vlm_merger.workflows.dry_run import describe, plan_study
    from vlm_merger.workflows.study import run_study
    from vlm_merger.workflows.study_config import load_study

    settings = load_study(config, [*(overrides or []), *([f"only={arms}"] if arms else [])], out)
    if dry_run:
        shared.print_estimate(plan_study(*settings, out, *shared.planned_gpus(gpu, gpus or ranks)), describe, as_json)
    elif summary := run_study(*settings, out, ranks):
        show(summary, out)


def required(out: Path | None) -> Path:
    if not out:
        raise UserError("Give --out DIR, or --dry-run.")
    return out


def compare(
    runs: Annotated[list[str], Argument(help="Studies, runs, models, results or sweeps. NAME=PATH names an arm.")],
    out: OutFolder,
    data: Annotated[str | None, Option(help="Evaluate the runs and models on this prepared set.")] = None,
    baseline: Annotated[
        str | None, Option(help="An arm's name. By default the stock MLP, or attention pooling.")
    ] = None,
    metric: MetricOption = "exact_match",
    paper: Annotated[bool, Option("--paper", help="Lay the paper's table beside them.")] = False,
    max_new_tokens: shared.AnswerLimit = None,
    trust_remote_code: Trust = False,
    pictures: shared.PicturesOption = True,
) -> None:
    """Set results side by side, as a page, tables and figures."""
    options = shared.given(
        data=data, metric=metric, baseline=baseline, paper=paper, max_new_tokens=max_new_tokens,
        pictures=pictures, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    shared.show(vlm_merger.compare(runs, out, **options))


def show(summary: Comparison, out: Path) -> None:
    shared.show(Compared(out, summary))


def inspect(
    model: ModelArgument,
    image: Annotated[list[str] | None, Option(help="A picture. May be repeated.")] = None,
    video: Annotated[list[str] | None, Option(help="A video. May be repeated.")] = None,
    data: Annotated[str | None, Option(help="A prepared set.")] = None,
    out: Annotated[Path | None, Option(help="Draw the first sample here, as .png, .svg or .pdf.")] = None,
    limit: Annotated[int, Option(min=1, help="The most rows of the set to use.")] = 100,
    size: shared.Size = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    skip_repeats: shared.SkipRepeats = False,
    boldness: shared.Boldness = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Draw and measure what a model skips, or else the weight that TTR gives each patch.

    With --skip-repeats or --boldness it shows what any model would skip.
    """
    if bool(image or video) == bool(data):
        raise UserError("Give either --image FILE or --video FILE, or else --data DIR.")
    from vlm_merger.cli import inspecting
    from vlm_merger.evaluation.inspection import samples_of
    from vlm_merger.model.plan import boldness_of
    from vlm_merger.reports.drawing import require_picture_file

    if out:
        if any(Path(file).resolve() == out.resolve() for file in image or []):
            raise UserError(f"--out would overwrite the picture {out}.")
        require_picture_file(out)
    samples = samples_of(image or [], video or [], data, limit)
    source = shared.open_model(model, trust_remote_code, size)
    boldness = boldness_of(source.pixels.resolution.boldness, skip_repeats, boldness)
    show = inspecting.show_plan if boldness else inspecting.show_weights
    show(source, samples, shared.caps_of(max_pixels, max_frames, fps, boldness), out, as_json)
