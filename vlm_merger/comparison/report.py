"""Writes a comparison: results.json, results.md, accuracy.png, and report.html, which needs no other file."""

import base64
import io
import random
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jinja2 import Template
from PIL import Image

from vlm_merger.comparison import charts, tables
from vlm_merger.comparison.arms import Arm
from vlm_merger.comparison.compare import add_curves, read_arms, summarise
from vlm_merger.comparison.report_wording import subject_of
from vlm_merger.comparison.sources import is_sweep, sweep_in
from vlm_merger.comparison.summary import Comparison
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.files import atomic_file, write_json
from vlm_merger.ownership import COMPARISON, claimed, sealed

TEMPLATE = Path(__file__).with_name("report.html.jinja")
EXAMPLES, PICTURES, THUMBNAIL, CHARACTERS = 12, 4, (320, 240), 500


def compare(
    sources: Sequence[str],
    out: Path,
    data: str | None = None,
    metric: str = "exact_match",
    baseline: str | None = None,
    paper: bool = False,
    max_new_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> Comparison:
    sweeps = [folder for source in sources if (folder := sweep_in(source))]
    with claimed(out, COMPARISON):
        others = [source for source in sources if not is_sweep(source)]
        arms = read_arms(others, out, data, metric, max_new_tokens, trust_remote_code)
        summary = summarise(arms, metric, baseline, paper)
        for folder in sweeps:
            add_curves(summary, arms, folder)
        write_report(summary, arms, out)
    return summary


def write_report(summary: Comparison, arms: list[Arm], out: Path) -> None:
    """The caller has claimed `out`."""
    files = {
        "results.md": sealed(tables.markdown(summary).encode(errors="backslashreplace")),
        "report.html": sealed(page(summary, arms).encode(errors="backslashreplace")),
        "accuracy.png": charts.against_length(summary, ".png") or charts.against_cost(summary, "visual_tokens", ".png"),
    }
    for name, content in files.items():
        if content:
            with atomic_file(out / name) as scratch:
                scratch.write_bytes(content)
        else:
            (out / name).unlink(missing_ok=True)
    summary["reports"] = [name for name in files if files[name]]
    write_json(out / "results.json", summary)


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def page(summary: Comparison, arms: list[Arm]) -> str:
    drawn: dict[str, bytes | None] = {cost: charts.against_cost(summary, cost) for cost in charts.COSTS}
    drawn |= {"intervals": charts.intervals(summary)}
    drawn |= {str(kind): charts.losses(arms, kind) for kind in charts.LOSSES}
    drawn |= {"lengths": charts.against_length(summary)}
    return Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True).render(
        summary=summary,
        title=subject_of(summary).title,
        tables=tables.all_tables(summary),
        charts={name: data_url(chart, "svg+xml") for name, chart in drawn.items() if chart},
        examples=disagreements(arms, summary["tasks"]),
        characters=CHARACTERS,
    )


def disagreements(arms: list[Arm], tasks: list[str]) -> list[dict[str, Any]]:
    """Drawn at random, from each task in turn, among the questions that the arms' first seeds score differently."""
    by_task = []
    for task in tasks:
        answers = [arm.results[0].tasks[task].answers for arm in arms]
        shared = [
            (task, key, [found[key] for found in answers]) for key in answers[0] if all(key in a for a in answers)
        ]
        disputed = [
            (task, key, given)
            for task, key, given in shared
            if len({answer.reference for answer in given}) == 1
            and len({answer.text if answer.score is None else answer.score for answer in given}) > 1
        ]
        by_task.append(random.Random(0).sample(disputed, min(len(disputed), EXAMPLES)))
    chosen = [example for turn in zip_longest(*by_task) for example in turn if example][:EXAMPLES]
    return [
        {
            "task": tables.task_title(task),
            "pictures": thumbnails(arms[0].facts, row),
            "answers": [(arm.name, answer) for arm, answer in zip(arms, given, strict=True)],
        }
        for task, (row, _), given in chosen
    ]


def thumbnails(facts: dict[str, Any], position: int) -> list[str]:
    """Of a row's media, if the set that was evaluated is still there."""
    urls = []
    with suppress(ValueError, OSError):
        store = Store(facts["data"], facts["split"]) if "data" in facts else None
        if (
            store
            and store.fingerprint == facts["data_fingerprint"]
            and facts.get("media_fingerprint") in (None, store.identity.get("media"))
        ):
            row = store[position]
            for media in row.sample.media[:PICTURES]:
                for frame in Reader(row.roots).decode(media, min(media.frames, PICTURES), Image.fromarray)[0]:
                    frame.thumbnail(THUMBNAIL)
                    frame.save(buffer := io.BytesIO(), "JPEG", quality=85)
                    urls.append(data_url(buffer.getvalue(), "jpeg"))
    return urls[:PICTURES]
