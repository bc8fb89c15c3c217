"""What vlm-merger has written among a user's files, whole or in part. None of it is read as data."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

from vlm_merger.data.store import PART_NAME
from vlm_merger.support import ownership

END = 2**15  # bytes at either end of a file, where its marks are
RECORD = re.compile(rb'\{\n(.*\n)*?  "format_version": \d')
ANSWERS = re.compile(rb'(\xef\xbb\xbf)?file.answer.cut.error\s|\{"file": ".*", "answer": ["n]')  # of `ask --each`
EXPORTED_ROWS = re.compile(rb'\{"messages": \[.*\], "source": ".*", "split": "(train|held_out)"\}\n')
RELATIVE_MEDIA = re.compile(rb'"(image|video)": \[?"[^/]')  # `data export` writes absolute paths
LONGEST_EXPORTED_ROW = 2**20  # bytes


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
