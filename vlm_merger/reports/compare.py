"""Results side by side: the content of results.json."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev

from vlm_merger.evaluation.metrics import METRICS
from vlm_merger.evaluation.paper import PAPER_NEEDLES, PAPER_SCORES, PAPER_TASKS
from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm, choose_baseline, unfairness
from vlm_merger.reports.curves import read_curves, score_at
from vlm_merger.reports.results import Result, leave_out_unreadable, read_result
from vlm_merger.reports.statistics import difference, pareto_front
from vlm_merger.reports.summary import NOT_COMPARABLE, TOO_FEW, ArmSummary, Comparison, is_undecided, shows_nothing

FORMAT_VERSION = 1


def summarise(arms: list[Arm], metric: str, baseline_name: str | None = None, paper: bool = False) -> Comparison:
    results = [result for arm in arms for result in arm.results]
    left_out = leave_out_unreadable(results)
    all_tasks = list(dict.fromkeys(task for result in results for task in result.tasks))
    tasks = [task for task in all_tasks if all(task in result.tasks for result in results)]
    if not tasks and left_out:
        raise UserError("No question's media could be read for every arm. Restore them, and evaluate again.")
    if not tasks:
        have = "; ".join(f"{arm.name} has {', '.join(arm.results[0].tasks) or 'none'}" for arm in arms)
        raise UserError(f"The results share no task: {have}. Evaluate them on the same set.")
    lengths = sorted(set.intersection(*(set(result.lengths) for result in results)))
    machines = sorted({result.facts["prefill"]["machine"] for result in results if result.facts.get("prefill")})

    warnings = []
    baseline = choose_baseline(arms, baseline_name)
    if not baseline:
        baseline = arms[0]
        usual = "attention pooling" if lengths else baseline.stock_merger.upper()
        warnings.append(f"No arm is {usual}, so the baseline is {baseline.name}. --baseline chooses another.")
    rows = [describe(arm, baseline, tasks) for arm in arms]
    warnings += [f"{task} is left out, since not every arm has it." for task in all_tasks if task not in tasks]
    warnings += unreadable_note(left_out)
    warnings += unfairness(arms, baseline)
    warnings += [note for result in results for note in result.notes]
    warnings += [warning for row in rows for warning in caveats(row, baseline.name, tasks)]
    if len(arms) > 1 and all(map(lacks_hashes, results)):
        warnings.append(
            "These results do not say which rows share a picture, and their set is gone or changed. "
            "If some do, the intervals are too narrow."
        )
    if len(machines) > 1:
        warnings.append(f"Prefill times come from different machines: {'; '.join(machines)}.")

    summary: Comparison = {
        "format_version": FORMAT_VERSION,
        "metric": metric if any("rows" in result.facts for result in results) else "each task's own",
        "baseline": baseline.name,
        "tasks": tasks,
        "questions": {task: len(baseline.results[0].tasks[task].answers) for task in tasks},
        "machines": machines,
        "warnings": list(dict.fromkeys(warnings)),
        "arms": rows,
        "paper": None,
    }
    if paper:
        by_merger = {name: dict(zip(PAPER_TASKS, scores, strict=True)) for name, scores in PAPER_SCORES.items()}
        summary["paper"] = PAPER_NEEDLES if lengths else by_merger
    if lengths:
        summary |= {"metric": "substring match", "lengths": lengths}
    if shows_nothing(summary):
        why = why_zero(results, metric)
        summary["warnings"].insert(0, f"Every arm scores 0, so this comparison shows nothing. {why}")
    elif not any(is_undecided(row) or not row["visual_tokens"] for row in rows):
        points = {row["name"]: (row["visual_tokens"] or 0, row["score"]) for row in rows}
        for row in rows:
            row["pareto"] = row["name"] in pareto_front(points)
    return summary


def describe(arm: Arm, baseline: Arm, tasks: list[str]) -> ArmSummary:
    """Scores run from 0 to 100. Each task weighs the same."""
    scores = arm.scores(tasks)
    return {
        "name": arm.name,
        "merger": arm.facts.get("merger"),
        "merger_spec": arm.facts.get("merger_spec"),
        "merger_parameters": arm.facts.get("merger_parameters"),
        "shrink": arm.shrink,
        "lr": [stage["lr"] for stage in arm.results[0].training],
        "search": arm.facts.get("search"),
        "visual_tokens": arm.visual_tokens,
        "prefill_ms": arm.prefill_ms,
        "score": mean(scores),
        "seed_deviation": stdev(scores) if len(scores) > 1 else None,
        "tasks": {task: mean(arm.scores([task])) for task in tasks},
        "runs": [
            {"file": str(result.path), "seeds": result.seeds, "score": score}
            for result, score in zip(arm.results, scores, strict=True)
        ],
        "difference": None if arm is baseline else difference(arm, baseline, tasks),
        "pareto": False,
    }


def caveats(arm: ArmSummary, baseline: str, tasks: list[str]) -> Iterator[str]:
    name, found = arm["name"], arm["difference"]
    unpaired = [task for task in tasks if not found or task not in found["tasks"]]
    if unpaired and name != baseline:
        why = "the questions differ, or have no scores of their own"
        yield f"{name}'s difference leaves out {', '.join(unpaired)}: {why}."
    if found and found["verdict"] == TOO_FEW:
        yield f"Too few to tell: {found['reason']}"
    if found and found["verdict"] == NOT_COMPARABLE:
        yield f"{name} and {baseline} get no verdict, since {found['reason']}"
    rates = [trial["lr"] for trial in arm["search"] or []]
    if rates and arm["lr"][0] in (min(rates), max(rates)):
        yield f"{name}'s best learning rate, {arm['lr'][0]:g}, is at the edge of its search."


def unreadable_note(left_out: int) -> list[str]:
    text = f"{left_out:,} questions are left out for every arm, since their media could be read for only some."
    return [text] if left_out else []


def lacks_hashes(result: Result) -> bool:
    """Whether it is an older result on a prepared set, whose rows' pictures can no longer be told."""
    return "data" in result.facts and not result.lengths and any("hashes" not in row for row in result.facts["rows"])


