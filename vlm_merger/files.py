"""Files and folders that appear whole or not at all, and fingerprints that tell whether they changed."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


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
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists and is not an empty folder. Choose another, or delete it.")


def require_writable(file: Path) -> None:
    """Finds out before the long work, not after it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise ValueError(f"Cannot write the file {file}: it is a folder, or its folder is read-only.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `folder` if the block ends well. Nothing is ever overwritten."""
    require_empty(folder)
    folder = folder.resolve()
    scratch = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.replace(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class InUse(ValueError):
    pass


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Refuses a second writer. Forked workers do not inherit this kind of lock, so it ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InUse(f"{folder} is in use by another run. Stop that one, or choose another folder.") from None
        yield


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


class InvalidJson(ValueError):
    pass


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidJson(f"{path} is not valid JSON: {error}") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    stored = read_json(path)
    if stored["format_version"] > newest:
        raise ValueError(f"{path} has format {stored['format_version']}. Upgrade vlm-merger to open it.")
    return stored


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:24]


def stamp(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def remember(path: Path, home: Path) -> dict[str, str]:
    """A path that `recall` finds again after `home` has moved, with it or without it."""
    return {
        "absolute": os.path.abspath(path),
        "relative": os.path.relpath(path.parent.resolve() / path.name, home.resolve()),
    }


def recall(saved: dict[str, str], home: Path) -> Path:
    beside = Path(os.path.normpath(home.resolve() / saved["relative"]))
    return Path(saved["absolute"]) if os.path.exists(saved["absolute"]) or not beside.exists() else beside
