"""What preparing found: report.json, and its summary for the terminal."""

import json
from collections import Counter
from typing import Final, TypedDict

import numpy as np
import pyarrow as pa
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from vlm_merger.data.store import Indices, ScannedPart, positions_of, row_name

FORMAT_VERSION = 2  # 1 lacks `left_out`
SHOWN_REJECTIONS, SHOWN_NOTES, SHOWN_FILES = 10, 20, 5


class Rejection(TypedDict):
    file: str
    row: int
    line: int | None
    reason: str
    source: str


class SourceCounts(TypedDict):
    name: str
    rows: int
    kept: int
    train: int
    held_out: int
    rejected: int
    reasons: dict[str, int]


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


class Report(TypedDict):
    format_version: int
    rows: int
    kept: int
    train: int
    held_out: int
    sources: list[SourceCounts]
    untagged: int
    modalities: dict[str, dict[str, float]]  # each one's rows and share
    lengths: list[dict[str, int]]
    notes: list[Note]
    advice: list[str]
    left_out: list[LeftOut]
    rejected: list[Rejection]


def rejections_in(part: ScannedPart) -> list[Rejection]:
    rejected = part.table.select(["row", "line", "reason"]).filter(part.table["reason"].is_valid())
    return [
        Rejection(file=part.file_name, row=entry["row"], line=entry["line"], reason=entry["reason"], source=part.label)
        for entry in rejected.to_pylist()
    ]


def notes_in(parts: list[ScannedPart]) -> list[Note]:
    notes: dict[tuple[str, str], Note] = {}
    for part in parts:
        for subject, (rows, row, example) in json.loads(part.table.schema.metadata[b"notes"]).items():
            first = row_name(part.file_name, row, None)
            note = Note(source=part.label, subject=subject, rows=0, first=first, example=example)
            notes.setdefault((part.label, subject), note)["rows"] += rows
    return list(notes.values())


def count_sources(labels: list[str], parts: list[ScannedPart]) -> list[SourceCounts]:
    """Before the rows are split."""
    counts = []
    for number, label in enumerate(labels):
        tables = [part.table for part in parts if part.source == number]
        reasons = [reason.partition(":")[0] for table in tables for reason in table["reason"].drop_null().to_pylist()]
        rows = sum(map(len, tables))
        counts.append(
            SourceCounts(
                name=label,
                rows=rows,
                kept=rows - len(reasons),
                train=0,
                held_out=0,
                rejected=len(reasons),
                reasons=dict(Counter(reasons).most_common()),
            )
        )
    return counts


def report_of(
    parts: list[ScannedPart], sources: list[SourceCounts], splits: Indices, advice: list[str], left_out: list[LeftOut]
) -> Report:
    """Also counts each source's rows in each split."""
    source_of_part = np.array([part.source for part in parts])
    for split, index in splits.items():
        rows = np.bincount(source_of_part[index[:, 0]], minlength=len(sources))
        for source, count in zip(sources, rows.tolist(), strict=True):
            source[split] = count
    tables = [part.table.select(["modality", "characters", "untagged"]) for part in parts]
    used = pa.concat_tables(tables).take(np.sort(positions_of(np.concatenate(list(splits.values())), tables)))
    modalities = Counter(used["modality"].to_pylist())
    lengths = Counter(1 << max(5, (length - 1).bit_length()) for length in used["characters"].to_pylist())
    return {
        "format_version": FORMAT_VERSION,
        "rows": sum(source["rows"] for source in sources),
        "kept": sum(source["kept"] for source in sources),
        "train": len(splits["train"]),
        "held_out": len(splits["held_out"]),
        "sources": sources,
        "untagged": sum(used["untagged"].to_pylist()),
        "modalities": {name: {"rows": rows, "share": rows / len(used)} for name, rows in modalities.most_common()},
        "lengths": [{"characters_up_to": bound, "rows": lengths[bound]} for bound in sorted(lengths)],
        "notes": notes_in(parts),
        "advice": advice,
        "left_out": left_out,
        "rejected": [entry for part in parts for entry in rejections_in(part)],
    }


def describe_rejection(entry: Rejection) -> str:
    return f"{row_name(entry['file'], entry['row'], entry['line'])}: {entry['reason']}"


def describe_left_out(entry: LeftOut) -> str:
    files = entry["files"]
    more = f" and {len(files) - SHOWN_FILES:,} more" if len(files) > SHOWN_FILES else ""
    return f"{entry['folder']}: {len(files):,} left out as {entry['reason']}: {', '.join(files[:SHOWN_FILES])}{more}"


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
    for note in notes[:SHOWN_NOTES]:
        lines.append("{source}: in {rows:,} rows {subject}, such as {example} in {first}".format(**note))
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
            blocks = "█" * round(30 * bar["rows"] / most)
            lines.append(f"  ≤ {bar['characters_up_to']:>9,} {blocks:<30} {bar['rows']:,}")
    return Group(sources, *(Text(line) for line in lines))
