"""Benchmarks through lmms-eval's Python interface, which raises where its command line would exit with 0."""

import json
from argparse import Namespace
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

from rich.table import Table
from rich.text import Text

from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.benchmark_data import require_data, without_waiting
from vlm_merger.evaluation.lmms_plugin import NAME
from vlm_merger.evaluation.paper import KNOWN_TASKS, PAPER_SCORES, PAPER_TASKS, score, task_names
from vlm_merger.evaluation.prefill import time_prefill
from vlm_merger.evaluation.result import warnings_of
from vlm_merger.evaluation.scoring import describe_model
from vlm_merger.model.errors import UserError
from vlm_merger.support.reuse import Kept
from vlm_merger.support.settings import nearest


def find_tasks(names: str, include_path: Path | None) -> tuple[list[str], Any]:
    """`names` has commas between tasks. Returns them with the manager that knows them."""
    if not find_spec("lmms_eval"):
        raise UserError("Benchmarks need lmms-eval. In the checkout, run: pip install '.[eval]'")
    from lmms_eval.tasks import TaskManager

    tasks = task_names(names)
    folder = include_path and str(include_path)
    manager = TaskManager("ERROR", include_path=folder, include_defaults=False, model_name=NAME)
    if not set(tasks) <= set(manager.all_subtasks):  # reading the thousands that it ships takes many seconds
        manager = TaskManager("ERROR", include_path=folder, model_name=NAME)
    for task in tasks:
        if task not in manager.all_tasks:
            raise UserError(f"lmms-eval has no task {task!r}. Did you mean {nearest(task, manager.all_tasks)!r}?")
    return tasks, manager


@dataclass(frozen=True)
class Benchmarks:
    tasks: str  # with commas
    include_path: Path | None = None  # a folder of the user's own tasks
    limit: int | None = None
    max_new_tokens: int | None = None
    system: str | None = None
    batch_size: int = 16

    @property
    def inputs(self) -> dict[str, Any]:
        own = sorted(self.include_path.rglob("*")) if self.include_path else []
        files = [file for file in own if file.is_file() and "__pycache__" not in file.parts]
        return vars(self) | {"include_path": files, "batch_size": None}


def run_tasks(answerer: Answerer, settings: Benchmarks, out: Path, kept: Kept) -> dict[str, Any]:
    """Files that the tasks write themselves go to a folder beside `out`."""
    tasks, manager = find_tasks(settings.tasks, settings.include_path)
    require_data(tasks, manager, settings.include_path)
    from lmms_eval.evaluator import simple_evaluate

    from vlm_merger.evaluation.lmms_adapter import Adapter

    adapter = Adapter(
        answerer,
        settings.batch_size,
        max_new_tokens=settings.max_new_tokens,
        progress=kept,
        system_prompt=settings.system,
    )
    try:
        with without_waiting(tasks, manager):
            found = simple_evaluate(
                model=adapter,
                tasks=list(dict.fromkeys(tasks)),
                task_manager=manager,
                limit=settings.limit,
                bootstrap_iters=0,
                verbosity="ERROR",
                cli_args=Namespace(output_path=str(out.with_name(f"{out.stem}-files")), process_with_media=False),
            )
    except (Exception, SystemExit) as error:
        raise UserError(f"lmms-eval failed: {type(error).__name__}: {error}") from error

    scores = {task: score(task, metrics, found["samples"].get(task, [])) for task, metrics in found["results"].items()}
    empty = [task for task in found["samples"] if not scores[task]["metrics"] and not scores[task]["rows"]]
    if empty:
        raise UserError(f"lmms-eval gave neither scores nor answers for {', '.join(empty)}.")
    facts = describe_model(answerer, kept)
    result = facts | {
        "settings": {
            "tasks": tasks,
            "limit": settings.limit,
            "batch_size": settings.batch_size,
            "max_new_tokens": settings.max_new_tokens,
            "system": settings.system,
            "generation": {task: config.get("generation_kwargs") for task, config in found["configs"].items()},
            "versions": {name: version(name) for name in ("vlm-merger", "lmms-eval", "transformers", "torch")},
        },
        "mean": mean(scores[task]["score"] for task in PAPER_TASKS) if PAPER_TASKS.keys() <= scores.keys() else None,
        "paper": dict(zip(PAPER_TASKS, PAPER_SCORES.get(facts["merger"], ()), strict=False)),
        "visual_tokens": mean(adapter.visual_tokens or [0]),
        "prefill": time_prefill(answerer, adapter.timed, kept),
        "questions": len(adapter.visual_tokens),
        "cut": adapter.cut,
        "tasks": scores,
        "pictures": adapter.pictures,
        "hashes": adapter.hashes,
    }
    result["warnings"] = warnings_of(result)
    return json.loads(
        json.dumps(result, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )


def render(result: dict[str, Any]) -> Table:
    notes = []
    if result["paper"]:
        notes.append(f"The paper's column is its own report for {result['merger']} at 4B.")
    if result["settings"]["limit"]:
        notes.append(f"Only {result['settings']['limit']} rows of each task ran.")
    table = Table("task", box=None, pad_edge=False, caption=" ".join(notes), caption_justify="left")
    for title in ("this model", "the paper"):
        table.add_column(title, justify="right")
    for task, found in result["tasks"].items():
        if found["score"] is None:
            for key, value in found["metrics"].items():
                table.add_row(Text(f"{task} ({key.removesuffix(',none')})"), f"{value:.4g}")
        else:
            paper = result["paper"].get(task)
            table.add_row(KNOWN_TASKS[task].title, f"{found['score']:.2f}", f"{paper:.2f}" if paper else "")
    if result["mean"] is not None:
        table.add_row(
            "mean", f"{result['mean']:.2f}", f"{mean(result['paper'].values()):.2f}" if result["paper"] else ""
        )
    return table
