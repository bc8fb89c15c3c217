"""Where messages go. Markup is off, so that users' text stays text."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
log = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=log, transient=True, disable=not log.is_terminal)
