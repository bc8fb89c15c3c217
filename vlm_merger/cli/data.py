"""vlm-merger data ..."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Argument, Option, Typer

import vlm_merger
from vlm_merger.cli import options as shared
from vlm_merger.cli.options import Json, MaxFrames, MaxPixels, MediaRoot, OutFolder, SplitName, Trust
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import out as terminal

app = Typer(help="Prepare, look at and make data sets.", no_args_is_help=True, rich_markup_mode=None)
OverlapRule = Literal["refuse", "drop", "allow"]
PreparedData = Annotated[str, Argument(help="A prepared set.")]


def prepare(
    files: Annotated[
        list[str], Argument(help="Tables, JSON, folders, globs or hub ids; a folder of pictures; or one mixture.")
    ],
    out: OutFolder,
    media_root: Annotated[Path | None, Option(help="A folder, zip or tar. The default is each file's folder.")] = None,
    root: Annotated[Path | None, Option(help="Where a mixture's paths start. The default is its own folder.")] = None,
    held_out: Annotated[
        float | None, Option(min=0, help="Rows of each source to hold out, or a share below 1.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="For drawing and shuffling rows.")] = None,
    decode: Annotated[bool, Option("--decode", help="Decode the media, and not only their headers.")] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on the first bad row.")] = False,
    min_kept: Annotated[float, Option(min=0, max=1, help="Fail if less of a source than this is usable.")] = 0.25,
    fetch_urls: Annotated[bool, Option("--fetch-urls", help="Download media that are given as URLs.")] = False,
    unanswered: Annotated[bool, Option("--unanswered", help="Keep rows without an answer, for `data answer`.")] = False,
    workers: Annotated[int | None, Option(min=1, help="The default is one for each core.")] = None,
    prompt: Annotated[str | None, Option(help="The question, for pictures and rows that have none.")] = None,
    column: Annotated[list[str] | None, Option(help="ROLE=KEY, such as answer=Label. May be repeated.")] = None,
    ignore: Annotated[list[str] | None, Option(help="A key to leave out. May be repeated.")] = None,
    overlap: Annotated[OverlapRule | None, Option(help="For training rows about a held-out picture.")] = None,
) -> None:
    """Check every row, and write a data set that training can use."""
    from vlm_merger.data.prepare import TooLittleLeft
    from vlm_merger.data.report import render

    columns = dict(choice.partition("=")[::2] for choice in column or [])
    if not all(columns.values()) or len(columns) < len(column or []):
        raise UserError("--column takes ROLE=KEY, once for each role. For several pictures, write image=KEY,KEY.")
    options = shared.given(
        media_root=media_root, root=root, held_out=held_out, seed=seed, decode=decode, strict=strict, min_kept=min_kept,
        fetch_urls=fetch_urls, unanswered=unanswered, workers=workers, prompt=prompt, columns=columns, ignore=ignore,
        overlap=overlap,
    )  # fmt: skip
    try:
        shared.show(vlm_merger.prepare(files, out, **options))
    except TooLittleLeft as error:
        terminal.print(render(error.report))
        raise


def answer(
    data: Annotated[str, Argument(help="A set that was prepared with --unanswered.")],
    model: Annotated[str, Option(help="The model that answers.")],
    out: OutFolder,
    batch_size: shared.BatchSize = 64,
    max_new_tokens: Annotated[int, Option(min=1, help="Longer answers are cut off.")] = 256,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    media_root: MediaRoot = None,
    trust_remote_code: Trust = False,
    dtype: shared.DtypeOption = None,
    ranks: shared.RanksOption = None,
) -> None:
    """Have a model write the answers that a set lacks.

    The same command again resumes.
    """
    from vlm_merger.api.asking import open_answerer
    from vlm_merger.evaluation.labelling import Labeller, open_splits

    splits = open_splits(data, out, media_root)
    options = shared.given(max_pixels=max_pixels, max_frames=max_frames, fps=fps, dtype=dtype)
    answerer = open_answerer(model, ranks=ranks, trust_remote_code=trust_remote_code, **options)
    labeller = Labeller(answerer, batch_size, max_new_tokens)
    failed = labeller.label(splits, out)
    terminal.print(f"Wrote {out}: {splits[0].unanswered - failed:,} rows are model-labelled, {failed:,} left out.")
    if labeller.cut:
        terminal.print(f"Warning: {labeller.cut:,} answers were cut at --max-new-tokens {max_new_tokens}.")


def export(
    data: PreparedData,
    out: Annotated[Path, Option(help="The .jsonl file to write.")],
    split: Annotated[SplitName | None, Option(help="The default is both.")] = None,
    media_root: MediaRoot = None,
) -> None:
    """Write a prepared set, with its answers, as JSONL."""
    from vlm_merger.data.export import export_rows
    from vlm_merger.data.store import Store

    stores = [Store(data, name, media_root) for name in get_args(SplitName) if split in (name, None)]
    terminal.print(f"Wrote {out}: {export_rows(stores, out):,} rows.")


def show(
    data: PreparedData,
    model: Annotated[str, Option(help="The model whose tokenizer and resolution to use.")],
    row: Annotated[int, Option(min=0, help="The position in the prepared set, from 0.")] = 0,
    split: Annotated[SplitName, Option(help="Whose rows are counted.")] = "train",
    max_length: Annotated[int, Option(min=1, help="The length limit of training.")] = 16_384,
    max_pixels: MaxPixels = None,
    max_frames: MaxFrames = None,
    fps: shared.Fps = None,
    boldness: shared.Boldness = None,
    media_root: MediaRoot = None,
    as_json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Print a row as the model receives it, with its supervised part marked."""
    from vlm_merger.data.store import Store

    store = Store(data, split, media_root)
    if row >= len(store):
        raise UserError(f"There is no row {row}: {data} has {len(store):,} {split} rows, counted from 0.")

    from vlm_merger.data.encoding import marked, summary
    from vlm_merger.data.media import Reader
    from vlm_merger.data.sample import BadRow
    from vlm_merger.estimates import skipping

    resolution = shared.caps_of(max_pixels, max_frames, fps, boldness)
    source = shared.open_model(model, trust_remote_code)
    encoder = source.preprocessing.asked(**resolution).encoder()
    found = store[row]
    max_length = min(max_length, source.config.text_config.max_position_embeddings)
    try:
        layout = encoder.layout(found.sample, max_length)
        encoded = encoder.encode(layout, Reader(found.roots))
    except BadRow as fault:
        raise UserError(f"{found.name}: {fault}") from None
    facts = {"row": found.name, **summary(encoded, encoder.tokenizer), "shortened": layout.shortened}
    cost = skipping.cost_of([encoded], source.shapes)
    if as_json:
        shared.print_json({**facts, **cost})
        return
    counts = "{row}: {tokens:,} tokens, {visual_tokens:,} visual, {supervised_tokens:,} supervised ⟦thus⟧"
    terminal.print(counts.format(**facts))
    if encoded.plans:
        terminal.print(skipping.describe(cost))
    if layout.shortened:
        terminal.print(f"To fit {max_length:,} tokens it lost {' and '.join(layout.shortened)}.")
    terminal.print(marked(encoded, encoder.tokenizer))


def synth(
    kind: Annotated[str, Argument(help="words, charts, pairs, videos, numbers, tables, bars or sheets.")],
    rows: Annotated[int, Option(min=1, help="Training rows.")],
    out: OutFolder,
    held_out: Annotated[int | None, Option(min=1, help="Held-out rows. The default is a tenth as many.")] = None,
    captions: Annotated[bool, Option("--captions", help="Descriptions in place of questions.")] = False,
    seed: shared.Seed = 0,
) -> None:
    """Make a seeded synthetic set, already prepared."""
    from vlm_merger.data.report import render
    from vlm_merger.data.synthetic.sets import synthesise

    terminal.print(render(synthesise(kind, rows, out, held_out, seed, captions)))
