"""A comparison's tables, and the Markdown, LaTeX and CSV files that hold them."""

from statistics import mean

from vlm_merger.evaluation.paper import KNOWN_TASKS, PAPER_TASKS
from vlm_merger.reports.summary import ArmSummary, Comparison, Trial
from vlm_merger.support.files import csv_bytes
from vlm_merger.support.tables import Table, escape_latex, escape_markdown


def shown(value: float | None, form: str = ".1f") -> str:
    return "" if value is None else format(value, form).replace("-", "−")


def span(interval: list[float] | None, form: str = "+.1f") -> str:
    return " to ".join(shown(end, form) for end in interval or [])


def title_of(summary: Comparison) -> str:
    return "Attention compared" if "lengths" in summary else "Mergers compared"


def task_title(task: str) -> str:
    return KNOWN_TASKS[task].title if task in KNOWN_TASKS else task


def verdict(arm: ArmSummary, baseline: str) -> str:
    difference = arm["difference"]
    if not difference:
        return "baseline" if arm["name"] == baseline else "cannot be paired"
    if difference["with_seeds"] or "reason" in difference:
        return difference["verdict"]
    return f"{difference['verdict']} (one seed)"


def score_with_deviation(arm: ArmSummary) -> str:
    if arm["seed_deviation"] is None:
        return shown(arm["score"])
    return f"{arm['score']:.1f} ± {arm['seed_deviation']:.1f}"


def overview(summary: Comparison) -> Table:
    arms = summary["arms"]
    note = (
        f"The score is the mean of the tasks, from 0 to 100 (metric: {summary['metric']}), ± its standard deviation "
        f"over seeds. The difference is against {summary['baseline']}."
    )
    if any(arm["pareto"] for arm in arms):
        note += " ★ marks the Pareto front of score and visual tokens."
    table = Table("Overview", note)
    table.add("arm", (f"{arm['name']} ★" if arm["pareto"] else arm["name"] for arm in arms))
    table.add("tokens", (shown(arm["visual_tokens"], ",.0f") for arm in arms))
    table.add("prefill, ms", (shown(arm["prefill_ms"], ",.0f") for arm in arms))
    table.add("score", map(score_with_deviation, arms))
    table.add("seeds", (str(len(arm["runs"])) for arm in arms))
    table.add("difference", (shown(arm["difference"]["points"], "+.1f") if arm["difference"] else "" for arm in arms))
    table.add("", (verdict(arm, summary["baseline"]) for arm in arms))
    return table


def differences(summary: Comparison) -> Table:
    found = {arm["name"]: arm["difference"] for arm in summary["arms"] if arm["difference"]}
    note = (
        f"Points against {summary['baseline']}, with 95% intervals. The first is a paired bootstrap over the "
        "pictures. The second adds the spread over seeds, and decides where both arms have several. With one seed, "
        "a verdict holds for those two models only. Nothing corrects for the number of arms."
    )
    table = Table("Differences", note)
    table.add("arm", found)
    table.add("difference", (shown(difference["points"], "+.1f") for difference in found.values()))
    table.add("over pictures", (span(difference["over_questions"]) for difference in found.values()))
    table.add("with seeds", (span(difference["with_seeds"]) for difference in found.values()))
    table.add("", (verdict(arm, summary["baseline"]) for arm in summary["arms"] if arm["difference"]))
    return table


def against_smaller(summary: Comparison) -> Table:
    table = Table("Against smaller pictures")
    arms = [arm for arm in summary["arms"] if arm.get("smaller_pictures") is not None]
    if arms:
        table.note = (
            f"Smaller pictures are those of {summary['smaller_pictures'][0]['model']}, with no training for them. "
            "Between two sizes that were tried, their score is read off a straight line."
        )
        table.add("arm", (arm["name"] for arm in arms))
        table.add("tokens", (shown(arm["visual_tokens"], ",.0f") for arm in arms))
        table.add("score", (shown(arm["score"]) for arm in arms))
        table.add("smaller pictures", (shown(arm["smaller_pictures"]) for arm in arms))
        table.add("difference", (shown(arm["score"] - (arm["smaller_pictures"] or 0), "+.1f") for arm in arms))
    return table


