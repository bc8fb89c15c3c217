"""What the functions return, shown alike in a terminal, at a prompt and in a notebook."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.table
from rich.console import RenderableType

from vlm_merger.reports.summary import ArmSummary, Comparison
from vlm_merger.support.tables import Table, as_text

if TYPE_CHECKING:
    from vlm_merger.data.report import Rejection, Report
    from vlm_merger.estimates.budget import BudgetRow
    from vlm_merger.reports.sweep import SweepResult


def as_html(part: RenderableType) -> str:
    if isinstance(part, rich.table.Table):
        part = Table.from_rich(part)
    if isinstance(part, Table):
        return f"{part.html()}<p>{escape(part.note)}</p>"
    return f'<pre style="white-space: pre-wrap">{escape(as_text(part))}</pre>'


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

    def parts(self) -> Iterator[RenderableType]:
        from vlm_merger.reports.tables import overview

        yield overview(self.summary)
        yield from (f"Warning: {warning}" for warning in self.summary["warnings"])
        yield f"Open {self.report}."
        if "verdict" in self.summary:
            yield from ("", *self.summary["verdict"])

    def _repr_html_(self) -> str:
        from vlm_merger.data.media import data_url
        from vlm_merger.reports.charts import accuracy
        from vlm_merger.reports.drawing import encoded

        table, *remarks = self.parts()
        html = as_html(table)
        chart = accuracy(self.summary)
        if chart:
            html += f'<img src="{data_url(encoded(chart, ".svg"), "image/svg+xml")}" alt="The scores">'
        return html + "".join(f"<p>{escape(str(remark))}</p>" for remark in remarks)


@dataclass(frozen=True, repr=False)
class Retrofitted(Compared):
    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def verdict(self) -> str:
        return self.summary["verdict"][0]


@dataclass(frozen=True, repr=False)
class Swept(Written):
    """`export`, `settings` and `speed_up` are None where nothing cheaper was shown to keep enough."""

    result: "SweepResult"  # what sweep.json holds

    @property
    def verdict(self) -> str:
        return self.result["verdict"][0]

    @property
    def export(self) -> Path | None:
        return None if self.result["winner"] is None else self.path / "export"

    @property
    def settings(self) -> dict[str, Any] | None:
        return self.result["settings"]

    @property
    def speed_up(self) -> float | None:
        return self.result["speed_up"]

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def parts(self) -> Iterator[RenderableType]:
        from vlm_merger.reports.sweep import table

        if self.result["tried"]:
            yield from (table(self.result), "")
        yield from self.result["verdict"]
        yield from (f"Warning: {warning}" for warning in self.result["warnings"])
        usage = self.result["usage"]
        if usage:
            yield from ("", "To give your own model the stock setting:", "", usage["transformers"], "")
            yield from (usage["vllm"] or "No flags give vLLM this setting for these videos.", "")
        yield f"The model is in {self.export}. Open {self.report}." if self.export else f"Open {self.report}."
