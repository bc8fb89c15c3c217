"""Results side by side: the content of results.json."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev

from vlm_merger.evaluation.metrics import METRICS
from vlm_merger.evaluation.paper import PAPER_SCORES, PAPER_TASKS
from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm, choose_baseline, unfairness
from vlm_merger.reports.curves import read_curves, score_at
from vlm_merger.reports.results import Result, leave_out_unreadable, read_result
from vlm_merger.reports.statistics import difference, pareto_front
from vlm_merger.reports.summary import (
    ATTENTION,
    NOT_COMPARABLE,
    PAPER_NEEDLES,
    TOO_FEW,
    ArmSummary,
    Comparison,
    is_undecidable,
)

FORMAT_VERSION = 1


def summarise(arms: list[Arm], metric: str, baseline_name: str | None = None, paper: bool = False) -> Comparison:
    results = [result for arm in arms for result in arm.results]
    left_out = leave_out_unreadable(results)
    every = list(dict.fromkeys(task for result in results for task in result.tasks))
    tasks = [task for task in every if all(task in result.tasks for result in results)]
    if not tasks:
        have = "; ".join(f"{arm.name} has {', '.join(arm.results[0].tasks) or 'none'}" for arm in arms)
        if left_out:
            raise UserError("No question's media could be read for every arm. Restore them, and evaluate again.")
        raise UserError(f"The results share no task: {have}. Evaluate them on the same set.")
    baseline = choose_baseline(arms, baseline_name)
    lengths = sorted(set.intersection(*(set(result.lengths) for result in results)))
    usual = ATTENTION.baseline if lengths else "MLP {0}×{0}".format(arms[0].stock_size)
    warnings = [f"No arm is {usual}, so the baseline is {arms[0].name}. --baseline chooses another."] * (not baseline)
    baseline = baseline or arms[0]
    rows = [describe(arm, baseline, tasks) for arm in arms]
    front = pareto_front({row["name"]: (row["visual_tokens"], row["score"]) for row in rows if row["visual_tokens"]})
    if is_undecidable(rows):
        front = []

    warnings += [f"{task} is left out, since not every arm has it." for task in every if task not in tasks]
    warnings += unreadable_note(left_out)
    warnings += unfairness(arms, baseline) + [note for result in results for note in result.notes]
    for row in rows:
        row["pareto"] = row["name"] in front and any(other["score"] for other in rows)
        warnings += caveats(row, baseline.name, tasks)
    if len(arms) > 1 and all(is_unmarked(result) for result in results):
        warnings.append(
            "These results do not say which rows share a picture, and their set is gone or changed. "
            "If some do, the intervals are too narrow."
        )
    machines = sorted({result.facts["prefill"]["machine"] for result in results if result.facts.get("prefill")})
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
        "paper": {name: dict(zip(PAPER_TASKS, row, strict=True)) for name, row in PAPER_SCORES.items()}
        if paper
        else None,
    }
    if lengths:
        summary |= {"metric": "substring match", "lengths": lengths, "paper": PAPER_NEEDLES if paper else None}
    if shows_nothing(summary):
        why = why_zero(results, metric)
        summary["warnings"].insert(0, f"Every arm scores 0, so this comparison shows nothing. {why}")
    return summary


def unreadable_note(left_out: int) -> list[str]:
    text = f"{left_out:,} questions are left out for every arm, since their media could be read for only some."
    return [text] if left_out else []


def is_unmarked(result: Result) -> bool:
    """Whether it is an older result on a prepared set, whose rows' pictures can no longer be told."""
    return "data" in result.facts and not result.lengths and any("hashes" not in row for row in result.facts["rows"])


def shows_nothing(summary: Comparison) -> bool:
    return not any(arm["score"] for arm in summary["arms"])


def why_zero(results: list[Result], metric: str) -> str:
    rows = [row for result in results for row in result.facts.get("rows", [])]
    if rows and all("error" in row for row in rows):
        return f"No question's media could be read: {rows[0]['error']}"
    if rows and not any(row["answer"] for row in rows):
        return "Every answer is empty."
    reasons = []
    if 2 * sum(row.get("cut", False) for row in rows) > len(rows):
        reasons.append("Most answers hit the length limit, which --max-new-tokens raises.")
    if milder := [name for name in METRICS if name != metric and any(row.get(name) for row in rows)]:
        reasons.append(f"No answer earns anything by {metric}, but some do by {' and '.join(milder)}: try --metric.")
    return " ".join(reasons) or "No answer is near its reference: the models need more training, or another prompt."


def add_curves(summary: Comparison, arms: list[Arm], folder: Path) -> None:
    """A sweep's, if it asked the arms' questions."""

    def questions(result: Result) -> dict[str, list[str]]:
        return {name: [answer.reference for answer in task.answers.values()] for name, task in result.tasks.items()}

    asked, metric = arms[0].results[0], summary["metric"]
    for curve in read_curves(folder, metric) if metric in METRICS else []:
        swept = read_result(folder / curve["points"][0]["file"], metric)
        if questions(swept) == questions(asked) and swept.facts["data_fingerprint"] == asked.facts["data_fingerprint"]:
            summary.setdefault("smaller_pictures", []).append(curve)
    if not (found := summary.get("smaller_pictures")):
        summary["warnings"].append(f"The sweep {folder} is left out, since it has not answered the arms' questions.")
        return
    for row in summary["arms"]:
        row["smaller_pictures"] = score_at(found[0], row["visual_tokens"] or 0)


def describe(arm: Arm, baseline: Arm, tasks: list[str]) -> ArmSummary:
    """Scores run from 0 to 100. Each task weighs the same."""
    scores, first = arm.scores(tasks), arm.results[0]
    return {
        "name": arm.name,
        "merger": arm.facts.get("merger"),
        "merger_spec": arm.facts.get("merger_spec"),
        "merger_parameters": arm.facts.get("merger_parameters"),
        "shrink": arm.shrink,
        "lr": [stage["lr"] for stage in first.training],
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
    }


def caveats(arm: ArmSummary, baseline: str, tasks: list[str]) -> Iterator[str]:
    unpaired = [task for task in tasks if task not in (arm["difference"]["tasks"] if arm["difference"] else [])]
    if unpaired and arm["name"] != baseline:
        yield (
            f"{arm['name']}'s difference leaves out {', '.join(unpaired)}: "
            "the questions differ, or have no scores of their own."
        )
    found = arm["difference"]
    if found and found["verdict"] == TOO_FEW:
        yield f"Too few to tell: {found['reason']}"
    elif found and found["verdict"] == NOT_COMPARABLE:
        yield f"{arm['name']} and {baseline} get no verdict, since {found['reason']}"
    rates = [trial["lr"] for trial in arm["search"] or []]
    if rates and arm["lr"][0] in (min(rates), max(rates)):
        yield f"{arm['name']}'s best learning rate, {arm['lr'][0]:g}, is at the edge of its search."
