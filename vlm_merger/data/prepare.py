"""From annotation files to a prepared data set: find the sources, scan them, split the rows, and report."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vlm_merger.data.mixture import Mixture, Source
from vlm_merger.data.reading.containers import Found, find_source
from vlm_merger.data.reading.keys import Reading, lacking_column
from vlm_merger.data.report import (
    Report,
    SourceCounts,
    count_sources,
    describe_rejection,
    notes_in,
    rejections_in,
    report_of,
)
from vlm_merger.data.sample import SPLITS
from vlm_merger.data.scan import Checks, Scanner, watched_by
from vlm_merger.data.splitting import Splitter, settings_of
from vlm_merger.data.store import PART_NAME, Indices, ScannedPart, part_names, write_indices
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json, write_json
from vlm_merger.support.ownership import PREPARED_SET, claimed
from vlm_merger.support.processes import available_cores
from vlm_merger.support.terminal import log, progress_bar


@dataclass
class Options:
    media_root: Path | None = None  # for sources that name none
    check: Literal["headers", "decode"] = "headers"
    fetch_urls: bool = False
    strict: bool = False
    min_kept: float = 0.25  # the share of each source that must be usable
    workers: int | None = None
    unanswered: bool = False  # keeps rows that lack an answer, for a model to write
    # These three add to each source's own.
    ignore: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    prompt: str | None = None
    any_source: bool = False  # see `Reading`

    def reading(self, source: Source) -> Reading:
        return Reading(
            unanswered=self.unanswered,
            ignore=[*self.ignore, *source.ignore],
            columns={**self.columns, **source.columns},
            prompt=source.prompt or self.prompt,
            keep_sources=source.name is None,
            any_source=self.any_source,
        )


class TooLittleLeft(UserError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def prepare(mixture: Mixture, start: Path, out: Path, options: Options | None = None) -> Report:
    """Writes the data set and its report, and returns the report. A set already in `out` stays whole until the end."""
    options = options or Options()
    located = [locate(source, start, options) for source in mixture.sources]
    with claimed(out, PREPARED_SET):
        scanner, remarks = scan_all(mixture, located, out, options)
        parts = scanner.parts
        counts = count_sources([source.label for source in mixture.sources], parts)
        faults = too_few_rows(mixture, options, counts) + absent_columns(mixture, options, counts, parts)
        splits: Indices = dict.fromkeys(SPLITS, np.zeros((0, 2), np.int32))
        if not faults:
            splitter = Splitter(mixture, parts, out)
            try:
                splits = splitter.split()
            except UserError as error:
                faults.append(str(error))
            remarks += splitter.remarks

        left_out = [entry for found in located for contents in found.folders for entry in contents.listing.account()]
        report = report_of(parts, counts, splits, advice_on_missing_files(scanner) + remarks, left_out)
        if faults:
            write_json(out / "report.json", report)
            if report["rejected"]:
                faults.append(f"{out / 'report.json'} lists every rejected row.")
            raise TooLittleLeft(" ".join(faults), report)
        manifest = write_indices([part.table for part in parts], splits, out) | {
            "files": scanner.files,
            "parts": [{"name": part.name, "file": part.file} for part in parts],
            "split_by": settings_of(mixture),
            "overlap": mixture.overlap,
        }
        return publish(manifest, report, out, has_fresh_rows=scanner.fresh_rows > 0)


def publish(manifest: dict[str, Any], report: Report, out: Path, has_fresh_rows: bool) -> Report:
    """Writes nothing if nothing has changed."""
    if not has_fresh_rows and (out / "manifest.json").exists() and manifest == read_json(out / "manifest.json"):
        log.print(f"Nothing has changed since {out} was prepared.")
        if (out / "report.json").exists():
            stored = read_json(out / "report.json")  # its advice also covers archives, which were not reopened
            if stored | {"advice": report["advice"]} == report:
                return stored
    write_json(out / "report.json", report)
    write_json(out / "manifest.json", manifest)
    used = part_names(manifest)
    for file in (out / "parts").iterdir():
        is_scratch = file.suffix == ".partial" and PART_NAME.match(file.name[1:])
        if file.name not in used and (is_scratch or PART_NAME.fullmatch(file.name)):
            file.unlink()
    return report


def locate(source: Source, start: Path, options: Options) -> Found:
    """Each of the source's files comes with its media root."""
    root = start / Path(source.media_root).expanduser() if source.media_root else options.media_root
    reading = options.reading(source)
    files, folders = find_source(source.path, start, reading=reading)
    bare = [contents.listing.folder for contents in folders if not contents.tables]
    if bare and not reading.prompt:
        raise UserError(
            f"{bare[0]} has pictures or videos, and no annotation file. Say what to ask, with --prompt TEXT."
        )
    if root and not root.exists():
        raise UserError(f"The media root {root} of {source.label} does not exist.")
    return Found([(file, Path(os.path.abspath(root or folder))) for file, folder in files], folders)


