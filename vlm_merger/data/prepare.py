"""From annotation files to a prepared data set."""

import json
import multiprocessing
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vlm_merger.data import report as reporting
from vlm_merger.data.media_files import Roots
from vlm_merger.data.mixture import Mixture, Source, read_mixture
from vlm_merger.data.reading.annotations import UNASKED, UNNAMED, Contents
from vlm_merger.data.reading.containers import Found, find_source
from vlm_merger.data.reading.keys import Reading, lacking_column
from vlm_merger.data.reading.scan import Check, Scanner
from vlm_merger.data.report import Counts, LeftOut, Note, Rejection, Report, SourceCounts
from vlm_merger.data.splitting import Earlier, Splitter, holds_out, settings_of
from vlm_merger.data.store import FORMAT_VERSION, PART_NAME, positions_of, read_part
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_file, digest, read_json, remember, stamp, write_json
from vlm_merger.support.ownership import PREPARED_SET, claimed
from vlm_merger.support.processes import available_cores, die_with_parent
from vlm_merger.support.settings import CONFIGS, find_config
from vlm_merger.support.terminal import log, progress_bar


@dataclass
class Options:
    media_root: Path | None = None  # for sources that name none
    check: Check = "headers"
    fetch_urls: bool = False
    strict: bool = False
    min_kept: float = 0.25  # the share of each source that must be usable
    workers: int | None = None
    unanswered: bool = False  # keeps rows that lack an answer, for a model to write
    # These three add to each source's own.
    ignore: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    prompt: str | None = None

    def reading(self, source: Source) -> Reading:
        columns, prompt = {**self.columns, **source.columns}, source.prompt or self.prompt
        return Reading(self.unanswered, [*self.ignore, *source.ignore], columns, prompt)


@dataclass
class Scanned:
    """The parts of all sources, and what was rejected."""

    files: list[dict[str, Any]] = field(default_factory=list)
    parts: list[Path] = field(default_factory=list)
    file_of_part: list[int] = field(default_factory=list)
    source_of_part: list[int] = field(default_factory=list)
    rejected: list[list[Rejection]] = field(default_factory=list)  # for each source
    advice: list[str] = field(default_factory=list)
    fresh_rows: int = 0
    notes: dict[tuple[str, str], Note] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on the folders and the split


