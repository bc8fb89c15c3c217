"""The owner of a run's checkpoints: only this file names, opens, commits and deletes them."""

import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_merger.checkpoints.hub import COMMIT, weights_fingerprint
from vlm_merger.checkpoints.record import FORMAT_VERSION, LanguageRecord, Record, StageRecord, record_of
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import InvalidJson, atomic_file, link_or_copy, read_json, read_versioned, sync, write_json
from vlm_merger.support.terminal import log

INFO = "checkpoint.json"
SEEN = "trained_on.npy"  # the hashes of a model's training rows, in a run and its checkpoints
OWN_FILE = re.compile(rf"{INFO}|{SEEN}|(weights|optimizer)-\d+-\d+\.safetensors")


class Damaged(UserError, FileNotFoundError):
    """A checkpoint that is not as it was written."""


def checksum(tensor: Tensor) -> str:
    return str(zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data))


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    info: dict[str, Any]  # checkpoint.json as it stands

    @cached_property
    def record(self) -> Record:
        try:
            return record_of(self.info)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            raise UserError(f"{self.folder / INFO} is not a checkpoint's record. {key}: {fault['msg']}.") from None

    @property
    def stage(self) -> StageRecord:
        if not isinstance(self.record, StageRecord):
            raise UserError(f"{self.folder} is a language model, which sees no pictures. See `vlm-merger lm --help`.")
        return self.record

    @property
    def language(self) -> LanguageRecord:
        if not isinstance(self.record, LanguageRecord):
            raise UserError(f"{self.folder} is not a model of `vlm-merger lm train`.")
        return self.record

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Its weights are whole. `resumable` asks for the rest."""
        try:
            checkpoint = cls(folder, read_versioned(folder / INFO, FORMAT_VERSION))
        except (FileNotFoundError, InvalidJson):
            raise Damaged(f"{folder} is incomplete: {INFO} is missing or cut short.") from None
        checkpoint.require_files("weights")
        return checkpoint

    @classmethod
    def resumable(cls, folder: Path) -> "Checkpoint":
        checkpoint = cls.open(folder)
        checkpoint.require_files("optimizer")
        return checkpoint

    def require_files(self, kind: str) -> None:
        for name, size in self.record.files.items():
            path = self.folder / name
            if name.startswith(kind) and not (path.is_file() and path.stat().st_size == size):
                raise Damaged(f"{self.folder} is incomplete: {name} is missing or cut short.")

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def finished(self) -> bool:
        return self.step == self.record.steps

    def warn_if_unfinished(self, doing: str) -> None:
        if not self.finished:
            log.print(f"{doing} step {self.step:,} of {self.record.steps:,}: the run has not finished.")

    @cached_property
    def base(self) -> str:
        """The hub id or folder of the model that training began from."""
        return self.stage.base.find(self.folder)

    @property
    def run(self) -> Path:
        """Its run's folder, or its own if it has been moved out of that."""
        parent = self.folder.resolve().parent
        return parent if (parent / "run.json").exists() else self.folder

    @property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.folder, "weights-*.safetensors")

    def tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """`kind` is "weights" or "optimizer". Tensors are read one at a time."""
        for file in sorted(name for name in self.record.files if name.startswith(kind)):
            try:
                with safe_open(self.folder / file, "pt") as stored:
                    checksums = stored.metadata() or {}  # the first release wrote none
                    for name in stored.keys():  # noqa: SIM118 (not a dict)
                        tensor = stored.get_tensor(name)
                        if checksums and checksums.get(name) != checksum(tensor):
                            raise SafetensorError(f"{name} has changed since it was saved")
                        yield name, tensor
            except SafetensorError as error:
                advice = "Restore it, or move its checkpoint out of the run to use the one before."
                raise Damaged(f"{self.folder / file} is damaged: {error}. {advice}") from None


def checkpoint_folders(run: Path) -> list[Path]:
    """The newest first."""
    folders = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=lambda path: -int(path.name.partition("-")[2]))


def complete_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """The newest first."""
    for folder in checkpoint_folders(run):
        with suppress(Damaged):
            yield Checkpoint.resumable(folder)


