"""Rows of a bare folder of pictures and videos: one for each, with the caption that lies beside it."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_merger.data.media_entries import PICTURE, VIDEO
from vlm_merger.data.store import PART_NAME
from vlm_merger.data.webdataset import natural_order
from vlm_merger.files import digest, stamp
from vlm_merger.terminal import log


def is_media(name: str) -> bool:
    return bool(PICTURE.search(name) or VIDEO.search(name))


def names_in(folder: Path) -> list[str]:
    """Of its files at any depth, without the hidden ones, and without a prepared set's that lies inside it."""
    names = glob.glob("**/*.*", root_dir=folder, recursive=True)
    sets = {name.rpartition("parts/")[0] for name in names if is_part(name)}
    own = tuple(f"{home}{entry}" for home in sets for entry in ("parts/", "downloads/", "manifest.json", "report.json"))
    return [name for name in names if not name.startswith(own)]


def is_part(name: str) -> bool:
    return Path(name).parent.name == "parts" and bool(PART_NAME.fullmatch(Path(name).name))


def media_row(path: Path, name: str) -> dict[str, Any]:
    row = {"image" if PICTURE.search(name) else "video": name, "folder": Path(name).parent.name or None}
    if (caption := path.with_suffix(".txt")).is_file():
        row["answer"] = caption.read_text("utf-8-sig", "surrogateescape").strip()
    return row


def media_names(folder: Path) -> list[str]:
    """It says what else is there."""
    names = sorted(names_in(folder), key=natural_order)
    if others := [name for name in names if not (is_media(name) or name.endswith(".txt") or (folder / name).is_dir())]:
        log.print(f"{folder}: {len(others):,} files are neither pictures nor videos, such as {others[0]}.")
    return list(filter(is_media, names))


def read_folder_rows(folder: Path) -> Iterator[dict[str, Any]]:
    return (media_row(folder / name, name) for name in media_names(folder))


def folder_stamp(folder: Path) -> str:
    return digest([(name, stamp(folder / name)) for name in sorted(names_in(folder))])