class TooLittleLeft(UserError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def mixture_of(inputs: Sequence[str], root: Path | None = None) -> tuple[Mixture, Path]:
    """A mixture file or plain sources, and the folder that their relative paths start from."""
    shipped = {path.stem for path in (CONFIGS / "data").glob("*.yaml")}
    files = [
        name
        for name in inputs
        if name.lower().endswith((".yaml", ".yml")) or (name in shipped and not os.path.exists(name))
    ]
    if not files:
        return Mixture(sources=[Source(path=name) for name in dict.fromkeys(inputs)], shuffle=False), root or Path()
    if len(inputs) > 1:
        raise UserError(f"{files[0]} is a mixture, so it must be the only input. List the others in it.")
    path = find_config(files[0], "data")
    return read_mixture(path), root or (Path() if files[0] in shipped else path.parent)


def prepare(mixture: Mixture, start: Path, out: Path, options: Options | None = None) -> Report:
    """Writes the data set and its report, and returns the report. A set already in `out` stays whole until the end."""
    options = options or Options()
    located = [locate(source, start, options) for source in mixture.sources]
    with claimed(out, PREPARED_SET):
        scanned = scan_all(mixture, located, out, options)
        rejected = [entry for entries in scanned.rejected for entry in entries]
        splits, summaries, faults = draw_all(mixture, scanned, options, Earlier.of(out, mixture))
        report: Report = {
            "format_version": reporting.FORMAT_VERSION,
            "rows": sum(summary["rows"] for summary in summaries),
            "kept": sum(summary["kept"] for summary in summaries),
            "train": len(splits["train"]),
            "held_out": len(splits["held_out"]),
            "sources": summaries,
            **reporting.describe_rows(scanned.parts, np.concatenate(list(splits.values()))),
            "notes": list(scanned.notes.values()),
            "advice": advice_for(rejected, scanned) + scanned.remarks,
            "left_out": scanned.left_out,
            "rejected": rejected,
        }
        split_by: dict[str, Any] = {"split_by": settings_of(mixture), "overlap": mixture.overlap}
        manifest = None if faults else manifest_of(scanned, splits, out) | split_by
        if not scanned.fresh_rows and (out / "manifest.json").exists() and manifest == read_json(out / "manifest.json"):
            log.print(f"Nothing has changed since {out} was prepared.")
            if (out / "report.json").exists():
                stored = read_json(out / "report.json")  # its advice also covers archives, which were not reopened
                if stored | {"advice": report["advice"]} == report:
                    return stored
        write_json(out / "report.json", report)
        if manifest is None:
            faults += [f"{out / 'report.json'} lists every rejected row."] * bool(rejected)
            raise TooLittleLeft(" ".join(faults), report)
        write_json(out / "manifest.json", manifest)
        used = {part.name for part in scanned.parts} | {split["index"] for split in manifest["splits"].values()}
        for stale in (out / "parts").iterdir():
            if stale.name not in used and is_ours(stale):
                stale.unlink()
    return report


def is_ours(file: Path) -> bool:
    """Of a file in `parts`: a part, or the scratch file of one."""
    return bool(PART_NAME.match(file.name[1:]) if file.suffix == ".partial" else PART_NAME.fullmatch(file.name))


def advice_for(rejected: list[Rejection], scanned: Scanned) -> list[str]:
    lacking = {entry["file"] for entry in rejected if entry["reason"].startswith("missing file")}
    roots = dict.fromkeys(file["media_root"]["absolute"] for file in scanned.files if file["name"] in lacking)
    where = f"Missing files were sought under {', '.join(roots)}. --media-root, or a source's media_root, changes that."
    return [where, *scanned.advice] if lacking else []


def locate(source: Source, start: Path, options: Options) -> Found:
    """Each of the source's files comes with its media root."""
    root = start / Path(source.media_root).expanduser() if source.media_root else options.media_root
    reading = options.reading(source)
    files, folders = find_source(source.path, start, reading=reading)
    for bare in (contents.listing.folder for contents in folders if not contents.tables and not reading.prompt):
        raise UserError(f"{bare} has pictures or videos, and no annotation file. Say what to ask, with --prompt TEXT.")
    if root and not root.exists():
        raise UserError(f"The media root {root} of {source.label} does not exist.")
    return Found([(file, Path(os.path.abspath(root or folder))) for file, folder in files], folders)


def loose_media(scanned: Scanned, source: int) -> tuple[list[str], bool]:
    """The paths that a source's rows name, and whether its media are all inside its tables and archives instead."""
    paths, has_media = [], False
    for part, file, owner in zip(scanned.parts, scanned.file_of_part, scanned.source_of_part, strict=True):
        if owner == source:
            table, root = read_part(part), scanned.files[file]["media_root"]["absolute"]
            places = (place for watched in table["watched"].to_pylist() for place in json.loads(watched))
            paths += [os.path.join(root, place["path"]) for place in places if "path" in place]
            has_media |= any(kind not in (None, "text") for kind in table["modality"].unique().to_pylist())
    return paths, has_media and not paths


def media_to_ask_about(contents: Contents, named: list[str], packed: bool, prompt: str | None) -> list[str]:
    """A folder's pictures and videos that no row names. Beside a set that holds its own, they only illustrate it."""
    unnamed = contents.unnamed_media(named)
    contents.settle()
    if contents.tables and (packed or not prompt):
        contents.listing.leave_out(unnamed, UNNAMED if packed else UNASKED)
        return []
    return unnamed


def scan_all(mixture: Mixture, located: list[Found], out: Path, options: Options) -> Scanned:
    scanned, workers = Scanned(rejected=[[] for _ in located]), options.workers or available_cores()
    (out / "parts").mkdir(exist_ok=True)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), die_with_parent)
    pool.submit(int).result()  # forks the workers now, while this process is small and has no threads
    scanner = Scanner(
        out / "parts", pool, workers + 1, options.check, options.fetch_urls, options.unanswered, holds_out(mixture)
    )

    def finished(number: int, file: Path, file_number: int, part: Path) -> None:
        found = reporting.rejections_in(part, str(file), mixture.sources[number].label)
        if found and options.strict:
            raise UserError(" ".join([reporting.describe_rejection(found[0]), *scanner.advice]))
        scanned.rejected[number] += found
        reporting.add_notes(scanned.notes, part, str(file), mixture.sources[number].label)
        scanned.parts.append(part)
        scanned.file_of_part.append(file_number)
        scanned.source_of_part.append(number)
        progress.update(task, advance=len(read_part(part)), description=f"Checking {file.name}")

    def scan(number: int, position: int, file: Path, root: Path, reading: Reading) -> None:
        done = partial(finished, number, file, len(scanned.files))
        scanner.scan(file, Roots(root, file.parent, out / "downloads"), (number, position), done, reading)
        paths = {"path": remember(file, out), "media_root": remember(root, out)}
        sizes = {name: found[0] for name, found in [(file.name, stamp(file)), *scanner.archives[root]] if found}
        scanned.files.append({"name": str(file), "source": mixture.sources[number].label, **paths, "sizes": sizes})

    def scan_folders(number: int, first: int, folders: list[Contents], reading: Reading) -> None:
        named: list[str] = []
        packed = False
        if any(contents.tables and contents.media for contents in folders):
            scanner.drain()
            named, packed = loose_media(scanned, number)
        for position, contents in enumerate(folders, start=first):
            folder = contents.listing.folder
            if files := media_to_ask_about(contents, named, packed, reading.prompt):
                scan(number, position, folder, Path(os.path.abspath(folder)), replace(reading, files=files))
                if contents.tables:
                    scanned.remarks.append(f"{folder}: {len(files):,} files that no row names are asked the prompt.")
            scanned.left_out += contents.listing.account()

    try:
        with progress_bar() as progress:
            task = progress.add_task("Checking", total=None)
            for number, (source, (files, folders)) in enumerate(zip(mixture.sources, located, strict=True)):
                for position, (file, root) in enumerate(files):
                    scan(number, position, file, root, options.reading(source))
                scan_folders(number, len(files), folders, options.reading(source))
            scanner.drain()
    finally:
        pool.shutdown(cancel_futures=True)
    scanned.advice, scanned.fresh_rows = list(dict.fromkeys(scanner.advice)), scanner.scanned
    return scanned


