"""The commands that use a model or a machine: ask, eval and doctor."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import vlm_merger
from vlm_merger.api.arguments import is_url
from vlm_merger.cli import options as shared
from vlm_merger.cli.options import (
    DtypeOption,
    MaxFrames,
    MaxPixels,
    MediaRoot,
    Size,
    SplitName,
    Trust,
    VideoSize,
)
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log
from vlm_merger.support.terminal import out as terminal

if TYPE_CHECKING:
    from vlm_merger.evaluation.each import FileAnswer

MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
ModelOrUrl = Annotated[
    str, Argument(help="A model's folder, a run, a checkpoint, a hub id, or an OpenAI-compatible server's URL.")
]
ServedName = Annotated[str | None, Option(help="The model's name at the URL, if the server has several.")]


def ask(
    model: ModelOrUrl,
    question: Annotated[str | None, Argument(help="Plain text, after the media. Without one, it holds a chat.")] = None,
    image: Annotated[list[str] | None, Option(help="A picture. May be repeated.")] = None,
    video: Annotated[list[str] | None, Option(help="A video, or a folder of frames.")] = None,
    max_new_tokens: MaxNewTokens = 256,
    size: Size = None,
    video_size: VideoSize = None,
    max_visual_tokens: Annotated[int | None, Option(min=1, help="Take the finest block size that fits.")] = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    boldness: shared.Boldness = None,
    dtype: DtypeOption = None,
    trust_remote_code: Trust = False,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="Sample, in place of the likeliest answer.")] = None,
    top_p: Annotated[float | None, Option(min=1e-6, max=1, help="Sample from this share of the probability.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Sample from this many tokens.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    each: Annotated[Path | None, Option(help="Ask about every picture and video in this folder.")] = None,
    out: Annotated[Path | None, Option(help="For --each: a .jsonl or .csv file. The same command resumes.")] = None,
    batch_size: shared.BatchSize = 16,
    ranks: shared.RanksOption = None,
    served_model: ServedName = None,
) -> None:
    """Answer a question about pictures or videos, or hold a chat."""
    if size is not None and max_visual_tokens:
        raise UserError("Give either --size or --max-visual-tokens.")
    if (each or out) and not (each and out and question is not None):
        raise UserError("For a folder, give all three: --each FOLDER --out FILE QUESTION.")
    if each and (image or video or max_visual_tokens or temperature or top_p or top_k):
        raise UserError("--each answers greedily, and takes no --image, --video, --max-visual-tokens or sampling.")
    if is_url(model) and (question is None or max_visual_tokens or temperature or top_p or top_k):
        raise UserError("A server is asked one question, greedily: no chat, --max-visual-tokens or sampling.")
    from vlm_merger.api.asking import ServedModel, load_lazily
    from vlm_merger.evaluation.answering import finest_size, question_about

    sample = question_about(question or "", image or [], video or [])  # a missing file is refused before the load
    resolution = shared.caps_of(max_pixels, max_frames, fps, boldness)
    if max_visual_tokens:
        preprocessing = shared.open_model(model, trust_remote_code).preprocessing.asked(**resolution)
        size = finest_size(sample, preprocessing, max_visual_tokens, video_size)
        log.print(f"Using blocks of {size}×{size}.")
    options = shared.given(dtype=dtype, size=size, video_size=video_size, trust_remote_code=trust_remote_code)
    opened = load_lazily(model, served_model, ranks=ranks, **options, **resolution)
    if each and out:
        options = {"max_new_tokens": max_new_tokens, "system": system, "batch_size": batch_size}
        report(opened.ask_each(question or "", each, out, **options), out)
        return
    media = image or [], video or []
    if isinstance(opened, ServedModel):
        terminal.print(opened.ask(question or "", *media, max_new_tokens, system))
        return
    chat = opened.chat(system, temperature, top_p, top_k, seed)
    for text in typed_lines() if question is None else [question]:
        for piece in chat.stream(text, *media, max_new_tokens):
            print(piece, end="", flush=True)
        print(flush=True)
        if chat.cut:
            log.print(f"The answer was cut at --max-new-tokens {max_new_tokens}.")
        media = [], []


def typed_lines() -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        log.print("Type a question. Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line


def report(rows: "list[FileAnswer]", out: Path) -> None:
    failed, cut = sum("error" in row for row in rows), sum(row["cut"] for row in rows)
    if failed == len(rows):
        raise UserError(f"None of the {failed:,} files got an answer. {out} says why.")
    terminal.print(f"Wrote {out}, with answers for {len(rows) - failed:,} of {len(rows):,} files.")
    if cut:
        terminal.print(f"Warning: {cut:,} answers were cut. --max-new-tokens raises the limit.")


def evaluate(
    model: ModelOrUrl,
    out: Annotated[Path, Option(help="The JSON file to write.")],
    data: Annotated[str | None, Option(help="A prepared set.")] = None,
    tasks: Annotated[str | None, Option(help="lmms-eval tasks, with commas; `paper` is the paper's ten.")] = None,
    split: Annotated[SplitName | None, Option(help="The default is held_out, if the set has such rows.")] = None,
    blind: Annotated[bool, Option("--blind", help="Also ask with the media shuffled between rows.")] = False,
    limit: Annotated[int | None, Option(min=1, help="Use only this many rows.")] = None,
    include_path: Annotated[Path | None, Option(help="A folder of your own lmms-eval tasks.")] = None,
    batch_size: shared.BatchSize = 16,
    max_new_tokens: shared.AnswerLimit = None,
    size: Size = None,
    video_size: VideoSize = None,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    boldness: shared.Boldness = None,
    media_root: MediaRoot = None,
    dtype: DtypeOption = None,
    trust_remote_code: Trust = False,
    feature_cache: Annotated[str | None, Option(help="Keep the ViT's features here, or find them here.")] = None,
    cache_gb: Annotated[float, Option(min=0.001, help="The most that the feature cache may hold.")] = 50,
    system: Annotated[str | None, Option(help="A system prompt, for --tasks.")] = None,
    ranks: shared.RanksOption = None,
    served_model: ServedName = None,
) -> None:
    """Score a model on a prepared set, or on benchmarks.

    The same command again resumes.
    """
    options = shared.given(
        tasks=tasks, split=split, blind=blind, limit=limit, batch_size=batch_size, system=system,
        max_new_tokens=max_new_tokens, media_root=media_root, include_path=include_path, feature_cache=feature_cache,
        cache_gb=cache_gb, size=size, video_size=video_size, max_pixels=max_pixels, max_frames=max_frames, fps=fps,
        boldness=boldness, dtype=dtype, served_model=served_model,
    )  # fmt: skip
    shared.show(vlm_merger.evaluate(model, data, out, ranks=ranks, trust_remote_code=trust_remote_code, **options))


def doctor(
    folder: Annotated[Path, Option(help="Where the runs will go.")] = Path(), as_json: shared.Json = False
) -> None:
    """Check this machine before a long run."""
    from vlm_merger.workflows.doctor import examine

    findings = []
    for finding in examine(folder):
        findings.append(finding._asdict())
        if not as_json:
            terminal.print("{check:14} {verdict:8} {detail}".format(**findings[-1]))
    if as_json:
        shared.print_json(findings)
    if failed := [finding["check"] for finding in findings if finding["verdict"] == "failed"]:
        raise UserError(f"These checks failed: {', '.join(failed)}.")
