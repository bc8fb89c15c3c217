"""What a folder holds. Each file is read, or is left out for a reason that the user is told.

What vlm-merger has written among a user's files, whole or in part, is never read as data.
"""

import fnmatch
import glob
import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_merger.data.probing import kind_of
from vlm_merger.data.reading.json_rows import open_text
from vlm_merger.data.reading.media_entries import named_kind, natural_order
from vlm_merger.data.report import LeftOut, describe_left_out
from vlm_merger.data.sample import Kind
from vlm_merger.data.store import PART_NAME
from vlm_merger.support import ownership
from vlm_merger.support.files import digest, stamp
from vlm_merger.support.terminal import log

# Why a file is left out.
HIDDEN = "hidden, or a program's temporary file"
OURS = "written by vlm-merger"
MODEL = "the folder of a model or a tokenizer"
REPEATED = "a link to a folder that is read already, or that holds this one"
UNOPENED = "a broken link, a device, or not permitted to be read"
NOT_MEDIA = "neither a picture nor a video"

HIDDEN_PREFIXES = (".", "~$")  # Excel keeps ~$NAME beside an open workbook

# How our own files are known.
END = 2**15  # bytes at either end of a file, where its signs are
RECORD = re.compile(rb'\{\n(.*\n)*?  "format_version": \d')
ANSWERS = re.compile(rb'(\xef\xbb\xbf)?file.answer.cut.error\s|\{"file": ".*", "answer": ["n]')  # of `ask --each`
EXPORTED_ROWS = re.compile(rb'\{"messages": \[.*\], "source": ".*", "split": "(train|held_out)"(, "ignore": .*)?\}\n')
RELATIVE_MEDIA = re.compile(rb'"(image|video)": \[?"[^/]')  # `data export` writes absolute paths
LONGEST_EXPORTED_ROW = 2**20  # bytes


@dataclass
class Listing:
    """Names are paths below the folder."""

    folder: Path
    files: list[str] = field(default_factory=list)  # those that are not left out so far
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        gone = set(names)
        if gone:
            self.left_out[reason] += gone
            self.files = [name for name in self.files if name not in gone]

    def keep_only(self, kept: Iterable[str], reason: str) -> None:
        self.leave_out(set(self.files).difference(kept), reason)

    def leave_out_figures(self, media: Sequence[str]) -> list[str]:
        """Returns the others."""
        figures = {name for name in media if is_our_figure(self.folder / name)}
        self.leave_out(figures, OURS)
        return [name for name in media if name not in figures]

    def account(self) -> list[LeftOut]:
        return [
            LeftOut(folder=str(self.folder), reason=reason, files=sorted(names, key=natural_order))
            for reason, names in sorted(self.left_out.items())
        ]

    def tell(self) -> None:
        for entry in self.account():
            log.print(describe_left_out(entry))


def list_folder(folder: Path) -> Listing:
    """At any depth and through links, but each folder once. It opens no picture, so that it is quick."""
    listing = Listing(folder)
    waiting = deque([""])
    seen = set(folder.resolve().parents)
    while waiting:
        below = waiting.popleft()
        real = (folder / below).resolve()
        if real in seen:
            listing.left_out[REPEATED].append(below)
            continue
        seen.add(real)
        try:
            entries = {entry.name: entry for entry in os.scandir(real)}
        except PermissionError:
            listing.left_out[UNOPENED].append(below or ".")
            continue
        if below and is_model(entries):
            listing.left_out[MODEL].append(below)
            continue
        ours = outputs_in(real, entries)
        for name, entry in sorted(entries.items()):
            if name.startswith(HIDDEN_PREFIXES) or name in ours:
                listing.left_out[OURS if name in ours else HIDDEN].append(below + name)
            elif entry.is_symlink() and os.path.isdir(entry):
                waiting.append(f"{below}{name}/")  # after the real folders, whose own names come first
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(f"{below}{name}/")
            elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or named_kind(name):
                listing.files.append(below + name)
            else:
                listing.left_out[UNOPENED].append(below + name)
    listing.files.sort(key=natural_order)
    return listing


def media_kind(file: Path) -> Kind:
    return kind_of(file) or named_kind(file.name) or "image"


