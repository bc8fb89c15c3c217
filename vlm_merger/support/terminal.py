"""Where messages go. Markup and escape codes are off, so that users' text stays text."""

import re
from dataclasses import dataclass
from functools import cache

from rich.console import Console, ConsoleOptions, ConsoleRenderable, RenderHook, RenderResult
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class Printable:
    content: ConsoleRenderable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for segment in console.render(self.content, options):
            yield segment if segment.control else segment._replace(text=CONTROL_CHARACTER.sub("?", segment.text))


class OnlyPrintable(RenderHook):
    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        return [Printable(content) for content in renderables]


def plain_console(stderr: bool) -> Console:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
    console.push_render_hook(OnlyPrintable())
    return console


out, log = plain_console(stderr=False), plain_console(stderr=True)
say_once = cache(log.print)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=log, transient=True, disable=not log.is_terminal)
