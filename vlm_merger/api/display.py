"""One description of a result, for a terminal, a prompt and a notebook."""

import io
from collections.abc import Iterator
from html import escape

from rich.console import Console, RenderableType
from rich.table import Table


def as_text(shown: RenderableType) -> str:
    console = Console(file=(text := io.StringIO()), width=100, markup=False, emoji=False, force_jupyter=False)
    console.print(shown, soft_wrap=isinstance(shown, str))
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def html_table(header: list[str], rows: list[list[str]], note: str) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table><p>{escape(note)}</p>"


def as_html(shown: RenderableType) -> str:
    if not isinstance(shown, Table):
        return f'<pre style="white-space: pre-wrap">{escape(as_text(shown))}</pre>'
    rows = [list(map(str, row)) for row in zip(*(column.cells for column in shown.columns), strict=True)]
    return html_table([str(column.header) for column in shown.columns], rows, str(shown.caption or ""))


class Shown:
    def parts(self) -> Iterator[RenderableType]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(as_text, self.parts()))

    def _repr_html_(self) -> str:
        return "".join(map(as_html, self.parts()))
