"""Turns an annotation file into parts: Arrow files of checked rows. A part whose inputs are unchanged is kept."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from vlm_merger.data.archives import archives_in
from vlm_merger.data.hashes import text_hash
from vlm_merger.data.media import Reader, blaming, with_measured
from vlm_merger.data.media_files import Roots
from vlm_merger.data.pixel_hashes import PixelHashes
from vlm_merger.data.reading.containers import read_rows
from vlm_merger.data.reading.conversations import read_row
from vlm_merger.data.reading.folders import folder_stamp
from vlm_merger.data.reading.json_rows import depth_exceeds, too_deep
from vlm_merger.data.reading.keys import Reading
from vlm_merger.data.reading.locate import Locator, other_spellings, with_frames
from vlm_merger.data.sample import BadRow, Media, Place, Sample
from vlm_merger.data.store import FORMAT_VERSION, SCHEMA, read_part, write_table
from vlm_merger.support.files import digest, stamp

PART_ROWS = 4096
PART_BYTES = 32 * 2**20  # of embedded pictures, which travel to the worker
PASSING_FAULTS = ("download failed", "timed out")
Check = Literal["headers", "decode"]


@dataclass
class Pending:
    row: int
    line: int | None
    sample: Sample | BadRow
    untagged: bool = False


class Batch(list[Pending]):
    """A part's rows, and what there is to report of them: by subject, a count, and a row with its example."""

    def __init__(self) -> None:
        self.notes: dict[str, list[Any]] = {}

    def note(self, row: int, notes: dict[str, Any]) -> None:
        for subject, example in notes.items():
            if subject not in self.notes:
                self.notes[subject] = [0, row, f"{example!r:.80}"]
            self.notes[subject][0] += 1


def media_stamp(roots: Roots, watched: list[Place]) -> str:
    return digest([stamp(roots.file_of(place) or "") for place in watched])


def is_fresh(part: Path, roots: Roots, by_pixels: bool) -> bool:
    """Whether no file that its rows name has appeared, gone or changed, and no fault of theirs may have passed."""
    try:
        table = read_part(part)
    except pa.ArrowInvalid:  # damaged
        return False
    if by_pixels and table.schema.metadata[b"by_pixels"] != b"1":
        return False
    if any(reason.startswith(PASSING_FAULTS) for reason in table["reason"].drop_null().to_pylist()):
        return False
    watched = [place for places in table["watched"].to_pylist() for place in json.loads(places)]
    return table.schema.metadata[b"media"].decode() == media_stamp(roots, watched)


def respell(media: Media, roots: Roots, watched: list[Place]) -> bool:
    """Points its missing files to where they are, if there is one such place. Returns whether any was found."""
    changed = False
    for place in media.places:
        if place.keys() == {"path"} and not os.path.exists(os.path.join(roots.media, place["path"])):
            watched += [Place(path=path) for path in other_spellings(place["path"])]
            found = [path for path in other_spellings(place["path"]) if os.path.exists(os.path.join(roots.media, path))]
            if len(found) > 1:
                raise BadRow("ambiguous file", f"it could be {' or '.join(found)}; make one folder the media root")
            if found:
                media.places[media.places.index(place)], changed = {"path": found[0]}, True
    return changed


def measure(sample: Sample, reader: Reader, check: Check, fetch: bool, watched: list[Place]) -> Sample:
    """Adds the loose files that it depends on to `watched`."""
    found = []
    for media in sample.media:
        watched += [place for place in media.places if place.keys() in ({"path"}, {"url"})]
        located = with_frames(media, reader.roots.media)
        if located is not media:
            watched += located.places
        for place in (place for place in located.places if "url" in place):
            if not fetch:
                raise BadRow("remote file", f"{place['url']} is fetched only with --fetch-urls")
            with blaming(place, "download failed"):
                reader.roots.fetch(place)
        try:
            found.append(reader.contents(located))
        except BadRow as fault:
            if fault.reason != "missing file" or not respell(located, reader.roots, watched):
                raise
            found.append(reader.contents(with_frames(located, reader.roots.media)))
    sample = with_measured(sample, found)
    if check == "decode":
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


