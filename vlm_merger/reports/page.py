"""Writes a comparison: its results in several formats, and report.html, which needs no other file."""

import random
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jinja2 import Template

from vlm_merger.data.thumbnails import data_url, thumbnails_of
from vlm_merger.reports import charts, tables
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.compare import shows_nothing
from vlm_merger.reports.for_papers import for_papers, write_for_papers
from vlm_merger.reports.results import Answer, evaluated_set
from vlm_merger.reports.summary import Comparison, subject_of
from vlm_merger.reports.tables import task_title
from vlm_merger.support.files import atomic_file, write_json
from vlm_merger.support.ownership import sealed

EXAMPLES = 12


def is_disputed(given: list[Answer]) -> bool:
    return len({answer.text if answer.score is None else answer.score for answer in given}) > 1


def disagreements(
    arms: list[Arm], tasks: list[str], pictures: bool = True, disputed_only: bool = True
) -> list[dict[str, Any]]:
    """Drawn at random, from each task in turn, among the questions that the arms' first seeds score differently.

    A benchmark's result carries the pictures of some rows only, so those come first.
    """
    by_task, facts = [], arms[0].facts
    carried: dict[str, Any] = next((arm.facts["pictures"] for arm in arms if "pictures" in arm.facts), {})
    for task in tasks:
        answers = [arm.results[0].tasks[task].answers for arm in arms]
        shared = [(key[0], [found[key] for found in answers]) for key in answers[0] if all(key in a for a in answers)]
        wanted = [
            (task, row, given)
            for row, given in shared
            if len({answer.reference for answer in given}) == 1 and (is_disputed(given) or not disputed_only)
        ]
        random.Random(0).shuffle(wanted)
        by_task.append(sorted(wanted, key=lambda found: str(found[1]) not in carried.get(found[0], {}))[:EXAMPLES])
    return [
        {
            "task": task_title(task),
            "pictures": (carried.get(task, {}).get(str(row)) or thumbnails(facts, row)) if pictures else [],
            "answers": [(arm.name, answer) for arm, answer in zip(arms, given, strict=True)],
        }
        for task, row, given in [example for turn in zip_longest(*by_task) for example in turn if example][:EXAMPLES]
    ]


def thumbnails(facts: dict[str, Any], position: int) -> list[str]:
    """Of a row's media, if the set that was evaluated is still there."""
    with suppress(ValueError, OSError):
        if store := evaluated_set(facts):
            row = store[position]
            return thumbnails_of(row.sample, row.roots)
    return []


TEMPLATE = Path(__file__).with_name("report.html.jinja")
CHARACTERS = 500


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
        examples=disagreements(arms, summary["tasks"], pictures, disputed_only=not shows_nothing(summary)),
        shows_nothing=shows_nothing(summary),
        characters=CHARACTERS,
    )
