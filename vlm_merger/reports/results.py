"""Evaluations from anywhere, in one form: `eval --data`, `eval --tasks`, `lm eval`, and lmms-eval's own files."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_merger.checkpoints.record import Stage
from vlm_merger.data.reading.json_rows import read_json_rows
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Store
from vlm_merger.evaluation.choices import bare
from vlm_merger.evaluation.metrics import METRICS, is_choice, scores_of
from vlm_merger.evaluation.paper import KNOWN_TASKS, score
from vlm_merger.evaluation.result import FORMAT_VERSION, is_unreadable
from vlm_merger.evaluation.statistics import hashes_of_row
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json

SHARES = ("exact_match", "anls", "relaxed_overall")  # metrics of lmms-eval that run from 0 to 1 in any task


@dataclass(frozen=True)
class Answer:
    score: float | None  # from 0 to 1; None where the task gives only a total
    question: str
    reference: str
    text: str
    hashes: tuple[str, ...] = ()  # of its pictures, where they are known
    unreadable: bool = False


@dataclass(frozen=True)
class Task:
    score: float  # from 0 to 100
    answers: dict[tuple[int, int], Answer]  # by row and turn

    @classmethod
    def of(cls, answers: dict[tuple[int, int], Answer]) -> "Task":
        return cls(100 * sum(answer.score or 0 for answer in answers.values()) / len(answers), answers)


@dataclass
class Result:
    path: Path
    facts: dict[str, Any]  # the file's content
    tasks: dict[str, Task]
    notes: list[str] = field(default_factory=list)

    @property
    def training(self) -> list[Stage]:
        return self.facts.get("training") or []

    @property
    def seeds(self) -> list[int]:
        return [stage["settings"]["seed"] for stage in self.training]

    @property
    def settings(self) -> dict[str, Any]:
        return self.facts.get("settings", {})

    @property
    def family(self) -> str:
        return self.facts.get("family", "qwen3_vl")

    @property
    def is_served(self) -> bool:
        return "server" in self.facts

    @property
    def is_of_eval(self) -> bool:
        return "resolution" in self.facts or self.is_served

    def is_like_family(self, other: "Result") -> bool:
        """A server's model may be of any."""
        return self.is_served or other.is_served or self.family == other.family

    @property
    def shrink(self) -> float:
        return self.facts.get("resolution", {}).get("shrink", 1)

    @property
    def boldness(self) -> int:
        return self.facts.get("resolution", {}).get("boldness", 0)

    @property
    def lengths(self) -> list[int]:
        """Of the needle tasks. Only a result of `lm eval` has any."""
        return self.settings.get("lengths", [])

    @property
    def origin(self) -> str:
        """lmms-eval adds a file to a model's folder each time it runs, and those share their origin."""
        if "format_version" in self.facts:
            return str(self.path.resolve())
        config = self.facts.get("config", {})
        return str([self.path.resolve().parent, config.get("model"), config.get("model_args")])

    def by_stage(self, *keys: str) -> list[list[Any]]:
        """Those settings of each stage of its training."""
        return [[stage["settings"].get(key) for key in keys] for stage in self.training]

    def answers(self) -> Iterator[tuple[tuple[str, tuple[int, int]], Answer]]:
        """Each with its task, and its key there."""
        for name, task in self.tasks.items():
            for key, answer in task.answers.items():
                yield (name, key), answer

    def updated(self, later: "Result") -> "Result":
        notes = [f"{task} ran more than once; {later.path} counts." for task in later.tasks if task in self.tasks]
        return Result(later.path, later.facts, self.tasks | later.tasks, [*self.notes, *later.notes, *notes])


def read_result(path: Path, metric: str) -> Result:
    """`metric` chooses among the scores of `eval --data`."""
    facts = read_json(path)
    try:
        if facts.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{path} has format {facts['format_version']}. Upgrade vlm-merger to open it.")
        if "attention" in facts:
            return Result(path, facts, tasks_by_source(facts["rows"], "found"))
        if "rows" in facts:
            add_hashes(facts)
            return Result(path, facts, tasks_by_source(facts["rows"], metric))
        scored = facts["tasks"] if "format_version" in facts else lmms_tasks(path, facts)
        hashes = facts.get("hashes", {})
        tasks = {name: benchmark_task(name, task, hashes.get(name, {})) for name, task in scored.items()}
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is neither a result of `vlm-merger eval` nor lmms-eval's results.json.") from None
    notes = [f"{name} is left out, since its scale is unknown." for name, task in tasks.items() if not task]
    return Result(path, facts, {name: task for name, task in tasks.items() if task}, notes)


def evaluated_set(facts: dict[str, Any]) -> Store | None:
    """The set of a result, if it is still there as it was."""
    with suppress(KeyError, ValueError, OSError):
        store = Store(facts["data"], facts["split"], facts.get("media_root"))
        has_same_media = facts.get("media_fingerprint") in (None, store.identity.get("media"))
        if store.fingerprint == facts["data_fingerprint"] and has_same_media:
            return store
    return None


