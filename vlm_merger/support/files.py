"""Files and folders that appear whole or not at all, and fingerprints that tell whether they changed."""

import csv
import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlm_merger.model.errors import UserError
from vlm_merger.support.locks import reserved

FORMULA_SIGNS = tuple("=+-@＝＋－＠")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # each writer has its own
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another, or delete it.")


def require_writable(file: Path) -> None:
    """Finds out before the long work, not after it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise UserError(f"Cannot write the file {file}: it is a folder, or its folder is read-only.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `folder` if the block ends well. Nothing is ever overwritten."""
    require_empty(folder)
    with reserved(folder):
        require_empty(folder)  # another writer may have finished meanwhile
        folder = folder.resolve()
        scratch = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
            scratch.replace(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


class InvalidJson(UserError):
    pass


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidJson(f"{path} is not valid JSON: {error}") from None


def read_versioned(path: Path, newest: int, *keys: str) -> dict[str, Any]:
    """A record of ours, which has the `keys`."""
    stored = read_json(path)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > newest:
        raise UserError(f"{path} has format {version}. Upgrade vlm-merger to open it.")
    if not isinstance(version, int) or not stored.keys() >= set(keys):
        raise UserError(f"{path} is not the {path.name} that vlm-merger writes.")
    return stored


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """A spreadsheet would run a text that begins like a formula, so such a text gets an apostrophe first."""

    def as_text(cell: object) -> object:
        risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(FORMULA_SIGNS))
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:24]


def stamp(path: str | Path) -> tuple[int, int, int] | None:
    """Its size and times. They change with the content, even where a copy has put the old modification time back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remember(path: Path, home: Path) -> dict[str, str]:
    """A path that `candidates` finds again after `home` has moved, with it or without it."""
    return {
        "absolute": os.path.abspath(path),
        "relative": os.path.relpath(path.parent.resolve() / path.name, home.resolve()),
    }


def is_own(saved: dict[str, str], levels: int = 0) -> bool:
    """Whether a remembered path lay inside its home, or inside the folder that many `levels` above it."""
    return Path(saved["relative"]).parts.count("..") <= levels


def candidates(saved: dict[str, str], home: Path, levels: int = 0) -> list[Path]:
    """Where a remembered path may be now, the likelier first. What lay inside a folder is sought there first."""
    places = [Path(saved["absolute"]), Path(os.path.normpath(home.resolve() / saved["relative"]))]
    found = [place for place in (places[::-1] if is_own(saved, levels) else places) if os.path.exists(place)]
    return found[:1] if len(found) == 2 and found[0].samefile(found[1]) else found or places[:1]
