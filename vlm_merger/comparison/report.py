"""Writes a comparison: its results in several formats, and report.html, which needs no other file."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Template

from vlm_merger.comparison import charts, examples, tables
from vlm_merger.comparison.arms import Arm
from vlm_merger.comparison.compare import add_curves, read_arms, shows_nothing, summarise
from vlm_merger.comparison.for_papers import for_papers, write_for_papers
from vlm_merger.comparison.report_wording import subject_of
from vlm_merger.comparison.sources import is_sweep, sweep_in
from vlm_merger.comparison.summary import Comparison
from vlm_merger.data.thumbnails import data_url
from vlm_merger.files import atomic_file, write_json
from vlm_merger.ownership import COMPARISON, claimed, sealed

TEMPLATE = Path(__file__).with_name("report.html.jinja")
CHARACTERS = 500


def compare(
    sources: Sequence[str],
    out: Path,
    data: str | None = None,
    metric: str = "exact_match",
    baseline: str | None = None,
    paper: bool = False,
    max_new_tokens: int | None = None,
    trust_remote_code: bool = False,
    pictures: bool = True,
) -> Comparison:
    sweeps = [folder for source in sources if (folder := sweep_in(source))]
    with claimed(out, COMPARISON):
        others = [source for source in sources if not is_sweep(source)]
        arms = read_arms(others, out, data, metric, max_new_tokens, trust_remote_code)
        summary = summarise(arms, metric, baseline, paper)
        for folder in sweeps:
            add_curves(summary, arms, folder)
        write_report(summary, arms, out, pictures)
    return summary


def write_report(summary: Comparison, arms: list[Arm], out: Path, pictures: bool = True) -> None:
    """The caller has claimed `out`."""
    files = {
        "results.md": sealed(tables.markdown(summary).encode(errors="backslashreplace")),
        "report.html": sealed(page(summary, arms, pictures).encode(errors="backslashreplace")),
        "accuracy.png": charts.against_length(summary, ".png") or charts.against_cost(summary, "visual_tokens", ".png"),
    }
    for name, content in files.items():
        if content:
            with atomic_file(out / name) as scratch:
                scratch.write_bytes(content)
        else:
            (out / name).unlink(missing_ok=True)
    summary["digests"] = write_for_papers(for_papers(summary, arms), out)
    summary["reports"] = [*(name for name in files if files[name]), *summary["digests"]]
    write_json(out / "results.json", summary)


def page(summary: Comparison, arms: list[Arm], pictures: bool = True) -> str:
    drawn: dict[str, bytes | None] = {cost: charts.against_cost(summary, cost) for cost in charts.COSTS}
    drawn |= {"intervals": charts.intervals(summary)}
    drawn |= {str(kind): charts.losses(arms, kind) for kind in charts.LOSSES}
    drawn |= {"lengths": charts.against_length(summary)}
    return Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True).render(
        summary=summary,
        title=subject_of(summary).title,
        tables=tables.all_tables(summary),
        charts={name: data_url(chart, "svg+xml") for name, chart in drawn.items() if chart},
        examples=examples.disagreements(arms, summary["tasks"], pictures, disputed_only=not shows_nothing(summary)),
        shows_nothing=shows_nothing(summary),
        characters=CHARACTERS,
    )