def why_zero(results: list[Result], metric: str) -> str:
    rows = [row for result in results for row in result.facts.get("rows", [])]
    if rows and all("error" in row for row in rows):
        return f"No question's media could be read: {rows[0]['error']}"
    if rows and not any(row["answer"] for row in rows):
        return "Every answer is empty."
    reasons = []
    if 2 * sum(row.get("cut", False) for row in rows) > len(rows):
        reasons.append("Most answers hit the length limit, which --max-new-tokens raises.")
    milder = [name for name in METRICS if name != metric and any(row.get(name) for row in rows)]
    if milder:
        reasons.append(f"No answer earns anything by {metric}, but some do by {' and '.join(milder)}: try --metric.")
    return " ".join(reasons) or "No answer is near its reference: the models need more training, or another prompt."


def add_curves(summary: Comparison, arms: list[Arm], folder: Path) -> None:
    """Those of the sweep in `folder`, if it asked the arms' questions."""

    def asked(result: Result) -> object:
        references = {name: [a.reference for a in task.answers.values()] for name, task in result.tasks.items()}
        return references, result.facts.get("data_fingerprint")

    metric = summary["metric"]
    curves = read_curves(folder, metric) if metric in METRICS else []
    for curve in curves:
        if asked(read_result(folder / curve["points"][0]["file"], metric)) == asked(arms[0].results[0]):
            summary.setdefault("smaller_pictures", []).append(curve)
    if "smaller_pictures" not in summary:
        summary["warnings"].append(
            f"The sweep {folder} is left out, since no smaller pictures in it have answered all the arms' questions. "
            "Sweep the same data, with --visual-tokens."
        )
        return
    for row in summary["arms"]:
        row["smaller_pictures"] = score_at(summary["smaller_pictures"][0], row["visual_tokens"] or 0)
