"""A comparison as one takes it into a spreadsheet or a paper: CSV, LaTeX tables and PDF figures."""

import hashlib
from pathlib import Path

from vlm_merger.reports import charts, tables
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.summary import Comparison
from vlm_merger.support.files import atomic_file, read_json
from vlm_merger.support.ownership import is_foreign
from vlm_merger.support.spreadsheets import csv_bytes
from vlm_merger.support.terminal import log

LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "[": "{[}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$",
    "×": r"$\times$", "−": "$-$", "±": r"$\pm$", "★": r"$\star$", "✓": r"$\surd$",
}  # fmt: skip
FITTED = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"  # shrinks only what is too wide


def latex(text: str) -> str:
    return "".join(LATEX.get(sign, sign) for sign in " ".join(text.split()))


def latex_table(table: tables.Table) -> str:
    header, *rows = (" & ".join(map(latex, line)) + r" \\" for line in [table.header, *table.rows])
    columns, caption = "l" + "r" * (len(table.header) - 1), latex(f"{table.title}. {table.note}")
    rules = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    body = [FITTED + rf"{{\begin{{tabular}}{{{columns}}}", *rules, r"\end{tabular}}"]
    return "\n".join([r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}", *body, r"\end{table}", ""])


def latex_file(summary: Comparison) -> bytes:
    notes = [
        r"Needs \usepackage{booktabs,graphicx}.",
        *(f"Warning: {latex(warning)}" for warning in summary["warnings"]),
    ]
    parts = ["".join(f"% {note}\n" for note in notes), *map(latex_table, tables.all_tables(summary).values())]
    return "\n".join(parts).encode(errors="backslashreplace")


def csv_file(summary: Comparison) -> bytes:
    """A row for each arm, with its numbers unrounded."""
    plain = "visual_tokens", "prefill_ms", "score", "seed_deviation"
    rows: list[list[object]] = [["arm", *plain, "seeds", "difference", "low", "high", "verdict", *summary["tasks"]]]
    for arm in summary["arms"]:
        found = arm["difference"]
        difference = [found["points"], *(found["with_seeds"] or found["over_questions"])] if found else [""] * 3
        figures = [*map(arm.get, plain), len(arm["runs"]), *difference]
        rows.append([arm["name"], *figures, tables.verdict(arm, summary["baseline"]), *arm["tasks"].values()])
    return csv_bytes(rows)


def for_papers(summary: Comparison, arms: list[Arm]) -> dict[str, bytes | None]:
    """By file name. None for a figure that these results cannot make."""
    return {
        "results.csv": csv_file(summary),
        "results.tex": latex_file(summary),
        "accuracy.pdf": charts.against_length(summary, ".pdf") or charts.against_cost(summary, "visual_tokens", ".pdf"),
        "prefill.pdf": charts.against_cost(summary, "prefill_ms", ".pdf"),
        "differences.pdf": charts.intervals(summary, ".pdf"),
        "losses.pdf": charts.losses(arms, suffix=".pdf"),
    }


def write_for_papers(files: dict[str, bytes | None], out: Path) -> dict[str, str]:
    """Returns the digests of those written, by which the next comparison knows that they are still as we left them."""

    def digest(content: bytes) -> str:
        return hashlib.sha256(content).hexdigest()[:24]

    record = out / "results.json"
    ours = {*read_json(record).get("digests", {}).values()} if record.exists() and record.stat().st_size else set()
    ours |= {digest(content) for content in files.values() if content}
    written = {}
    for name, content in files.items():
        if is_foreign(out / name, lambda path: digest(path.read_bytes()) in ours):
            log.print(f"Warning: {out / name} is yours, so it stays, and is not part of this comparison.")
        elif content:
            with atomic_file(out / name) as scratch:
                scratch.write_bytes(content)
            written[name] = digest(content)
        else:
            (out / name).unlink(missing_ok=True)
    return written
