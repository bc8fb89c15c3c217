"""The commands that use models: ask and eval."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_merger.cli import options as shared
from vlm_merger.cli.options import Dtype, MaxFrames, MaxPixels, MediaRoot, Model, Size, SplitName, Trust, VideoSize
from vlm_merger.errors import UserError
from vlm_merger.terminal import log
from vlm_merger.terminal import out as terminal

MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]


def ask(
    model: Model,
    question: Annotated[str, Argument(help="It is read as plain text, after the pictures and videos.")],
    image: Annotated[list[str] | None, Option(help="A picture. May be repeated.")] = None,
    video: Annotated[list[str] | None, Option(help="A video, or a folder of frames.")] = None,
    max_new_tokens: MaxNewTokens = 256,
    size: Size = None,
    video_size: VideoSize = None,
    max_visual_tokens: Annotated[int | None, Option(min=1, help="Take the finest block size that fits.")] = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
) -> None:
    """Answer a question about pictures or a video."""
    if size is not None and max_visual_tokens:
        raise UserError("Give either --size or --max-visual-tokens.")
    from vlm_merger.evaluation.answering import Answerer, finest_size, question_about

    sample = question_about(question, image or [], video or [])
    resolution = shared.given(max_pixels=max_pixels, max_frames=max_frames)
    source = shared.open_model(model, trust_remote_code)
    if max_visual_tokens:
        size = finest_size(sample, source.preprocessing.at(**resolution), max_visual_tokens, video_size)
        log.print(f"Using blocks of {size}×{size}.")
    answerer = Answerer(source, shared.torch_dtype(dtype), size=size, video_size=video_size, **resolution)
    (reply,) = answerer.reply([answerer.encode(sample)], [max_new_tokens])
    print(reply.text)
    if reply.cut:
        log.print(f"The answer was cut at --max-new-tokens {max_new_tokens}.")


def evaluate(
    model: Model,
    out: Annotated[Path, Option(help="The JSON file to write.")],
    data: Annotated[str | None, Option(help="A prepared data set.")] = None,
    tasks: Annotated[str | None, Option(help="lmms-eval tasks, with commas; `paper` is the paper's ten.")] = None,
    split: Annotated[SplitName | None, Option(help="The default is held_out, if the set has such rows.")] = None,
    blind: Annotated[bool, Option("--blind", help="Also ask with the media shuffled between rows.")] = False,
    limit: Annotated[int | None, Option(min=1, help="Use only this many rows.")] = None,
    include_path: Annotated[Path | None, Option(help="A folder of your own lmms-eval tasks.")] = None,
    batch_size: Annotated[int, Option(min=1)] = 16,
    max_new_tokens: shared.AnswerLimit = None,
    size: Size = None,
    video_size: VideoSize = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    media_root: MediaRoot = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    feature_cache: Annotated[str | None, Option(help="Keep the ViT's features here, or find them here.")] = None,
    cache_gb: Annotated[float, Option(min=0.001, help="The most that the feature cache may hold.")] = 50,
) -> None:
    """Score a model on a prepared set, or on benchmarks through lmms-eval."""
    if (data is None) == (tasks is None):
        raise UserError("Give either --data DIR or --tasks NAMES.")
    if tasks and (blind or split or media_root):
        raise UserError("--blind, --split and --media-root go with --data.")
    from vlm_merger.checkpoints.features import FeatureCache, cache_features
    from vlm_merger.evaluation import benchmarks, scoring
    from vlm_merger.evaluation.answering import Answerer
    from vlm_merger.files import write_json
    from vlm_merger.ownership import claimed_file, is_result

    resolution = shared.given(size=size, video_size=video_size, max_pixels=max_pixels, max_frames=max_frames)

    def load() -> Answerer:
        answerer = Answerer(shared.open_model(model, trust_remote_code), shared.torch_dtype(dtype), **resolution)
        if feature_cache:
            cache_features(answerer.model.tower, FeatureCache(folder=feature_cache, max_gb=cache_gb))
        return answerer

    with claimed_file(out, is_result):
        if data:
            store = scoring.evaluation_split(data, split and split.value, media_root)  # type: ignore[arg-type]
            result = scoring.evaluate(load(), store, scoring.Protocol(batch_size, max_new_tokens, limit, blind))
            write_json(out, result)
            table, warnings = scoring.render(result), result["warnings"]
        else:
            scored = benchmarks.run_tasks(load, tasks or "", out, include_path, limit, batch_size, max_new_tokens)
            write_json(out, scored)
            table, warnings = benchmarks.render(scored), scored["warnings"]
    terminal.print(table)
    for warning in warnings:
        terminal.print(f"Warning: {warning}")