def by_task(summary: Comparison) -> Table:
    counts = ", ".join(f"{count:,} in {task_title(task)}" for task, count in summary["questions"].items() if count)
    table = Table("Tasks", f"Means over seeds. Questions: {counts}." if counts else "Means over seeds.")
    table.add("arm", (arm["name"] for arm in summary["arms"]))
    for task in summary["tasks"]:
        table.add(task_title(task), (shown(arm["tasks"][task]) for arm in summary["arms"]))
    return table


def by_seed(summary: Comparison) -> Table:
    arms = summary["arms"]
    seeded = "the mergers' first weights and the order of the samples"
    if "lengths" in summary:
        seeded = "the first weights, the rows' order and the needles"
    table = Table("Seeds", f"A seed sets {seeded}.")
    table.add("arm", (arm["name"] for arm in arms))
    counts = [arm["merger_parameters"] for arm in arms]
    table.add("merger parameters, M", (shown(count and count / 1e6) for count in counts))
    table.add("learning rate", (", then ".join(f"{rate:g}" for rate in arm["lr"]) for arm in arms))
    table.add("score by seed", (", ".join(shown(run["score"]) for run in arm["runs"]) for arm in arms))
    return table


def trial_loss(trials: list[Trial], rate: float) -> str:
    for trial in trials:
        if trial["lr"] == rate:
            loss = shown(trial["loss"], ".3f") or "diverged"
            return f"{loss} ✓" if trial["chosen"] else loss
    return ""


def search(summary: Comparison) -> Table:
    searched = {arm["name"]: arm["search"] for arm in summary["arms"] if arm["search"]}
    note = "The training loss over the last tenth of each trial. ✓ marks the rate that was chosen."
    table = Table("Learning-rate search", note)
    table.add("arm", searched)
    for rate in sorted({trial["lr"] for trials in searched.values() for trial in trials}):
        table.add(f"{rate:g}", (trial_loss(trials, rate) for trials in searched.values()))
    return table


def papers(summary: Comparison) -> Table:
    paper = summary["paper"] or {}
    models = "345M models on RULER" if "lengths" in summary else "their 4B models"
    note = f"Reported by Yang et al. (arXiv 2610.31574) for {models}. None of it was measured here."
    table = Table("The paper's figures", note)
    if "lengths" in summary:
        table.add("attention", paper)
        table.add("mean", (f"{score:.2f}" for score in paper.values()))
    else:
        table.add("merger", paper)
        for task in PAPER_TASKS:
            table.add(task_title(task), (f"{scores[task]:.2f}" for scores in paper.values()))
        table.add("mean", (f"{mean(scores.values()):.2f}" for scores in paper.values()))
    return table


def all_tables(summary: Comparison) -> dict[str, Table]:
    """Those that have rows, by their functions' names."""
    makers = overview, differences, against_smaller, by_task, by_seed, search, papers
    tables = {make.__name__: make(summary) for make in makers}
    return {name: table for name, table in tables.items() if table.rows}


def markdown_file(summary: Comparison) -> bytes:
    first, *others = (table.markdown() for table in all_tables(summary).values())
    sections = [f"# {title_of(summary)}\n", first]
    if summary["warnings"]:
        sections += ["## Warnings\n", "".join(f"- {escape_markdown(text)}\n" for text in summary["warnings"])]
    sections += others
    if "verdict" in summary:
        sections += ["## Verdict\n", *(f"{escape_markdown(text)}\n" for text in summary["verdict"])]
    return "\n".join(sections).encode(errors="backslashreplace")


def latex_file(summary: Comparison) -> bytes:
    comments = "% Needs \\usepackage{booktabs,graphicx}.\n"
    comments += "".join(f"% Warning: {escape_latex(text)}\n" for text in summary["warnings"])
    tables = [table.latex() for table in all_tables(summary).values()]
    return "\n".join([comments, *tables]).encode(errors="backslashreplace")


def csv_file(summary: Comparison) -> bytes:
    """A row for each arm, with its numbers unrounded."""
    keys = "visual_tokens", "prefill_ms", "score", "seed_deviation"
    rows: list[list[object]] = [["arm", *keys, "seeds", "difference", "low", "high", "verdict", *summary["tasks"]]]
    for arm in summary["arms"]:
        row = [arm["name"], *map(arm.get, keys), len(arm["runs"])]
        difference = arm["difference"]
        if difference:
            row += [difference["points"], *(difference["with_seeds"] or difference["over_questions"])]
        else:
            row += ["", "", ""]
        rows.append([*row, verdict(arm, summary["baseline"]), *arm["tasks"].values()])
    return csv_bytes(rows)
