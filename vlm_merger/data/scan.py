"""Turns an annotation file into parts: Arrow files of checked rows. A part whose inputs are unchanged is kept."""

import json
import multiprocessing
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlm_merger.data.archives import archives_in
from vlm_merger.data.hashes import text_hash
from vlm_merger.data.media import Reader, pixel_hash, with_measured
from vlm_merger.data.media_files import Roots, blaming
from vlm_merger.data.reading.containers import read_rows
from vlm_merger.data.reading.conversations import ParsedRow, fill_boxes, read_row
from vlm_merger.data.reading.folders import captions_stamp
from vlm_merger.data.reading.keys import Reading
from vlm_merger.data.reading.media_entries import Locator, respell, with_frames
from vlm_merger.data.sample import BadRow, Place, Sample
from vlm_merger.data.store import FORMAT_VERSION, SCHEMA, ScannedPart, read_part, write_table
from vlm_merger.support.files import digest, remember, stamp
from vlm_merger.support.processes import die_with_parent

PART_ROWS = 4096
PART_BYTES = 32 * 2**20  # of embedded pictures, which travel to the worker
PASSING_FAULTS = ("download failed", "timed out")


@dataclass(frozen=True)
class Checks:
    """What is done with the media, beyond reading their headers."""

    decode: bool
    fetch_urls: bool
    hash_pixels: bool  # so that a split can keep the copies of a picture together


@dataclass
class Unchecked:
    """The rows of one part, before their media are measured."""

    rows: list[tuple[int, int | None, ParsedRow | BadRow]] = field(default_factory=list)  # each after its row, line
    notes: dict[str, list[Any]] = field(default_factory=dict)  # by subject: a count, and a row with its example
    size: int = 0  # bytes, roughly
    is_last: bool = False

    def add(self, row: int, line: int | None, parsed: ParsedRow) -> None:
        self.rows.append((row, line, parsed))
        self.size += parsed.sample.characters
        for media in parsed.sample.media:
            self.size += sum(len(place.get("data") or place.get("base64", "")) for place in media.places)
        for subject, example in parsed.notes.items():
            if subject not in self.notes:
                self.notes[subject] = [0, row, f"{example!r:.80}"]
            self.notes[subject][0] += 1
        parsed.notes.clear()  # their examples may be large, and need not travel


def read_in_parts(file: Path, locator: Locator, reading: Reading) -> Iterator[Unchecked]:
    batch = Unchecked()
    if file.is_dir():
        reading = replace(reading, unanswered=True)
    for row, (line, content) in enumerate(read_rows(file, reading.files)):
        if len(batch.rows) == PART_ROWS or batch.size > PART_BYTES:
            yield batch
            batch = Unchecked()
        try:
            parsed = read_row(content, reading)
            parsed.sample.media = [locator.locate(media) for media in parsed.sample.media]
            batch.add(row, line, parsed)
        except BadRow as fault:
            batch.rows.append((row, line, BadRow(*fault.args)))  # a copy, without the frames that raised it
    batch.is_last = True
    yield batch


def measure(sample: Sample, reader: Reader, checks: Checks, watched: list[Place]) -> Sample:
    """Adds the loose files that it depends on to `watched`."""
    contents = []
    for listed in sample.media:
        watched += [place for place in listed.places if place.keys() in ({"path"}, {"url"})]
        media = with_frames(listed, reader.roots.media)
        if media is not listed:
            watched += media.places
        for place in media.places:
            if "url" in place:
                if not checks.fetch_urls:
                    raise BadRow("remote file", f"{place['url']} is fetched only with --fetch-urls")
                with blaming(place, "download failed"):
                    reader.roots.fetch(place)
        try:
            contents.append(reader.contents(media))
        except BadRow as fault:
            if fault.reason != "missing file" or not respell(media, reader.roots.media, watched):
                raise
            contents.append(reader.contents(with_frames(media, reader.roots.media)))
    if sample.boxes:
        pictures = [pages[0] for listed, pages in zip(sample.media, contents, strict=True) if listed.kind == "image"]
        fill_boxes(sample, pictures)
    sample = with_measured(sample, contents)
    if checks.decode:
        for media in sample.media:
            reader.verify(media)
    return sample


def stored_text(sample: Sample) -> str:
    for media in sample.media:
        for place in media.places:
            place.pop("data", None)
    text = sample.to_json()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow("not UTF-8", f"near {text[max(0, error.start - 20) : error.end + 20]!a}") from None
    return text


def write_part(stem: Path, batch: Unchecked, roots: Roots, checks: Checks) -> Path:
    """The name ends in a digest of the content, so a part that a finished set uses is never overwritten."""
    reader = Reader(roots)
    known_pixels: dict[int | None, int] = {}

    def columns_of(parsed: ParsedRow | BadRow, watched: list[Place]) -> dict[str, Any]:
        if isinstance(parsed, BadRow):
            raise parsed
        sample = measure(parsed.sample, reader, checks, watched)
        hashes = [media.content_hash for media in sample.media] or [text_hash(sample)]
        pixel_hashes = None
        if checks.hash_pixels or parsed.split == "held_out":
            pixel_hashes = [pixel_hash(media, roots, known_pixels) for media in sample.media] or hashes
        return {
            "sample": stored_text(sample),
            "modality": sample.modality,
            "characters": sample.characters,
            "untagged": parsed.untagged,
            "unanswered": bool(sample.open_answers),
            "marks": hashes,
            "pixel_marks": pixel_hashes,
            "source": parsed.source,
            "split": parsed.split,
        }

    records, all_watched = [], []
    for row, line, parsed in batch.rows:
        watched: list[Place] = []
        try:
            columns = columns_of(parsed, watched)
        except BadRow as fault:
            columns = {"reason": str(fault).encode(errors="backslashreplace").decode()}
        records.append(columns | {"row": row, "line": line, "watched": json.dumps(watched)})
        all_watched += watched
    metadata = {
        "media": media_stamp(roots, all_watched),
        "content": digest([record.get("sample") for record in records]),
        "last": str(int(batch.is_last)),
        "marks": digest([record.get("marks") for record in records]),
        "by_pixels": str(int(checks.hash_pixels)),
        "notes": json.dumps(batch.notes),
    }
    path = stem.with_name(f"{stem.name}-{digest(metadata)}.arrow")
    write_table(pa.Table.from_pylist(records, SCHEMA.with_metadata(metadata)), path)
    return path


