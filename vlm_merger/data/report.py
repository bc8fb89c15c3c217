"""What preparing found: report.json, and its summary for the terminal."""

import json
from collections import Counter
from pathlib import Path
from typing import Final, TypedDict

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from vlm_merger.data.store import read_part, row_name

FORMAT_VERSION = 2  # 1 lacks `left_out`
SHOWN_REJECTIONS, SHOWN_NOTES, SHOWN_FILES = 10, 20, 5


class Rejection(TypedDict):
    file: str
    row: int
    line: int | None
    reason: str
    source: str


class Counts(TypedDict):
    rows: int
    kept: int
    train: int
    held_out: int


class SourceCounts(Counts):
    name: str
    rejected: int
    reasons: dict[str, int]


class Contents(TypedDict):
    untagged: int
    modalities: dict[str, dict[str, float]]  # each one's rows and share
    lengths: list[dict[str, int]]


class Note(TypedDict):
    """Of rows that were kept, such as a key that no reader took."""

    source: str
    subject: str
    rows: int
    first: str  # the file and row
    example: str


class LeftOut(TypedDict):
    """Files of a folder that are not read."""

    folder: str
    reason: str
    files: list[str]  # below the folder; a folder stands for all that it holds


class Report(Counts, Contents):
    format_version: int
    sources: list[SourceCounts]
    notes: list[Note]
    advice: list[str]
    left_out: list[LeftOut]
    rejected: list[Rejection]


def rejections_in(part: Path, file: str, source: str) -> list[Rejection]:
    rejected = read_part(part).select(["row", "line", "reason"])
    rejected = rejected.filter(rejected["reason"].is_valid())
    return [
        Rejection(file=file, row=entry["row"], line=entry["line"], reason=entry["reason"], source=source)
        for entry in rejected.to_pylist()
    ]


def add_notes(notes: dict[tuple[str, str], Note], part: Path, file: str, source: str) -> None:
    for subject, (rows, row, example) in json.loads(read_part(part).schema.metadata[b"notes"]).items():
        first = Note(source=source, subject=subject, rows=0, first=row_name(file, row, None), example=example)
        notes.setdefault((source, subject), first)["rows"] += rows


def describe_rejection(entry: Rejection) -> str:
    return f"{row_name(entry['file'], entry['row'], entry['line'])}: {entry['reason']}"


def describe_left_out(entry: LeftOut) -> str:
    files = entry["files"]
    more = f" and {len(files) - SHOWN_FILES:,} more" if len(files) > SHOWN_FILES else ""
    return f"{entry['folder']}: {len(files):,} left out as {entry['reason']}: {', '.join(files[:SHOWN_FILES])}{more}"


def count_reasons(rejected: list[Rejection]) -> dict[str, int]:
    return dict(Counter(entry["reason"].partition(":")[0] for entry in rejected).most_common())


def describe_rows(parts: list[Path], index: np.ndarray) -> Contents:
    """Modalities and text lengths of the rows at `index` [rows,2]."""
    modalities: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    untagged = 0
    index = index[np.argsort(index[:, 0], kind="stable")]
    for part, offsets in zip(
        parts, np.split(index[:, 1], np.searchsorted(index[:, 0], range(1, len(parts)))), strict=True
    ):
        table = read_part(part).select(["modality", "characters", "untagged"]).take(offsets)
        modalities.update(table["modality"].to_pylist())
        lengths.update(1 << max(5, (length - 1).bit_length()) for length in table["characters"].to_pylist())
        untagged += sum(table["untagged"].to_pylist())
    return {
        "untagged": untagged,
        "modalities": {name: {"rows": rows, "share": rows / len(index)} for name, rows in modalities.most_common()},
        "lengths": [{"characters_up_to": bound, "rows": lengths[bound]} for bound in sorted(lengths)],
    }


def render(report: Report) -> RenderableType:
    columns: Final = ("rows", "kept", "rejected", "train", "held_out")
    sources = Table("source", box=None, pad_edge=False)
    sources.columns[0].overflow = "fold"
    for column in columns:
        sources.add_column(column.replace("_", " "), justify="right", no_wrap=True)
    for source in report["sources"]:
        sources.add_row(Text(source["name"]), *(f"{source[column]:,}" for column in columns))
    lines = [f"{s['name']}: {n:,} × {reason}" for s in report["sources"] for reason, n in s["reasons"].items()]
    lines += [f"  {describe_rejection(entry)}" for entry in report["rejected"][:SHOWN_REJECTIONS]]
    if len(report["rejected"]) > SHOWN_REJECTIONS:
        lines.append(f"  ... and {len(report['rejected']) - SHOWN_REJECTIONS:,} more in report.json")
    notes = report.get("notes", [])
    lines += [
        "{source}: in {rows:,} rows {subject}, such as {example} in {first}".format(**n) for n in notes[:SHOWN_NOTES]
    ]
    if len(notes) > SHOWN_NOTES:
        lines.append(f"... and {len(notes) - SHOWN_NOTES:,} more such notes in report.json")
    lines += map(describe_left_out, report.get("left_out", []))
    lines += report["advice"]
    if report["untagged"]:
        lines.append(f"{report['untagged']:,} rows have media and no tag; their media go first.")
    if report["lengths"]:
        lines.append(", ".join(f"{name} {entry['share']:.1%}" for name, entry in report["modalities"].items()))
        lines.append("Characters of text a row:")
        most = max(bar["rows"] for bar in report["lengths"])
        for bar in report["lengths"]:
            lines.append(
                f"  ≤ {bar['characters_up_to']:>9,} {'█' * round(30 * bar['rows'] / most):<30} {bar['rows']:,}"
            )
    return Group(sources, *(Text(line) for line in lines))