def add_hashes(facts: dict[str, Any]) -> None:
    """An older result does not say which of its rows share a picture, but its set does."""
    lacking = [row for row in facts["rows"] if "hashes" not in row]
    store = evaluated_set(facts) if lacking else None
    if store:
        for row in lacking:
            row["hashes"] = hashes_of_row(store[row["position"]])


def score_of(row: dict[str, Any], metric: str) -> float:
    """By today's rule. An older result may lack the metric, and took choices and lead-ins word for word."""
    if metric not in METRICS:
        return row[metric]
    question, answer = row["question"], row["answer"]
    references = row.get("references") or [row["reference"]]
    if metric not in row or (answer and (bare(answer) != answer or is_choice(question, references))):
        return scores_of(question, answer, references)[metric]
    return row[metric]


def tasks_by_source(rows: list[dict[str, Any]], metric: str) -> dict[str, Task]:
    sources: dict[str, dict[tuple[int, int], Answer]] = defaultdict(dict)
    for row in rows:
        said = row["answer"] or row.get("error", "")
        hashes = tuple(row.get("hashes", ()))
        answer = Answer(score_of(row, metric), row["question"], row["reference"], said, hashes, is_unreadable(row))
        sources[row["source"]][row["position"], row["turn"]] = answer
    return {name: Task.of(answers) for name, answers in sources.items()}


def leave_out_unreadable(results: list[Result]) -> int:
    """Takes from all results the questions whose media only some of them could read, and returns their number."""
    answers = [((*key, answer.question), answer) for result in results for key, answer in result.answers()]
    uneven = {key for key, answer in answers if answer.unreadable}
    uneven &= {key for key, answer in answers if not answer.unreadable}
    if not uneven:
        return 0
    for result in results:
        for name, task in list(result.tasks.items()):
            kept = {key: answer for key, answer in task.answers.items() if (name, key, answer.question) not in uneven}
            if kept and len(kept) < len(task.answers):
                result.tasks[name] = Task.of(kept)
            elif task.answers and not kept:
                del result.tasks[name]
        result.facts["unreadable"] = sum(answer.unreadable for _, answer in result.answers())
    return len(uneven)


def lmms_tasks(path: Path, facts: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Its answers lie beside the results, if it ran with --log_samples."""
    groups = facts.get("group_subtasks", {})
    members = {task for group in groups.values() for task in group}
    tasks = {}
    for name, metrics in facts["results"].items():
        if groups.get(name) and name not in members:  # a group would count its tasks twice
            continue
        file = path.with_name(f"{path.name.removesuffix('_results.json')}_samples_{name}.jsonl")
        samples = list(read_samples(file)) if file.exists() else []
        counts = facts.get("n-samples", {}).get(name, {})
        rows = len(samples) or counts.get("effective", 0)
        if 0 < rows < 1:  # --limit may be a share
            rows = math.ceil(rows * counts["original"])
        tasks[name] = score(name, metrics, samples, rows)
    return tasks


def read_samples(file: Path) -> Iterator[dict[str, Any]]:
    for line, row in read_json_rows(file):
        if isinstance(row, BadRow):
            raise UserError(f"{file}, line {line}: {row}")
        yield row


def benchmark_task(name: str, task: dict[str, Any], hashes: dict[str, list[str]]) -> Task | None:
    """A task that we do not know counts by its first metric, if that is the mean of rows between 0 and 1."""
    key = KNOWN_TASKS[name].key if name in KNOWN_TASKS else next(iter(task["metrics"]), "")
    metric = key.partition(",")[0]
    answers = {}
    for row in task["rows"]:
        pictures = hashes.get(str(row["doc_id"])) or [f"{name}/{logged}" for logged in row.get("hashes", ())]
        question, reference, said = (text(row[part]) for part in ("question", "reference", "answer"))
        answers[row["doc_id"], 0] = Answer(row_score(row.get(metric)), question, reference, said, tuple(pictures))
    if task["score"] is not None:
        return Task(task["score"], answers)
    if not key:
        return None
    total = task["metrics"][key]
    scores = [answer.score for answer in answers.values() if answer.score is not None]
    is_mean = scores and abs(sum(scores) / len(answers) - total) < 1e-4
    return Task(100 * total, answers) if is_mean or (metric in SHARES and 0 <= total <= 1) else None


def row_score(entry: Any) -> float | None:
    """From what a row's task stored under the metric's name. None where only the total is known."""
    if isinstance(entry, dict):
        entry = entry.get("score", entry.get("is_correct"))
    return float(entry) if isinstance(entry, int | float) and 0 <= entry <= 1 else None


def text(value: Any) -> str:
    """lmms-eval wraps a single answer in lists."""
    return " | ".join(map(text, value)) if isinstance(value, list) else str(value)