def scan_all(mixture: Mixture, located: list[Found], out: Path, options: Options) -> tuple[Scanner, list[str]]:
    """Returns the scanner, which has the parts, and remarks on the folders."""

    def on_part(part: ScannedPart) -> None:
        if options.strict and part.table["reason"].null_count < len(part.table):
            raise UserError(" ".join([describe_rejection(rejections_in(part)[0]), *scanner.advice]))
        progress.update(task, advance=len(part.table), description=f"Checking {Path(part.file_name).name}")

    checks = Checks(options.check == "decode", options.fetch_urls, hash_pixels=mixture.keeps_pictures_apart)
    scanner = Scanner(out, checks, options.workers or available_cores(), on_part)
    remarks = []
    with closing(scanner), progress_bar() as progress:
        task = progress.add_task("Checking", total=None)
        for number, (source, (files, folders)) in enumerate(zip(mixture.sources, located, strict=True)):
            reading = options.reading(source)
            for file, media_root in files:
                scanner.scan(file, media_root, reading, number, source.label)
            named: list[str] | None = []
            if any(contents.tables and contents.media for contents in folders):
                named = loose_media(scanner, number)
            for contents in folders:
                folder = contents.listing.folder
                asked = contents.media_to_ask_about(named, has_prompt=bool(reading.prompt))
                if asked:
                    media_root = Path(os.path.abspath(folder))
                    scanner.scan(folder, media_root, replace(reading, files=asked), number, source.label)
                if asked and contents.tables:
                    remarks.append(f"{folder}: {len(asked):,} files that no row names are asked the prompt.")
        scanner.drain()
    return scanner, remarks


def loose_media(scanner: Scanner, source: int) -> list[str] | None:
    """The paths that a source's rows name. None if its media are all inside its tables and archives instead."""
    scanner.drain()
    paths, modalities = [], set()
    for part in scanner.parts:
        if part.source == source:
            root = scanner.files[part.file]["media_root"]["absolute"]
            paths += [os.path.join(root, place["path"]) for place in watched_by(part.table) if "path" in place]
            modalities.update(part.table["modality"].unique().to_pylist())
    has_media = bool(modalities - {None, "text"})
    return None if has_media and not paths else paths


def advice_on_missing_files(scanner: Scanner) -> list[str]:
    roots = dict.fromkeys(
        scanner.files[part.file]["media_root"]["absolute"]
        for part in scanner.parts
        if any(reason.startswith("missing file") for reason in part.table["reason"].drop_null().to_pylist())
    )
    where = f"Missing files were sought under {', '.join(roots)}. --media-root, or a source's media_root, changes that."
    return [where, *scanner.advice] if roots else []


def too_few_rows(mixture: Mixture, options: Options, counts: list[SourceCounts]) -> list[str]:
    faults = []
    for source, count in zip(mixture.sources, counts, strict=True):
        kept, rows = count["kept"], count["rows"]
        if not kept:
            faults.append(f"{source.label} has no usable rows.")
        elif kept < options.min_kept * rows:
            faults.append(f"Only {kept:,} of the {rows:,} rows of {source.label} are usable; see --min-kept.")
            if source.count and source.exact and kept < source.count:
                faults.append("A part of a download also needs `exact: false`, as in data_prep/rehearsal.sh.")
    return faults


def absent_columns(
    mixture: Mixture, options: Options, counts: list[SourceCounts], parts: list[ScannedPart]
) -> list[str]:
    """A column that no row has is a slip, and another key would be trained in its place."""
    rows_read_with: Counter[tuple[str, str]] = Counter()
    for source, count in zip(mixture.sources, counts, strict=True):
        for column in options.reading(source).columns.items():
            rows_read_with[column] += count["rows"]
    faults = []
    for (role, key), rows in rows_read_with.items():
        notes = [note for note in notes_in(parts) if note["subject"] == lacking_column(role, key)]
        if notes and sum(note["rows"] for note in notes) == rows:
            faults.append(f"No row has the key {key!r} for the {role}. The first has {notes[0]['example']}.")
    return faults