def set_damaged_aside(run: Path) -> None:
    """Those newer than the one that resuming will use. With none to use, it refuses rather than start again."""
    faults: dict[Path, Damaged] = {}
    for folder in checkpoint_folders(run):
        try:
            Checkpoint.resumable(folder)
        except Damaged as fault:
            faults[folder] = fault
            continue
        for damaged, why in faults.items():
            log.print(f"Warning: {why} It is now {set_aside(damaged, 'damaged')}, and the run goes on from {folder}.")
        return
    if faults:
        advice = "Restore the file"
        usable = next(with_whole_weights(run), None)
        if usable:
            advice += f", or start a new run from the weights, with model={usable.folder} and another out"
        raise Damaged(
            f"{next(iter(faults.values()))} No other checkpoint can be resumed. {advice}. "
            "To start again from step 1, move the checkpoints away."
        )


def with_whole_weights(run: Path) -> Iterator[Checkpoint]:
    for folder in checkpoint_folders(run):
        with suppress(Damaged):
            yield Checkpoint.open(folder)


def as_begun(name: str, run: Path) -> str:
    """A hub id at the revision that the run began with, whatever its maker has changed since."""
    checkpoint = next(with_whole_weights(run), None)
    if checkpoint and not COMMIT.search(name):
        for pinned in (checkpoint.stage.base.hub, checkpoint.stage.teacher):
            if pinned and pinned.partition("@")[0] == name.partition("@")[0]:
                return pinned
    return name


def set_aside(folder: Path, prefix: str) -> Path:
    name = f"{prefix}-{folder.name}"
    number = 0
    aside = folder.with_name(name)
    while aside.exists():
        number += 1
        aside = folder.with_name(f"{name}.{number}")
    return folder.rename(aside)


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def scratch_of(folder: Path) -> Path:
    """Where a checkpoint's tensors are written, until `commit`."""
    return folder.with_name(f".{folder.name}.partial")


def commit(folder: Path, record: Record) -> None:
    """The checkpoint appears whole, or not at all."""
    scratch = scratch_of(folder)
    files = {file.name: file.stat().st_size for file in sorted(scratch.glob("*.safetensors"))}
    whole = record.model_copy(update={"format_version": FORMAT_VERSION, "files": files})
    write_json(scratch / INFO, whole.model_dump(exclude_unset=True))
    if (folder.parent / SEEN).exists():
        link_or_copy(folder.parent / SEEN, scratch / SEEN)
    sync(scratch)
    if folder.exists():
        set_aside(folder, "damaged")
    scratch.rename(folder)
    sync(folder.parent)


def discard(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under its name."""
    if all(OWN_FILE.fullmatch(file.name) for file in folder.iterdir()):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")))
        return
    aside = set_aside(folder, "from")
    for file in aside.iterdir():
        if OWN_FILE.fullmatch(file.name):
            file.unlink()
    log.print(f"{folder} is deleted. The files that you had put there are in {aside}.")


def prune(out: Path, keep: int) -> None:
    for checkpoint in list(complete_checkpoints(out))[keep:]:
        discard(checkpoint.folder)


def clear_unfinished(run: Path) -> None:
    for leftover in run.glob(".checkpoint-*"):
        if re.fullmatch(r"\.checkpoint-\d+\.(partial|old)", leftover.name):
            shutil.rmtree(leftover)


def find_checkpoint(source: str | Path) -> Checkpoint | None:
    """The checkpoint itself, or a run's newest. None for anything else."""
    path = Path(source).expanduser()
    if (path / INFO).is_file():
        return Checkpoint.open(path)
    if not (path / "run.json").is_file():
        return None
    folders = checkpoint_folders(path)
    if not folders:
        raise UserError(f"The run {path} has no complete checkpoint yet.")
    try:
        return Checkpoint.open(folders[0])
    except Damaged as fault:
        earlier = next(with_whole_weights(path), None)
        if not earlier:
            raise
        raise Damaged(f"{fault} For the weights of an earlier step, name {earlier.folder}.") from None


def holds_language_model(source: str | Path) -> bool:
    """Whether this run, checkpoint or local export comes from `lm train`."""
    checkpoint = find_checkpoint(source)
    if checkpoint:
        return isinstance(checkpoint.record, LanguageRecord)
    config = Path(source).expanduser() / "config.json"
    return config.is_file() and "sparse_attention" in read_json(config)


def read_seen(folder: Path) -> np.ndarray:
    """Empty for a model that has no such record."""
    try:
        return np.load(folder / SEEN) if (folder / SEEN).exists() else np.zeros(0, np.uint64)
    except (ValueError, EOFError):
        raise UserError(f"{folder / SEEN} is damaged. Restore it, or delete it to do without.") from None


def write_seen(folder: Path, hashes: np.ndarray | None) -> None:
    if hashes is not None and len(hashes):
        with atomic_file(folder / SEEN) as scratch, scratch.open("wb") as file:
            np.save(file, hashes)
