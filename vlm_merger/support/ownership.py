"""We replace only what we wrote. Each kind of output is known by its content, so that copies and moves count too."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vlm_merger.model.errors import UserError
from vlm_merger.support.files import InvalidJson, read_json, require_writable
from vlm_merger.support.locks import locked, reserved

SIGNATURE = "Drawn by vlm-merger"  # in a figure's metadata
SEAL = b"<!-- vlm-merger "  # a report's last line, with the digest of the others
LARGEST = 2**30  # bytes of a file that could be ours

Test = Callable[[Path], bool]


def record(*keys: str, without: str = "") -> Test:
    def test(path: Path) -> bool:
        with path.open("rb") as file:
            if b'"format_version"' not in file.read(2**12):  # so that a model's weights are not read whole
                return False
        try:
            content = read_json(path)
        except InvalidJson:
            return False
        return isinstance(content, dict) and content.keys() >= set(keys) and without not in content

    return test


def sealed(report: bytes) -> bytes:
    return report + SEAL + hashlib.sha256(report).hexdigest()[:16].encode() + b" -->\n"


def is_sealed(path: Path) -> bool:
    """False once the user has edited it."""
    content = path.read_bytes()
    return content == sealed(content.rpartition(SEAL)[0])


def is_signed(path: Path) -> bool:
    return SIGNATURE.encode() in path.read_bytes()


def or_unmarked(test: Test, *signs: bytes) -> Test:
    """The first release marked no report. Its comparisons lack the key `reports`."""

    def either(path: Path) -> bool:
        results, content = path.with_name("results.json"), path.read_bytes()
        unmarked = results.is_file() and record("arms", without="reports")(results) and SEAL not in content
        return test(path) or (unmarked and any(sign in content[:1000] for sign in signs))

    return either


def is_result(path: Path) -> bool:
    return record("model", "settings")(path)


@dataclass(frozen=True)
class OutputKind:
    """A folder that a command writes into, and may write into again."""

    title: str
    files: dict[str, Test]  # those that it replaces. The first is its record
    entries: list[str] = field(default_factory=list)  # patterns for what may be there only beside that record


TITLES = b"Mergers compared", b"Attention compared"
PREPARED_SET = OutputKind(
    "a prepared set",
    {"manifest.json": record("splits", "parts", without="answered_by"), "report.json": record("sources", "rejected")},
)
ANSWERED_SET = OutputKind("a set of `data answer`", {"manifest.json": record("splits", "parts", "answered_by")})
ANY_SET = OutputKind("a prepared set", {"manifest.json": record("splits", "parts")})
RUN = OutputKind(
    "a run",
    {"run.json": record("identity", "config")},
    ["checkpoint-*", ".checkpoint-*", "metrics.jsonl", "config.json", "tokenizer", ".rows", "trained_on.npy"],
)
COMPARISON = OutputKind(
    "a comparison",
    {
        "results.json": record("arms", "baseline"),
        "results.md": or_unmarked(is_sealed, *TITLES),
        "report.html": or_unmarked(is_sealed, *TITLES),
        "accuracy.png": or_unmarked(is_signed, b"Matplotlib"),
    },
)
STUDY = OutputKind("a study", {"study.json": record("arms"), **COMPARISON.files}, ["[!.]*"])
SWEEP = OutputKind(
    "a sweep",
    {"sweep.json": record("curves"), "sweep.png": is_signed, "report.html": is_sealed},
    ["evaluations", "prepared", "export", "export.earlier-*", "sweep.earlier-*", "report.earlier-*"],
)
RETROFIT = OutputKind("a retrofit", {"retrofit.json": record("identity"), **COMPARISON.files}, ["[!.]*"])


def is_foreign(path: Path, test: Test) -> bool:
    """An empty file, as mktemp makes it, has nothing to lose."""
    if not path.is_file():
        return os.path.lexists(path)
    size = path.stat().st_size
    return size > 0 and (size >= LARGEST or not test(path))


def require_ours(folder: Path, kind: OutputKind) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and {kind.title} needs a folder.")
    foreign = [folder / name for name, test in kind.files.items() if is_foreign(folder / name, test)]
    if not (folder / next(iter(kind.files))).exists():
        foreign += [entry for pattern in kind.entries for entry in folder.glob(pattern)]
    if foreign:
        raise UserError(
            f"{foreign[0]} is not part of {kind.title} as vlm-merger wrote it, and could be lost. "
            "Move it away, or choose another folder."
        )


@contextmanager
def claimed(folder: Path, kind: OutputKind, wait: bool = False) -> Iterator[None]:
    """Refuses a folder where something would be lost, and a second writer."""
    require_ours(folder, kind)  # before a lock file is left there
    with locked(folder, wait):
        require_ours(folder, kind)
        yield


def require_our_file(path: Path, test: Test) -> None:
    require_writable(path)
    if is_foreign(path, test):
        raise UserError(
            f"{path} was edited, or was not written by this command, and would be lost. Choose another name."
        )


@contextmanager
def claimed_file(path: Path, test: Test) -> Iterator[None]:
    """The same for one file. Hold it from before the long work."""
    require_our_file(path, test)
    with reserved(path):
        yield