def media_stamp(roots: Roots, watched: list[Place]) -> str:
    return digest([stamp(roots.file_of(place) or "") for place in watched])


def watched_by(table: pa.Table) -> list[Place]:
    return [place for places in table["watched"].to_pylist() for place in json.loads(places)]


def is_fresh(part: Path, roots: Roots, checks: Checks) -> bool:
    """Whether no file that its rows name has appeared, gone or changed, and no fault of theirs may have passed."""
    try:
        table = read_part(part)
    except pa.ArrowInvalid:  # damaged
        return False
    if checks.hash_pixels and table.schema.metadata[b"by_pixels"] != b"1":
        return False
    if any(reason.startswith(PASSING_FAULTS) for reason in table["reason"].drop_null().to_pylist()):
        return False
    return table.schema.metadata[b"media"].decode() == media_stamp(roots, watched_by(table))


class Scanner:
    """Parses in this process, and checks the media in a pool of others, unless there is to be one worker."""

    def __init__(self, out: Path, checks: Checks, workers: int, on_part: Callable[[ScannedPart], None]) -> None:
        """`on_part` is called with each part in order, once it is on disk. `drain` waits for all."""
        self.out, self.checks, self.on_part = out, checks, on_part
        self.files: list[dict[str, Any]] = []  # as the manifest lists them
        self.parts: list[ScannedPart] = []
        self.fresh_rows = 0  # that no earlier part covered
        self.advice: list[str] = []  # on archives that cannot be read in place

        (out / "parts").mkdir(exist_ok=True)
        self._earlier: dict[str, list[Path]] = defaultdict(list)  # by their names less the content's digest
        for part in sorted(out.glob("parts/*.arrow")):
            self._earlier[part.name.rpartition("-")[0]].append(part)
        self._archive_stamps: dict[Path, list[Any]] = {}  # by media root
        self._files_of_source: Counter[int] = Counter()
        self._locator: Locator | None = None
        self._queue: deque[tuple[Path | Future[Path], dict[str, Any]]] = deque()  # each with where it comes from
        self._queue_length = 0
        self._pool = None
        if workers > 1:
            self._queue_length = workers + 1
            self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), die_with_parent)
            self._pool.submit(int).result()  # forks the workers now, while this process is small and has no threads

    def scan(self, file: Path, media_root: Path, reading: Reading, source: int, label: str) -> None:
        """`file` may be a folder, whose pictures and videos are then its rows."""
        if media_root not in self._archive_stamps:
            self._archive_stamps[media_root] = [(path.name, stamp(path)) for path in archives_in(media_root)]
        stamps = [(file.name, stamp(file)), *self._archive_stamps[media_root]]
        origin = {"file": len(self.files), "file_name": str(file), "source": source, "label": label}
        self.files.append(
            {
                "name": str(file),
                "source": label,
                "path": remember(file, self.out),
                "media_root": remember(media_root, self.out),
                "sizes": {name: found[0] for name, found in stamps if found},
            }
        )
        if file.is_dir():
            stamps[0] = file.name, captions_stamp(file)
        position = source, self._files_of_source[source]  # two files may have the same name, size and time
        self._files_of_source[source] += 1
        key = digest(FORMAT_VERSION, PART_ROWS, self.checks.decode, self.checks.fetch_urls, reading, position, stamps)
        for part in self._parts_of(file, Roots(media_root, file.parent, self.out / "downloads"), reading, key):
            self._queue.append((part, origin))
            self.drain(leave=self._queue_length)

    def _parts_of(self, file: Path, roots: Roots, reading: Reading, key: str) -> Iterator[Path | Future[Path]]:
        def earlier(number: int) -> Path | None:
            return next((part for part in self._earlier[f"{key}-{number}"] if is_fresh(part, roots, self.checks)), None)

        reused = 0
        while part := earlier(reused):
            yield part
            if read_part(part).schema.metadata[b"last"] == b"1":
                return  # without reading the file at all
            reused += 1
        if self._locator is None or self._locator.root != roots.media:
            self._locator = Locator(roots.media)
            self.advice += [line for line in self._locator.archives.advice if line not in self.advice]
        for number, batch in enumerate(read_in_parts(file, self._locator, reading)):
            if number >= reused:
                yield earlier(number) or self._write(self.out / "parts" / f"{key}-{number}", batch, roots)

    def _write(self, stem: Path, batch: Unchecked, roots: Roots) -> Path | Future[Path]:
        self.fresh_rows += len(batch.rows)
        if self._pool:
            return self._pool.submit(write_part, stem, batch, roots, self.checks)
        return write_part(stem, batch, roots, self.checks)

    def drain(self, leave: int = 0) -> None:
        while len(self._queue) > leave:
            job, origin = self._queue.popleft()
            path = job.result() if isinstance(job, Future) else job
            self.parts.append(ScannedPart(path.name, read_part(path), **origin))
            self.on_part(self.parts[-1])

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
