"""A table, described once, and rendered for a terminal, a page, Markdown and LaTeX. Its cells stay text in all."""

import io
import re
from collections.abc import Iterable
from html import escape

import rich.table
from rich.console import Console, RenderableType

NEVER_CUT = 100_000  # columns of a console that is wide enough for any table
# The box shrinks only a table that is too wide.
LATEX = r"""\begin{table}
\centering\small
\caption{%s}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\begin{tabular}{%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
\end{table}
"""
LATEX_SIGNS = {
    "&": r"\&", "%": r"\%", "$": r"\$", "#": r"\#", "_": r"\_", "{": r"\{", "}": r"\}",
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "[": "{[}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$",
    "×": r"$\times$", "−": "$-$", "±": r"$\pm$", "★": r"$\star$", "✓": r"$\surd$",
}  # fmt: skip


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX_SIGNS))


def as_text(content: RenderableType, width: int = 100) -> str:
    """As a terminal shows it, without colours."""
    text = io.StringIO()
    console = Console(file=text, width=width, markup=False, emoji=False, color_system=None, force_jupyter=False)
    console.print(content, soft_wrap=True)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Table:
    """The first column names the rows. The others hold figures, except that a last one with no title holds words."""

    def __init__(self, title: str = "", note: str = "") -> None:
        self.title = title
        self.note = note
        self.header: list[str] = []
        self.columns: list[list[str]] = []

    @classmethod
    def from_rich(cls, source: rich.table.Table) -> "Table":
        table = cls(note=str(source.caption or ""))
        for column in source.columns:
            table.add(str(column.header), map(str, column.cells))
        return table

    def add(self, title: str, cells: Iterable[str]) -> None:
        """A column, unless all its cells are empty."""
        column = list(cells)
        if any(column):
            self.header.append(title)
            self.columns.append(column)

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns, strict=True))

    def plain(self) -> str:
        table = rich.table.Table(*self.header, box=None, pad_edge=False)
        for column in table.columns[1:]:
            column.justify = "right"
        if not self.header[-1]:
            table.columns[-1].justify = "left"
        for row in self.rows:
            table.add_row(*row)
        return as_text(table, NEVER_CUT)

    def __rich__(self) -> str:
        return f"{self.plain()}\n{self.note}"

    def html(self) -> str:
        lines = ["".join(f"<th>{escape(title)}</th>" for title in self.header)]
        lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in self.rows]
        return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"

    def markdown(self) -> str:
        alignment = ["---"] + ["--:"] * (len(self.header) - 1)
        lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in [self.header, alignment, *self.rows]]
        return "\n".join([f"## {self.title}", "", *lines, "", escape_markdown(self.note), ""])

    def latex(self) -> str:
        header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in [self.header, *self.rows])
        alignment = "l" + "r" * (len(self.header) - 1)
        return LATEX % (escape_latex(f"{self.title}. {self.note}"), alignment, header, "\n".join(rows))
