"""The command line. A user's mistake ends in one message, and a bug of ours in a traceback."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer

from vlm_merger import __version__
from vlm_merger.cli import comparing, data, language, models, usage
from vlm_merger.model.errors import is_users
from vlm_merger.support.processes import exit_without_teardown
from vlm_merger.support.terminal import log

app = Typer(
    help="Fewer visual tokens for a vision-language model: train and compare its merger.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
COMMANDS: dict[Typer, list[Callable[..., None]]] = {
    app: [
        models.demo, usage.doctor, comparing.sweep, comparing.retrofit, usage.ask, usage.evaluate, models.assemble,
        models.train, models.export, comparing.budget, comparing.study, comparing.compare, comparing.inspect,
        models.fetch,
    ],
    data.app: [data.prepare, data.answer, data.export, data.show, data.synth],
    language.app: [language.prepare, language.train, language.evaluate],
}  # fmt: skip


def register(group: Typer, command: Callable[..., None]) -> None:
    name = "eval" if command.__name__ == "evaluate" else command.__name__
    first_line = str(command.__doc__).splitlines()[0]  # as the short help, it is wrapped and never cut

    @group.command(name, short_help=first_line)
    @wraps(command)
    def with_home_expanded(**options: Any) -> None:  # a shell leaves the ~ of --out=~/x as it is
        command(**{key: value.expanduser() if isinstance(value, Path) else value for key, value in options.items()})


app.add_typer(data.app, name="data")
app.add_typer(language.app, name="lm")
for group, commands in COMMANDS.items():
    for command in commands:
        register(group, command)


def print_version(wanted: bool) -> None:
    if wanted:
        print(f"vlm-merger {__version__}")
        raise Exit


Version = Annotated[bool, Option("--version", callback=print_version, is_eager=True, help="Print the version.")]


@app.callback()
def before_any(version: Version = False) -> None:
    """Only there to take --version."""


def quiet_libraries() -> None:
    """Through the environment, so that they need not be imported for it."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not log.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", "OMP_NUM_THREADS/MKL_NUM_THREADS unset")
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # as stderr already does
    debug = os.environ.get("VLM_MERGER_DEBUG")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large CPU tensors: fewer page faults
    if not debug:
        quiet_libraries()
    # The deepspeed launcher adds --local_rank; the environment says the same.
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    try:
        with exit_without_teardown():
            app(arguments, prog_name="vlm-merger")
    except Exception as error:
        if not is_users(error):
            error.add_note("This is a bug in vlm-merger, and not your mistake. Please report it with this traceback.")
        if debug or not is_users(error):
            raise
        log.print(f"Error: {error}")
        sys.exit(1)
