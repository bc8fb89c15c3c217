"""What a folder holds. Each file is read, or is left out for a reason that the user is told."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_merger.data.media import kind_of
from vlm_merger.data.reading.media_entries import PICTURE, VIDEO
from vlm_merger.data.reading.outputs import is_model, is_our_figure, outputs_in
from vlm_merger.data.reading.text_files import open_text
from vlm_merger.data.reading.webdataset import natural_order
from vlm_merger.data.report import LeftOut, describe_left_out
from vlm_merger.data.sample import Kind
from vlm_merger.support.files import digest, stamp
from vlm_merger.support.terminal import log

# Why a file is left out.
HIDDEN = "hidden, or a program's temporary file"
OURS = "written by vlm-merger"
MODEL = "the folder of a model or a tokenizer"
REPEATED = "a link to a folder that is read already, or that holds this one"
UNOPENED = "a broken link, a device, or not permitted to be read"
NOT_MEDIA = "neither a picture nor a video"
LONE_TEXT = "a text file without a picture or video of its name"

HIDDEN_PREFIXES = (".", "~$")  # Excel keeps ~$NAME beside an open workbook


@dataclass
class Listing:
    """Names are paths below the folder."""

    folder: Path
    files: list[str] = field(default_factory=list)  # those that are not left out so far
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        if gone := set(names):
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
    listing, top = Listing(folder), folder.resolve()
    waiting, seen = deque([""]), set(top.parents)
    while waiting:
        below = waiting.popleft()
        if (real := (folder / below).resolve()) in seen:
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


def named_kind(name: str) -> Kind | None:
    """What its name claims. A file that does not live up to that is a damaged picture or video, and no other file."""
    if PICTURE.search(name):
        return "image"
    return "video" if VIDEO.search(name) else None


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


def leave_out_the_rest(listing: Listing, read: Iterable[str]) -> None:
    rest = set(listing.files).difference(read)
    listing.leave_out([name for name in rest if name.lower().endswith(".txt")], LONE_TEXT)
    listing.leave_out(rest.intersection(listing.files), NOT_MEDIA)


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


def folder_stamp(folder: Path) -> str:
    """Of its captions. A part knows the names of its rows' files, and watches those itself."""
    captions = (name for name in list_folder(folder).files if name.lower().endswith(".txt"))
    return digest([(name, stamp(folder / name)) for name in captions])
