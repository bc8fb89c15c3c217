"""The one rule for reuse: a stored result is used again exactly when all its inputs are the same.

Every field of a dataclass is an input unless it says `compare=False`, so a setting that is added later cannot be
forgotten. A file counts by its content. A failure is never kept.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from vlm_merger.support.files import digest, read_json, stamp, write_json
from vlm_merger.support.terminal import log

FORMAT_VERSION = 2  # of what is kept. It is a part of every key, so raise it when the same inputs give other answers
KEPT = "answers-" + "[0-9a-f]" * 24 + ".json"


@lru_cache(maxsize=2**16)
def hashed_once(file: Path, stamped: object) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def content_of(file: Path) -> str:
    if file.is_symlink() and file.resolve().parent.name == "blobs":  # the hub's cache names a file by its hash
        return file.resolve().name
    return hashed_once(file.absolute(), stamp(file))


def as_plain(value: Any) -> Any:
    """For JSON. An object that is no dataclass states its own `inputs`."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Path):
        return content_of(value)
    if hasattr(type(value), "inputs"):
        return as_plain(value.inputs)
    if is_dataclass(value):
        return as_plain({field.name: getattr(value, field.name) for field in fields(value) if field.compare})
    if isinstance(value, Mapping):
        return {key: as_plain(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    raise TypeError(f"A {type(value).__name__} cannot be an input.")


def key_of(*inputs: Any) -> str:
    return digest(FORMAT_VERSION, as_plain(inputs))


class Kept:
    """Small results by their keys, such as the answer to each question. Without a folder they last for one command."""

    def __init__(self, folder: Path | None = None, known: Mapping[str, Any] | None = None) -> None:
        self.folder, self.known = folder, dict(known or {})
        self.used: dict[str, Any] = {}  # what this command found or made

    @cached_property
    def values(self) -> dict[str, Any]:
        values = dict(self.known)
        for file in self.folder.glob(KEPT) if self.folder else ():
            stored = read_json(file)
            if isinstance(stored, dict):  # format 1 had a list for each batch, and no key for a row
                values |= stored
        return values

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __getitem__(self, key: str) -> Any:
        self.used[key] = self.values[key]
        return self.values[key]

    def add(self, results: dict[str, Any]) -> None:
        """Each call writes a file of its own, so a kill loses only the work in hand."""
        if self.folder and results:
            write_json(self.folder / f"answers-{digest(list(results))}.json", results)
        self.values.update(results)
        self.used.update(results)

    def made(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self:
            self.add({key: make()})
        return self[key]


@contextmanager
def kept_beside(result: Path, known: Mapping[str, Any] | None = None) -> Iterator[Kept]:
    """For a result that is one file. The folder goes once the block has ended well."""
    folder = result.with_name(f".{result.name}.progress")
    yield Kept(folder, known)
    for file in [*folder.glob(KEPT), *folder.glob(f".{KEPT}.*.partial")]:
        file.unlink()
    with suppress(OSError):  # it is not there, or holds something of the user's
        folder.rmdir()


def unused_name(path: Path) -> Path:
    """NAME.earlier-1.SUFFIX, or the next number that is free."""
    names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(result: Path) -> None:
    """A finished result is never overwritten by that of other inputs."""
    log.print(f"{result} has the result of other inputs, and is now {result.rename(unused_name(result))}.")
