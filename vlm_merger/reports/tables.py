"""A comparison's tables, for the page, Markdown and the terminal."""

import re
from dataclasses import dataclass
from statistics import mean

from vlm_merger.evaluation.paper import KNOWN_TASKS, PAPER_TASKS
from vlm_merger.reports.summary import ArmSummary, Comparison, subject_of


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]

    def without(self, *titles: str) -> "Table":
        kept = [place for place, title in enumerate(self.header) if title not in titles]
        header, *rows = ([line[place] for place in kept] for line in [self.header, *self.rows])
        return Table(self.title, self.note, header, rows)

    def markdown(self) -> str:
        lines = [map(escaped, self.header), ["---"] + ["--:"] * (len(self.header) - 1)]
        lines += [map(escaped, row) for row in self.rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"## {self.title}\n\n{body}\n\n{escaped(self.note)}\n"

    def plain(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = ["<", *">" * (len(widths) - 2), "<"]
        return "\n".join("  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in lines)


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def shown(value: float | None, form: str = ".1f") -> str:
    return "" if value is None else format(value, form).replace("-", "−")


def span(interval: list[float] | None) -> str:
    return " to ".join(shown(end, "+.1f") for end in interval) if interval else ""


def task_title(task: str) -> str:
    return KNOWN_TASKS[task].title if task in KNOWN_TASKS else task


def verdict(arm: ArmSummary, baseline: str) -> str:
    if not (found := arm["difference"]):
        return "baseline" if arm["name"] == baseline else "cannot be paired"
    return found["verdict"] if found["with_seeds"] or "reason" in found else f"{found['verdict']} (one seed)"


def overview(summary: Comparison) -> Table:
    rows = [
        [
            arm["name"] + " ★" * arm["pareto"],
            shown(arm["visual_tokens"], ",.0f"),
            shown(arm["prefill_ms"], ",.0f"),
            shown(arm["score"]) + (f" ± {arm['seed_deviation']:.1f}" if arm["seed_deviation"] is not None else ""),
            str(len(arm["runs"])),
            shown(arm["difference"] and arm["difference"]["points"], "+.1f"),
            verdict(arm, summary["baseline"]),
        ]
        for arm in summary["arms"]
    ]
    note = (
        f"The score is the mean of the tasks, from 0 to 100 (metric: {summary['metric']}), ± its standard deviation "
        f"over seeds. The difference is against {summary['baseline']}."
    ) + " ★ marks the Pareto front of score and visual tokens." * any(arm["pareto"] for arm in summary["arms"])
    table = Table("Overview", note, ["arm", "tokens", "prefill, ms", "score", "seeds", "difference", ""], rows)
    return table.without("tokens", "prefill, ms") if "lengths" in summary else table


def differences(summary: Comparison) -> Table:
    rows = [
        [
            arm["name"],
            shown(found["points"], "+.1f"),
            span(found["over_questions"]),
            span(found["with_seeds"]),
            verdict(arm, summary["baseline"]),
        ]
        for arm in summary["arms"]
        if (found := arm["difference"])
    ]
    note = (
        f"Points against {summary['baseline']}, with 95% intervals. The first is a paired bootstrap over the "
        "pictures. The second adds the spread over seeds, and decides where both arms have several. With one seed, "
        "a verdict holds for those two models only. Nothing corrects for the number of arms."
    )
    return Table("Differences", note, ["arm", "difference", "over pictures", "with seeds", ""], rows)


def against_smaller(summary: Comparison) -> Table:
    rows = [
        [
            arm["name"],
            shown(arm["visual_tokens"], ",.0f"),
            *map(shown, (arm["score"], rival)),
            shown(arm["score"] - rival, "+.1f"),
        ]
        for arm in summary["arms"]
        if (rival := arm.get("smaller_pictures")) is not None
    ]
    note = "".join(
        f"Smaller pictures are those of {curve['model']}, with no training for them. Between two sizes that were "
        "tried, their score is read off a straight line."
        for curve in summary.get("smaller_pictures", [])[:1]
    )
    return Table("Against smaller pictures", note, ["arm", "tokens", "score", "smaller pictures", "difference"], rows)


def by_task(summary: Comparison) -> Table:
    rows = [[arm["name"], *map(shown, arm["tasks"].values())] for arm in summary["arms"]]
    counts = ", ".join(f"{count:,} in {task_title(task)}" for task, count in summary["questions"].items() if count)
    note = "Means over seeds." + f" Questions: {counts}." * bool(counts)
    return Table("Tasks", note, ["arm", *map(task_title, summary["tasks"])], rows)


def by_seed(summary: Comparison) -> Table:
    rows = [
        [
            arm["name"],
            shown(arm["merger_parameters"] and arm["merger_parameters"] / 1e6),
            ", then ".join(f"{rate:g}" for rate in arm["lr"]),
            ", ".join(shown(run["score"]) for run in arm["runs"]),
        ]
        for arm in summary["arms"]
    ]
    header = ["arm", "merger parameters, M", "learning rate", "score by seed"]
    table = Table("Seeds", f"A seed sets {subject_of(summary).seeded}.", header, rows)
    return table.without(header[1]) if "lengths" in summary else table


def search(summary: Comparison) -> Table:
    searched = {arm["name"]: arm["search"] for arm in summary["arms"] if arm["search"]}
    rates = sorted({trial["lr"] for trials in searched.values() for trial in trials})
    rows = []
    for name, trials in searched.items():
        cells = {t["lr"]: (shown(t["loss"], ".3f") or "diverged") + " ✓" * t["chosen"] for t in trials}
        rows.append([name, *(cells.get(rate, "") for rate in rates)])
    note = "The training loss over the last tenth of each trial. ✓ marks the rate that was chosen."
    return Table("Learning-rate search", note, ["arm", *(f"{rate:g}" for rate in rates)], rows)


def papers(summary: Comparison) -> Table:
    if "lengths" in summary:
        rows = [[name, f"{score:.2f}"] for name, score in (summary["paper"] or {}).items()]
        note = "Reported by Yang et al. (arXiv 2610.31574) for 345M models on RULER. None of it was measured here."
        return Table("The paper's figures", note, ["attention", "mean"], rows)
    rows = [
        [name, *(f"{score:.2f}" for score in [*scores.values(), mean(scores.values())])]
        for name, scores in (summary["paper"] or {}).items()
    ]
    note = "Reported by Yang et al. (arXiv 2610.31574) for their 4B models. None of it was measured here."
    return Table("The paper's figures", note, ["merger", *map(task_title, PAPER_TASKS), "mean"], rows)


def all_tables(summary: Comparison) -> dict[str, Table]:
    makers = overview, differences, against_smaller, by_task, by_seed, search, papers
    tables = {make.__name__: make(summary) for make in makers}
    return {name: table for name, table in tables.items() if table.rows}


def markdown(summary: Comparison) -> str:
    warnings = "".join(f"- {escaped(warning)}\n" for warning in summary["warnings"])
    tables = [table.markdown() for table in all_tables(summary).values()]
    title = f"# {subject_of(summary).title}\n"
    ending = [f"{escaped(text)}\n" for text in summary.get("verdict", [])]
    sections = [title, tables[0], *[f"## Warnings\n\n{warnings}"] * bool(warnings), *tables[1:]]
    return "\n".join([*sections, *["## Verdict\n"] * bool(ending), *ending])
