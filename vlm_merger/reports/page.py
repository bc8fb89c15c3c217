"""Writes a comparison: report.html, which needs no other file, and beside it the same in other formats."""

import hashlib
import random
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from vlm_merger.data.media import data_url, thumbnails_of
from vlm_merger.model.errors import UserError
from vlm_merger.reports import tables
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.charts import chart_files
from vlm_merger.reports.drawing import SIGNED_HASH, is_unedited
from vlm_merger.reports.results import Answer, evaluated_set
from vlm_merger.reports.summary import Comparison, shows_nothing
from vlm_merger.support.files import atomic_file, digest, read_json, write_json
from vlm_merger.support.ownership import COMPARISON, is_foreign, sealed
from vlm_merger.support.terminal import log

TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
EXAMPLES = 12
RECORD = "results.json"
FILES = (
    "results.md", "report.html", "accuracy.png", "results.csv", "results.tex",
    "accuracy.pdf", "prefill.pdf", "differences.pdf", "losses.pdf",
)  # fmt: skip


def write_report(summary: Comparison, arms: list[Arm], out: Path, pictures: bool = True) -> None:
    """The caller has claimed `out`. A file that the user has put there or edited stays as it is."""
    earlier = earlier_report(out / RECORD)
    contents = chart_files(summary, arms)
    contents["report.html"] = sealed(page(summary, arms, contents, pictures))
    contents["results.md"] = sealed(tables.markdown_file(summary))
    contents["results.csv"] = tables.csv_file(summary)
    contents["results.tex"] = tables.latex_file(summary)
    known = {*earlier.get("digests", {}).values(), *map(hash_of, contents.values())}

    written = {}
    for name in FILES:
        if is_foreign(out / name, partial(is_ours, known=known)):
            log.print(f"Warning: {out / name} is yours, so it stays, and is not part of this comparison.")
        elif name in contents:
            write_if_changed(out / name, contents[name])
            written[name] = hash_of(contents[name])
        else:
            (out / name).unlink(missing_ok=True)
    summary["reports"] = list(written)
    summary["digests"] = written | {RECORD: findings_digest(summary)}
    if summary != earlier:
        write_json(out / RECORD, summary)
    if earlier and findings_digest(earlier) != findings_digest(summary):
        log.print(f"This replaces the report in {out}, which had {scores_in(earlier)}.")


def write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        with atomic_file(path) as scratch:
            scratch.write_bytes(content)


def hash_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def findings_digest(summary: Any) -> str:
    return digest({key: value for key, value in summary.items() if key not in ("reports", "digests")})


def scores_in(summary: dict[str, Any]) -> str:
    return ", ".join(f"{arm['name']} at {arm['score']:.1f}" for arm in summary["arms"])


def earlier_report(record: Path) -> dict[str, Any]:
    """Empty if there is none. The other files are known by it, so it cannot stay as an edited one of those does."""
    if not is_foreign(record, COMPARISON.files[RECORD]):
        if not record.exists() or not record.stat().st_size:
            return {}
        earlier = read_json(record)
        if earlier.get("digests", {}).get(RECORD) in (None, findings_digest(earlier)):  # earlier releases kept none
            return earlier
    raise UserError(f"{record} was edited, and your changes would be lost. Move it away, or choose another folder.")


def is_ours(path: Path, known: set[str]) -> bool:
    """By its hash, or else by the mark that it carries."""
    content = path.read_bytes()
    if hash_of(content) in known:
        return True
    if SIGNED_HASH.search(content):
        return is_unedited(path)
    return path.name in COMPARISON.files and COMPARISON.files[path.name](path)


def page(summary: Comparison, arms: list[Arm], charts: dict[str, bytes], pictures: bool) -> bytes:
    html = TEMPLATES.get_template("report.html.jinja").render(
        summary=summary,
        title=tables.title_of(summary),
        tables=tables.all_tables(summary),
        charts={name: data_url(chart, "image/svg+xml") for name, chart in charts.items() if name.endswith(".svg")},
        examples=examples(summary, arms, pictures),
        shows_nothing=shows_nothing(summary),
    )
    return html.encode(errors="backslashreplace")


def examples(summary: Comparison, arms: list[Arm], pictures: bool) -> list[dict[str, Any]]:
    """Drawn at random, from each task in turn, among the questions that the arms' first seeds score differently."""
    # A benchmark's result carries the pictures of some rows only, so those rows come first.
    carried: dict[str, Any] = next((arm.facts["pictures"] for arm in arms if "pictures" in arm.facts), {})
    by_task = []
    for task in summary["tasks"]:
        questions = shared_questions(arms, task)
        if not shows_nothing(summary):
            questions = [(row, answers) for row, answers in questions if is_disputed(answers)]
        random.Random(0).shuffle(questions)
        questions.sort(key=lambda question: str(question[0]) not in carried.get(task, {}))
        by_task.append([(task, row, answers) for row, answers in questions[:EXAMPLES]])
    in_turns = [question for turn in zip_longest(*by_task) for question in turn if question]
    return [
        {
            "task": tables.task_title(task),
            "pictures": (carried.get(task, {}).get(str(row)) or thumbnails(arms[0].facts, row)) if pictures else [],
            "answers": [(arm.name, answer) for arm, answer in zip(arms, answers, strict=True)],
        }
        for task, row, answers in in_turns[:EXAMPLES]
    ]


def shared_questions(arms: list[Arm], task: str) -> list[tuple[int, list[Answer]]]:
    """Each one's row, and the answer of each arm's first seed."""
    by_arm = [arm.results[0].tasks[task].answers for arm in arms]
    shared = []
    for row, turn in by_arm[0]:
        answers = [own[row, turn] for own in by_arm if (row, turn) in own]
        if len(answers) == len(arms) and len({answer.reference for answer in answers}) == 1:
            shared.append((row, answers))
    return shared


def is_disputed(answers: list[Answer]) -> bool:
    return len({answer.text if answer.score is None else answer.score for answer in answers}) > 1


def thumbnails(facts: dict[str, Any], position: int) -> list[str]:
    """Of a row's media, if the set that was evaluated is still there."""
    with suppress(ValueError, OSError):
        store = evaluated_set(facts)
        if store:
            row = store[position]
            return thumbnails_of(row.sample, row.roots)
    return []
