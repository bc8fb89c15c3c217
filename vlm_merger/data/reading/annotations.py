"""Which of a folder's files are its annotations, and which of its pictures they leave unnamed."""

import os
import re
import tarfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname

from vlm_merger.data.reading import csv_rows, folders, workbooks
from vlm_merger.data.reading.folders import Listing, captions_in, leave_out_the_rest, list_folder, media_in
from vlm_merger.data.reading.keys import OTHER_SPLITS, ROLES, Reading, files_in, plain
from vlm_merger.data.reading.outputs import is_exported, is_our_table
from vlm_merger.data.reading.sources import JSON_SUFFIXES, stored_rows
from vlm_merger.data.reading.tables import column_names
from vlm_merger.data.report import describe_left_out
from vlm_merger.model.errors import UserError
from vlm_merger.support.terminal import log

# A folder often holds the same rows twice, so only the first of these kinds that it has is read.
Kinds = Sequence[tuple[str, ...]]
PREFERENCE: Kinds = [(".parquet",), (".arrow",), JSON_SUFFIXES, (".tar",), csv_rows.SUFFIXES + workbooks.SUFFIXES]
NOT_ROWS = re.compile(r"(_meta|dataset_infos?|dataset_dict|^state|^index|^manifest|^report)\.json$|^cache-.*\.arrow$")
ROW_KEYS = {*ROLES["messages"], *ROLES["question"], *ROLES["image"], *ROLES["video"], "instruction", "image_1"}
PEEKED_ROWS = 20

# Why a file is left out.
NO_ROWS = "a table without a question or a picture (--column ROLE=KEY names one)"
OTHER_KIND = "perhaps the same rows in another format (to read such a file too, give it by name)"
OTHER_SPLIT = "of a test or validation split"
UNNAMED = "a picture or video that no usable row names"
UNASKED = f"{UNNAMED} (--prompt TEXT makes it a row)"


@dataclass
class Contents:
    listing: Listing
    tables: list[str]  # the annotation files to read
    media: list[str]
    other_splits: list[str] = field(default_factory=list)  # their annotation files

    def unnamed_media(self, named: Iterable[str]) -> list[str]:
        """Those whose paths are not in `named`, and which belong to no test split."""
        real_folder, listing = cache(os.path.realpath), self.listing

        def real(path: str) -> tuple[str, str]:
            return real_folder(dirname(path)), basename(path)

        taken = set(map(real, named))
        unnamed = [name for name in self.media if real(os.path.join(listing.folder, name)) not in taken]
        if not self.tables or not unnamed:
            return unnamed
        tested = names_mentioned(listing.folder / name for name in self.other_splits)
        apart = {name for name in unnamed if OTHER_SPLITS.search(dirname(name)) or basename(name) in tested}
        listing.leave_out(apart, OTHER_SPLIT)
        return listing.leave_out_figures([name for name in unnamed if name not in apart])

    def settle(self) -> None:
        """Accounts for the files that are neither annotations, media nor captions."""
        leave_out_the_rest(self.listing, [*self.tables, *self.media, *captions_in(self.listing, self.media)])


def contents_of(folder: Path, kinds: Kinds = PREFERENCE, reading: Reading | None = None) -> Contents:
    """With other `kinds` than the usual, it is a folder of texts, whose tables may have any keys."""
    listing, suffixes = list_folder(folder), sum(kinds, ())
    candidates = [name for name in listing.files if name.lower().endswith(suffixes) and (folder / name).is_file()]
    media = media_in(listing, candidates) if kinds is PREFERENCE else []
    ours = {name for name in candidates if is_our_table(folder / name)}
    tables = [name for name in candidates if name not in ours and not NOT_ROWS.search(basename(name))]
    if not tables and not media:  # then the rows of `data export` are what the user means
        tables = [name for name in candidates if name in ours and is_exported(folder / name)]
    listing.leave_out(ours.difference(tables), folders.OURS)
    if kinds is PREFERENCE and (media or len(tables) > 1):
        keys = ROW_KEYS | {
            key.strip("_") for keys in (reading or Reading()).columns.values() for key in keys.split(",")
        }
        with_rows = [name for name in tables if holds_rows(folder / name, keys)]
        if with_rows or (media and (reading is None or reading.prompt)):  # otherwise their rows say what they lack
            listing.leave_out(set(tables).difference(with_rows), NO_ROWS)
            tables = with_rows
    if not tables and not media:
        listing.keep_only([], folders.NOT_MEDIA)
        wanted = "pictures, videos or " if kinds is PREFERENCE else ""
        lacks = f"{folder} holds no {wanted}files that end in {', '.join(suffixes)}."
        raise UserError("\n".join([lacks, *map(describe_left_out, listing.account())]))
    training = [name for name in tables if not OTHER_SPLITS.search(name)] or tables
    other_splits = sorted(set(tables).difference(training))
    of_each_kind = ([name for name in training if name.lower().endswith(kind)] for kind in kinds)
    chosen = next(filter(None, of_each_kind), [])
    # A workbook gives way only to the CSV that was saved from it.
    saved = {os.path.splitext(name)[0] for name in chosen if name.lower().endswith(csv_rows.SUFFIXES)}
    chosen = [n for n in chosen if not (n.lower().endswith(workbooks.SUFFIXES) and os.path.splitext(n)[0] in saved)]
    listing.leave_out(other_splits, OTHER_SPLIT)
    listing.leave_out(set(training).difference(chosen), OTHER_KIND)
    return Contents(listing, chosen, media, other_splits)


def holds_rows(file: Path, keys: Collection[str]) -> bool:
    """Whether its first rows have one of the keys. One that cannot be read counts, so that its fault is reported."""
    try:
        if file.suffix.lower() == ".tar":  # a WebDataset shard has texts, and an archive of media has none
            with tarfile.open(file, "r:") as shard:
                return any(member.name.endswith((".json", ".txt", ".cls")) for member in islice(shard, 2**10))
        if file.suffix.lower() == ".parquet":
            return any(plain(key) in keys for key in column_names(file))
        with log.capture():  # the reader will speak of titles and sheets when the file is read
            rows = [row for _, row in islice(stored_rows(file), PEEKED_ROWS)]
    except (UserError, tarfile.TarError):
        return True
    if rows and all(isinstance(row, UserError) for row in rows):
        return True
    return any(plain(key) in keys for row in rows if isinstance(row, dict) for key in row)


def names_mentioned(tables: Iterable[Path]) -> set[str]:
    """The last parts of the media's paths in their rows."""
    with log.capture():
        files = (file for table in tables for _, row in stored_rows(table) for file in files_in(row))
        return {basename(file.replace("\\", "/")) for file in files if isinstance(file, str)}
