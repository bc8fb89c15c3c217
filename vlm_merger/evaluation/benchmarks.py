"""Benchmarks through lmms-eval's Python interface, which raises where its command line would exit with 0."""

import json
import math
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

from rich.table import Table
from rich.text import Text

from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.lmms_plugin import NAME
from vlm_merger.evaluation.paper import PAPER_SCORES, PAPER_TASKS, Benchmark
from vlm_merger.evaluation.scoring import describe_model
from vlm_merger.settings import nearest

KNOWN_TASKS = PAPER_TASKS | {
    "videomme": Benchmark("Video-MME", "videomme_perception_score,none", 100),
    "mlvu_dev": Benchmark("MLVU", "mlvu_percetion_score,none", 100),
    "longvideobench_val_v": Benchmark("LongVideoBench", "lvb_acc,none"),
}


def run_tasks(
    load: Callable[[], Answerer], names: str, out: Path, include_path: Path | None, limit: int | None, batch_size: int
) -> dict[str, Any]:
    """`names` has commas between tasks. Files that the tasks write themselves go to a folder beside `out`."""
    if not find_spec("lmms_eval"):
        raise ValueError("--tasks needs lmms-eval. In the checkout, run: pip install '.[eval]'")
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.tasks import TaskManager

    from vlm_merger.evaluation.lmms_adapter import Adapter

    tasks = [task for name in names.split(",") for task in (PAPER_TASKS if name.strip() == "paper" else [name.strip()])]
    manager = TaskManager("ERROR", include_path=include_path and str(include_path), model_name=NAME)
    for task in tasks:
        if task not in manager.all_tasks:
            raise ValueError(f"lmms-eval has no task {task!r}. Did you mean {nearest(task, manager.all_tasks)!r}?")
    answerer = load()
    try:
        found = simple_evaluate(
            model=Adapter(answerer, batch_size),
            tasks=list(dict.fromkeys(tasks)),
            task_manager=manager,
            limit=limit,
            bootstrap_iters=0,
            verbosity="ERROR",
            cli_args=Namespace(output_path=str(out.with_name(f"{out.stem}-files")), process_with_media=False),
        )
    except (Exception, SystemExit) as error:
        raise ValueError(f"lmms-eval failed: {type(error).__name__}: {error}") from error

    scores = {task: score(task, metrics, found["samples"].get(task, [])) for task, metrics in found["results"].items()}
    if empty := [task for task in found["samples"] if not scores[task]["metrics"] and not scores[task]["rows"]]:
        raise ValueError(f"lmms-eval gave neither scores nor answers for {', '.join(empty)}.")
    result = describe_model(answerer) | {
        "settings": {
            "tasks": tasks,
            "limit": limit,
            "batch_size": batch_size,
            "generation": {task: config.get("generation_kwargs") for task, config in found["configs"].items()},
            "versions": {name: version(name) for name in ("vlm-merger", "lmms-eval", "transformers", "torch")},
        },
        "mean": mean(scores[task]["score"] for task in PAPER_TASKS) if PAPER_TASKS.keys() <= scores.keys() else None,
        "paper": dict(zip(PAPER_TASKS, PAPER_SCORES.get(describe_model(answerer)["merger"], ()), strict=False)),
        "tasks": scores,
    }
    return json.loads(
        json.dumps(result, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )


def score(task: str, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> dict[str, Any]:
    """`score` runs from 0 to 100. It is None for a task whose scale we do not know."""
    numbers = {
        key: float(value)
        for key, value in metrics.items()
        if "," in key and "stderr" not in key and isinstance(value, int | float) and math.isfinite(value)
    }
    scaled = None
    if benchmark := KNOWN_TASKS.get(task):
        if benchmark.key not in numbers:
            raise ValueError(f"lmms-eval gave no {benchmark.key} for {task}.")
        scaled = numbers[benchmark.key] * 100 / benchmark.top
        if task == "ocrbench":  # lmms-eval divides by 1,000, however many rows it ran
            scaled *= 1000 / len(samples)
    names = {key.partition(",")[0] for key in numbers}
    rows = [
        {"doc_id": sample["doc_id"], "answer": sample["filtered_resps"], "reference": sample["target"]}
        | {name: sample[name] for name in sorted(names) if name in sample}
        for sample in samples
    ]
    return {"score": scaled, "metrics": numbers, "rows": rows}


def render(result: dict[str, Any]) -> Table:
    notes = [f"The paper's column is its own report for {result['merger']} at 4B."] * bool(result["paper"])
    notes += [f"Only {result['settings']['limit']} rows of each task ran."] * bool(result["settings"]["limit"])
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
