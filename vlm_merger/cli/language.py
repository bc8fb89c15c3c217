"""The commands for language models with block-sparse attention."""

import atexit
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from vlm_merger.api.arguments import torch_dtype
from vlm_merger.cli import options as shared
from vlm_merger.cli.options import DtypeOption, Json
from vlm_merger.support.processes import die_with_launcher
from vlm_merger.support.terminal import out as terminal

app = Typer(help="Language models with block-sparse attention.", no_args_is_help=True, rich_markup_mode=None)
ConfigName = Annotated[str, Argument(help="A YAML file, or lm/345m, lm/1b, lm/cpu or lm/tiny.")]
Overrides = Annotated[list[str] | None, Argument(help="key=value, such as attention.kind=mean.")]


def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Only fetch and tokenise the text, which needs no GPU.

    The same command again resumes.
    """
    from vlm_merger.language import corpus
    from vlm_merger.language.recipe import load_config

    settings = load_config(config, overrides or [])
    corpus.prepare(settings)
    folder = corpus.corpus_folder(settings)
    terminal.print(f"{folder} holds {len(corpus.Corpus(folder)):,} tokens.")


def train(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: shared.DryRunOption = False,
    gpu: shared.Gpu = None,
    gpus: shared.Gpus = None,
    as_json: Json = False,
) -> None:
    """Train a model from scratch.

    The same command again resumes.
    """
    if dry_run:
        from vlm_merger.estimates import language as forecast
        from vlm_merger.language.recipe import load_config

        estimate = forecast.dry_run(load_config(config, overrides or []), *shared.planned_gpus(gpu, gpus))
        shared.print_estimate(estimate, forecast.describe, as_json)
        return
    shared.require_own_processes(gpus, ["lm", config, *(overrides or [])])
    die_with_launcher()  # before the slow imports
    from vlm_merger.engine.ranks import leave
    from vlm_merger.language import train as training
    from vlm_merger.language.recipe import load_config

    training.train(load_config(config, overrides or []))
    atexit.register(leave)  # not after an error, where it could wait for the other ranks


def evaluate(
    run: Annotated[str, Argument(metavar="MODEL", help="A language model's run, checkpoint or export.")],
    out: Annotated[Path, Option("--out", help="The JSON file to write.")],
    lengths: Annotated[str | None, Option(help="Such as 4096,8192. The default: 1, 2 and 4 × the trained.")] = None,
    samples: Annotated[int, Option(min=1, help="For each task and length.")] = 100,
    gap: Annotated[int, Option(min=0, help="The fewest tokens between a needle and the question.")] = 0,
    essays: Annotated[str | None, Option(help="Text for the haystacks, in place of generated prose.")] = None,
    seed: shared.Seed = 0,
    dtype: DtypeOption = None,
    as_json: Json = False,
) -> None:
    """Score three single-needle tasks and a multi-key task, by length."""
    from vlm_merger.language import scoring
    from vlm_merger.language.source import LanguageSource
    from vlm_merger.support.files import write_json
    from vlm_merger.support.ownership import claimed_file, is_result

    parts = lengths.split(",") if lengths else []
    if not all(part.strip().isdecimal() for part in parts):
        raise BadParameter(f"expected numbers with commas between them, got {lengths!r}", param_hint="--lengths")
    protocol = scoring.NeedleProtocol(tuple(map(int, parts)), samples, seed, gap, essays)
    with claimed_file(out, is_result):
        result = scoring.evaluate(LanguageSource(run), protocol, torch_dtype(dtype))
        write_json(out, result)
    if as_json:
        shared.print_json({key: value for key, value in result.items() if key != "rows"})
    else:
        terminal.print(scoring.render(result))
        terminal.print(f"{scoring.verdict(result)} Wrote {out}.")
