"""What the functions return, shown alike in a terminal, at a prompt and in a notebook."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType
from rich.table import Table

from vlm_merger.reports.summary import ArmSummary, Comparison

if TYPE_CHECKING:
    from vlm_merger.data.report import Rejection, Report
    from vlm_merger.estimates.budget import BudgetRow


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


@dataclass(frozen=True, repr=False)
class Written(Shown):
    """It stands for its path wherever one is taken."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def parts(self) -> Iterator[RenderableType]:
        yield f"Wrote {self.path}."


@dataclass(frozen=True, repr=False)
class PreparedSet(Written):
    report: "Report"

    @property
    def kept(self) -> int:
        return self.report["kept"]

    @property
    def rejected(self) -> "list[Rejection]":
        return self.report["rejected"]

    def parts(self) -> Iterator[RenderableType]:
        from vlm_merger.data.report import render

        yield render(self.report)


@dataclass(frozen=True, repr=False)
class Run(Written):
    finished: bool
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    @property
    def losses(self) -> list[float | None]:
        return [line["loss"] for line in self.metrics]

    def parts(self) -> Iterator[RenderableType]:
        state = f"{self.path} {'finished' if self.finished else 'stopped'} after {len(self.metrics):,} steps."
        losses = [loss for loss in self.losses if loss is not None]
        yield f"{state} The loss went from {losses[0]:.3f} to {losses[-1]:.3f}." if losses else state


@dataclass(frozen=True, repr=False)
class Scores(Shown):
    path: Path | None
    result: Mapping[str, Any]  # what the file holds

    def __getitem__(self, key: str) -> Any:
        return self.result[key]

    def __fspath__(self) -> str:
        if not self.path:
            raise TypeError("These scores are in no file. Give `evaluate` an `out`.")
        return str(self.path)

    @property
    def accuracy(self) -> float | None:
        """The exact match, from 0 to 1. Benchmarks have their own scores, under "tasks"."""
        return self.result.get("accuracy")

    @property
    def warnings(self) -> list[str]:
        return self.result["warnings"]

    def parts(self) -> Iterator[RenderableType]:
        from vlm_merger.evaluation import benchmarks, scoring

        render: Any = scoring.render if "rows" in self.result else benchmarks.render
        yield render(self.result)
        yield from (f"Warning: {warning}" for warning in self.warnings)


@dataclass(frozen=True, repr=False)
class Budget(Shown):
    rows: "list[BudgetRow]"
    of_media: bool = True  # False where only a number of tokens was given

    def parts(self) -> Iterator[RenderableType]:
        from vlm_merger.reports import budget as budget_views

        if self.of_media:
            yield from (budget_views.render(self.rows), "")
        if self.rows[0]["max_tokens"]:
            yield budget_views.render_equal_tokens(self.rows)


@dataclass(frozen=True, repr=False)
class Compared(Written):
    summary: Comparison  # what results.json holds

    @property
    def arms(self) -> dict[str, ArmSummary]:
        return {arm["name"]: arm for arm in self.summary["arms"]}

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def remarks(self) -> list[str]:
        verdict = self.summary.get("verdict", [])
        warnings = [f"Warning: {text}" for text in self.summary["warnings"]]
        return [*warnings, f"Open {self.report}.", *[""] * bool(verdict), *verdict]

    def parts(self) -> Iterator[RenderableType]:
        from vlm_merger.reports.tables import overview

        table = overview(self.summary)
        yield from (table.plain(), table.note, *self.remarks())

    def _repr_html_(self) -> str:
        from vlm_merger.data.thumbnails import data_url
        from vlm_merger.reports import charts, tables

        table = tables.overview(self.summary)
        chart = charts.against_length(self.summary) or charts.against_cost(self.summary, "visual_tokens")
        image = f'<img src="{data_url(chart, "svg+xml")}" alt="The scores">' if chart else ""
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self.remarks())
        return html_table(table.header, table.rows, table.note) + image + remarks


@dataclass(frozen=True, repr=False)
class Retrofitted(Compared):
    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def verdict(self) -> str:
        return self.summary["verdict"][0]
