"""What an export says of its training. Whatever could tell of its rows stays in the run's folder.

A hash of a row lets anyone test a guess of it, and so does the fingerprint of a small set. So an export only points to
its run, by a relative path, and those are known only where the run is at hand.
"""

import os
from contextlib import suppress
from pathlib import Path

from vlm_merger.checkpoints.record import Stage
from vlm_merger.support.files import digest, read_versioned, write_json

FILE = "training.json"
FORMAT_VERSION = 1
PRIVATE_SETTINGS = ("data", "media")


def read_history(folder: Path) -> list[Stage]:
    return read_versioned(folder / FILE, FORMAT_VERSION)["stages"] if (folder / FILE).exists() else []


def write_history(folder: Path, stages: list[Stage] | None) -> None:
    if stages:
        write_json(folder / FILE, {"format_version": FORMAT_VERSION, "stages": stages})


def public_history(history: list[Stage]) -> list[Stage]:
    public = []
    for stage in history:
        settings = {key: value for key, value in stage["settings"].items() if key not in PRIVATE_SETTINGS}
        public.append(stage | {"settings": settings})
    return public


def private_folder(run: Path, history: list[Stage]) -> Path:
    """It is named by the losses, among the rest, so a later run in the same place is not taken for this one."""
    return run / "exported" / digest(public_history(history))


def history_for_export(history: list[Stage], run: Path | None, export: Path) -> list[Stage]:
    """Leaves the whole history in the run's folder, and returns what the export may say."""
    public = public_history(history)
    if run and history:
        with suppress(OSError):  # another user's run may be read-only
            write_history(private_folder(run, history), history)
        public[-1]["run"] = os.path.relpath(run.resolve(), export.resolve())
    return public


def history_and_run(export: Path) -> tuple[list[Stage], Path | None]:
    """With the private settings and the run's folder, if that is still where the export says."""
    history = read_history(export)
    place = history[-1].pop("run", None) if history else None
    if place:
        run = (export / place).resolve()
        with suppress(OSError):
            whole = read_history(private_folder(run, history))
            if whole:
                return whole, run
    return history, None