def write_part(
    stem: Path, rows: list[Pending], last: bool, roots: Roots, check: Check, fetch: bool, by_pixels: bool = False
) -> Path:
    """The name ends in a digest of the content, so a part that a finished set uses is never overwritten."""
    reader, records, all_watched = Reader(roots), [], []
    pixel_hashes = PixelHashes()
    for entry in rows:
        record: dict[str, Any] = {"row": entry.row, "line": entry.line, "untagged": entry.untagged}
        watched: list[Place] = []
        try:
            if isinstance(entry.sample, BadRow):
                raise entry.sample
            sample = measure(entry.sample, reader, check, fetch, watched)
            pixels = [pixel_hashes.of(media, roots) for media in sample.media] if by_pixels else []
            record["sample"] = stored_text(sample)
            record["modality"], record["characters"] = sample.modality, sample.characters
            record["unanswered"] = bool(sample.open_answers)
            record["marks"] = [media.content_hash for media in sample.media] or [text_hash(sample)]
            if by_pixels:
                record["pixel_marks"] = pixels or record["marks"]
        except BadRow as fault:
            record["reason"] = str(fault).encode(errors="backslashreplace").decode()
        records.append(record | {"watched": json.dumps(watched)})
        all_watched += watched
    content = digest([record.get("sample") for record in records])
    metadata = {"media": media_stamp(roots, all_watched), "content": content, "last": str(int(last))}
    metadata["marks"] = digest([record.get("marks") for record in records])
    metadata["by_pixels"] = str(int(by_pixels))
    metadata["notes"] = json.dumps(rows.notes if isinstance(rows, Batch) else {})
    table = pa.Table.from_pylist(records, SCHEMA.with_metadata(metadata))
    part = stem.with_name(f"{stem.name}-{digest(metadata)}.arrow")
    write_table(table, part)
    return part


def batches(
    file: Path, locator: Locator, unanswered: bool, reading: Reading | None = None
) -> Iterator[tuple[Batch, bool]]:
    """A part's worth of rows at a time, and whether they are the file's last."""
    rows, size = Batch(), 0
    reading = replace(reading or Reading(), unanswered=unanswered or file.is_dir())
    for row, (line, content) in enumerate(read_rows(file, reading.files)):
        if len(rows) == PART_ROWS or size > PART_BYTES:
            yield rows, False
            rows, size = Batch(), 0
        try:
            if isinstance(content, BadRow) or depth_exceeds(content):
                raise content if isinstance(content, BadRow) else too_deep()
            sample, untagged, notes = read_row(content, reading)
            if notes:
                rows.note(row, notes)
            places = (place for media in sample.media for place in media.places)
            size += sample.characters + sum(len(place.get("data") or place.get("base64", "")) for place in places)
            sample.media = [locator.locate(media) for media in sample.media]
            rows.append(Pending(row, line, sample, untagged))
        except BadRow as fault:
            rows.append(Pending(row, line, BadRow(*fault.args)))  # a copy, without the frames that raised it
    yield rows, True


class Scanner:
    """Parses in this process, and checks media in the pool."""

    def __init__(
        self,
        folder: Path,
        pool: Executor,
        width: int,
        check: Check,
        fetch: bool,
        unanswered: bool,
        by_pixels: bool = False,
    ) -> None:
        """`by_pixels` decodes the pictures, so that a split can keep copies of one together."""
        self.unanswered, self.by_pixels = unanswered, by_pixels
        self.folder, self.pool, self.width, self.check, self.fetch = folder, pool, width, check, fetch
        self.running: deque[tuple[Future[Path], Callable[[Path], None]]] = deque()
        self.earlier: dict[str, list[Path]] = defaultdict(list)
        for part in sorted(folder.glob("*.arrow")):
            self.earlier[part.name.rpartition("-")[0]].append(part)
        self.locator: Locator | None = None
        self.scanned = 0  # rows that no earlier part covered
        self.advice: list[str] = []
        self.archives: dict[Path, list[Any]] = {}

    def scan(
        self, file: Path, roots: Roots, identity: Any, finished: Callable[[Path], None], reading: Reading | None = None
    ) -> None:
        """Calls `finished` with each of the file's parts, in order, once it is on disk. `drain` waits for all."""
        if roots.media not in self.archives:
            self.archives[roots.media] = [(path.name, stamp(path)) for path in archives_in(roots.media)]
        inputs = identity, file.name, folder_stamp(file) if file.is_dir() else stamp(file), self.archives[roots.media]
        key = digest(FORMAT_VERSION, PART_ROWS, self.check, self.fetch, self.unanswered, reading, inputs)

        def reuse(number: int) -> Path | None:
            part = next(
                (part for part in self.earlier[f"{key}-{number}"] if is_fresh(part, roots, self.by_pixels)), None
            )
            if part:
                self.queue(self.pool.submit(Path, part), finished)
            return part

        reused = 0
        while part := reuse(reused):
            if read_part(part).schema.metadata[b"last"] == b"1":
                return  # without reading the file at all
            reused += 1
        for number, (rows, last) in enumerate(batches(file, self.locator_for(roots.media), self.unanswered, reading)):
            if number >= reused and not reuse(number):
                self.scanned += len(rows)
                arguments = self.folder / f"{key}-{number}", rows, last, roots, self.check, self.fetch, self.by_pixels
                self.queue(self.pool.submit(write_part, *arguments), finished)

    def queue(self, job: Future[Path], finished: Callable[[Path], None]) -> None:
        self.running.append((job, finished))
        self.drain(self.width)

    def locator_for(self, root: Path) -> Locator:
        if self.locator is None or self.locator.root != root:
            self.locator = Locator(root)
            self.advice += self.locator.archives.advice
        return self.locator

    def drain(self, leave: int = 0) -> None:
        while len(self.running) > leave:
            job, finished = self.running.popleft()
            finished(job.result())