def draw_all(
    mixture: Mixture, scanned: Scanned, options: Options, earlier: Earlier | None = None
) -> tuple[dict[str, np.ndarray], list[SourceCounts], list[str]]:
    """Each split as (part, offset) pairs [rows,2]; a summary of each source; and why the set is unusable, if it is."""
    usable = np.concatenate([usable_rows(path, part) for part, path in enumerate(scanned.parts)])
    owners = np.array(scanned.source_of_part)[usable[:, 0]]
    summaries: list[SourceCounts] = []
    faults = []
    for number, (source, rejected) in enumerate(zip(mixture.sources, scanned.rejected, strict=True)):
        kept = int((owners == number).sum())
        counts, reasons = (
            Counts(rows=kept + len(rejected), kept=kept, train=0, held_out=0),
            reporting.count_reasons(rejected),
        )
        summaries.append({"name": source.label, **counts, "rejected": len(rejected), "reasons": reasons})
        if not kept:
            faults.append(f"{source.label} has no usable rows.")
        elif kept < options.min_kept * counts["rows"]:
            faults.append(f"Only {kept:,} of the {counts['rows']:,} rows of {source.label} are usable; see --min-kept.")
            if source.count and source.exact and kept < source.count:
                faults.append("A part of a download also needs `exact: false`, as in data_prep/rehearsal.sh.")
    faults += absent_columns(mixture, scanned, options, summaries)
    files = [scanned.files[number]["name"] for number in scanned.file_of_part]
    splitter = Splitter(mixture, list(map(read_part, scanned.parts)), files, usable, owners, earlier, scanned.remarks)
    try:
        drawn = [] if faults else splitter.split()
    except UserError as error:
        drawn, faults = [], [str(error)]
    for summary, (train, held_out) in zip(summaries, drawn, strict=False):
        summary["train"], summary["held_out"] = len(train), len(held_out)
    splits = {
        name: usable[np.concatenate([np.arange(0), *(sides[side] for sides in drawn)])]
        for side, name in enumerate(("train", "held_out"))
    }
    if mixture.shuffle:
        splits["train"] = splits["train"][np.random.RandomState(mixture.seed).permutation(len(splits["train"]))]
    return splits, summaries, faults


def absent_columns(mixture: Mixture, scanned: Scanned, options: Options, summaries: list[SourceCounts]) -> list[str]:
    """A column that no row has is a slip, and another key would be trained in its place."""
    rows: Counter[tuple[str, str]] = Counter()
    for source, summary in zip(mixture.sources, summaries, strict=True):
        rows.update(dict.fromkeys(options.reading(source).columns.items(), summary["rows"]))
    faults = []
    for (role, key), count in rows.items():
        notes = [note for note in scanned.notes.values() if note["subject"] == lacking_column(role, key)]
        if notes and sum(note["rows"] for note in notes) == count:
            faults.append(f"No row has the key {key!r} for the {role}. The first has {notes[0]['example']}.")
    return faults


def usable_rows(path: Path, part: int) -> np.ndarray:
    offsets = np.flatnonzero(read_part(path)["reason"].is_null().to_numpy())
    return np.stack([np.full_like(offsets, part), offsets], axis=1).astype(np.int32)


def count_unanswered(parts: list[Path], splits: Mapping[Any, np.ndarray]) -> int:
    tables = list(map(read_part, parts))
    flags = np.concatenate([table["unanswered"].fill_null(False).to_numpy() for table in tables])
    return int(flags[np.unique(positions_of(np.concatenate(list(splits.values())), tables))].sum())


def manifest_of(scanned: Scanned, splits: dict[str, np.ndarray], out: Path) -> dict[str, Any]:
    parts = [{"name": part.name, "file": file} for part, file in zip(scanned.parts, scanned.file_of_part, strict=True)]
    return {
        "format_version": FORMAT_VERSION,
        "splits": describe_splits(scanned.parts, splits, out),
        "unanswered": count_unanswered(scanned.parts, splits),
        "files": scanned.files,
        "parts": parts,
    }


def describe_splits(parts: list[Path], splits: Mapping[Any, np.ndarray], out: Path) -> dict[str, Any]:
    """Also writes their indices."""
    contents = [read_part(part).schema.metadata[b"content"].decode() for part in parts]
    hashes = [read_part(part).schema.metadata.get(b"marks") for part in parts]
    described = {}
    for name, index in splits.items():
        fingerprint = digest(contents, index.tobytes().hex())
        described[name] = {"rows": len(index), "fingerprint": fingerprint, "index": f"{fingerprint}.npy"}
        if all(hashes):
            described[name]["media"] = digest(hashes)
        if not (path := out / "parts" / f"{fingerprint}.npy").exists() or path.stat().st_size <= index.nbytes:
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                np.save(file, index)
    return described