def media_in(listing: Listing, known: Iterable[str] = ()) -> list[str]:
    """Only a file whose name does not claim to be one is opened. Those in `known` are something else."""
    others = set(known) | captions_in(listing, [name for name in listing.files if named_kind(name)])
    names = (name for name in listing.files if name not in others)
    return [name for name in names if named_kind(name) or kind_of(listing.folder / name)]


def captions_in(listing: Listing, media: Iterable[str]) -> set[str]:
    return {caption for name in media for caption in caption_names(name)}.intersection(listing.files)


def caption_names(name: str) -> list[str]:
    stem = os.path.splitext(name)[0]
    return [caption for caption in (f"{stem}.txt", f"{stem}.TXT") if caption != name]


def media_names(folder: Path) -> list[str]:
    """Its pictures and videos. It says what else is there."""
    listing = list_folder(folder)
    media = listing.leave_out_figures(media_in(listing))
    listing.keep_only(media, NOT_MEDIA)
    listing.tell()
    return media


def read_folder_rows(folder: Path, files: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    """One for each picture and video, or each of `files`, with the caption that lies beside it."""
    listing = Listing(folder)
    for name in listing.leave_out_figures(media_in(list_folder(folder)) if files is None else files):
        row = {media_kind(folder / name): name, "folder": Path(name).parent.name or None}
        for caption in caption_names(name):
            if (folder / caption).is_file():
                with open_text(folder / caption) as file:
                    row["answer"] = file.read().strip()
        yield row
    listing.tell()


def captions_stamp(folder: Path) -> str:
    """A part knows the names of its rows' files, and watches those itself."""
    captions = (name for name in list_folder(folder).files if name.lower().endswith(".txt"))
    return digest([(name, stamp(folder / name)) for name in captions])


def outputs_in(folder: Path, names: Collection[str]) -> set[str]:
    """Those of a folder's entries that are parts of a run, a study, a report, a prepared set or the like."""
    patterns = []
    for kind in (ownership.RUN, ownership.COMPARISON, ownership.STUDY, ownership.SWEEP, ownership.RETROFIT):
        record, is_ours = next(iter(kind.files.items()))
        if record in names and (folder / record).is_file() and is_ours(folder / record):
            patterns += [*kind.files, *kind.entries]
    found = {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
    if folder.name == "parts":
        found |= set(filter(PART_NAME.fullmatch, names))
    if "downloads" in names and "parts" in names and (".lock" in names or "manifest.json" in names):
        found.add("downloads")
    for name in (name for name in names if name.endswith("-media")):
        rows = f"{name.removesuffix('-media')}.jsonl"
        unfinished = fnmatch.filter(names, f".{glob.escape(rows)}.*.partial")
        if unfinished or (rows in names and is_exported(folder / rows)):
            found.add(name)
    return found


def is_model(names: Collection[str]) -> bool:
    """Of a folder's entries. A tokenizer's vocabulary has keys such as `question`, as a row has."""
    has_weights = any(name.endswith(".safetensors") for name in names)
    return "tokenizer_config.json" in names or ("config.json" in names and has_weights)


def is_exported(file: Path) -> bool:
    with file.open("rb") as opened:
        line = opened.readline(LONGEST_EXPORTED_ROW)
    return bool(EXPORTED_ROWS.match(line)) and b'"type": "' in line and not RELATIVE_MEDIA.search(line)


def is_our_table(file: Path) -> bool:
    """A record, the answers of `ask --each`, or the rows of `data export`."""
    with file.open("rb") as opened:
        head = opened.read(END)
    return bool(RECORD.match(head) or ANSWERS.match(head)) or (head.startswith(b'{"messages"') and is_exported(file))


def is_our_figure(file: Path) -> bool:
    """A PNG is signed near its start, and a PDF near its end."""
    if file.suffix.lower() not in (".png", ".pdf", ".svg"):
        return False
    try:
        with file.open("rb") as opened:
            if file.suffix.lower() == ".pdf":
                opened.seek(max(0, os.path.getsize(file) - END))
            return ownership.SIGNATURE.encode() in opened.read(END)
    except OSError:  # reading it as a picture will say why
        return False
