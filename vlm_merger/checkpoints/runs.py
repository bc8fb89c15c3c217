"""The owner of a run's checkpoints: only this file names, opens, commits and deletes them."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_merger.checkpoints.hub import weights_fingerprint
from vlm_merger.checkpoints.record import FORMAT_VERSION, LanguageRecord, Record, Stage, StageRecord, record_of
from vlm_merger.errors import UserError
from vlm_merger.files import InvalidJson, read_json, read_versioned, recall, sync, write_json
from vlm_merger.terminal import log

INFO = "checkpoint.json"
HISTORY, HISTORY_VERSION = "training.json", 1  # in an export
LANGUAGE_MODEL = "language_model"  # the key of its config, in a checkpoint of `lm train`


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
        checkpoint = cls(folder, read_versioned(folder / INFO, FORMAT_VERSION))
        for name, size in checkpoint.record.files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise FileNotFoundError(f"{folder} is incomplete: {name} is missing or cut short.")
        return checkpoint

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def finished(self) -> bool:
        return self.step == self.record.steps

    def warn_if_unfinished(self, doing: str) -> None:
        if not self.finished:
            log.print(f"{doing} step {self.step:,} of {self.record.steps:,}: the run has not finished.")

    @property
    def base(self) -> str:
        """The hub id or folder of the model that training began from."""
        return self.stage.base.hub or str(recall(self.stage.base.model_dump(), self.folder))

    @property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.folder, "weights-*.safetensors")

    def tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """`kind` is "weights" or "optimizer". Tensors are read one at a time."""
        for file in sorted(name for name in self.record.files if name.startswith(kind)):
            try:
                with safe_open(self.folder / file, "pt") as stored:
                    yield from ((name, stored.get_tensor(name)) for name in stored.keys())  # noqa: SIM118
            except SafetensorError as error:
                raise UserError(f"{self.folder / file} is damaged: {error}") from None


def checkpoint_folders(run: Path) -> list[Path]:
    """The newest first."""
    folders = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=lambda path: -int(path.name.partition("-")[2]))


def complete_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """The newest first."""
    for folder in checkpoint_folders(run):
        try:
            yield Checkpoint.open(folder)
        except (FileNotFoundError, InvalidJson):
            continue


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
    sync(scratch)
    if folder.exists():  # an incomplete one, which resuming passed over
        discard(folder)
    scratch.rename(folder)
    sync(folder.parent)


def discard(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under its name."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")))


def prune(out: Path, keep: int) -> None:
    for checkpoint in list(complete_checkpoints(out))[keep:]:
        discard(checkpoint.folder)


def clear_unfinished(run: Path) -> None:
    for leftover in run.glob(".checkpoint-*"):
        shutil.rmtree(leftover)


def find_checkpoint(source: str | Path) -> Checkpoint | None:
    """The checkpoint itself, or a run's newest. None for anything else."""
    path = Path(source).expanduser()
    if (path / INFO).is_file():
        return Checkpoint.open(path)
    if not (path / "run.json").is_file():
        return None
    if (newest := next(complete_checkpoints(path), None)) is None:
        raise UserError(f"The run {path} has no complete checkpoint yet.")
    return newest


def holds_language_model(source: str | Path) -> bool:
    """Whether this run, checkpoint or local export comes from `lm train`."""
    if checkpoint := find_checkpoint(source):
        return isinstance(checkpoint.record, LanguageRecord)
    config = Path(source).expanduser() / "config.json"
    return config.is_file() and "sparse_attention" in read_json(config)


def read_history(folder: Path) -> list[Stage]:
    return read_versioned(folder / HISTORY, HISTORY_VERSION)["stages"] if (folder / HISTORY).exists() else []


def write_history(folder: Path, stages: list[Stage] | None) -> None:
    if stages:
        write_json(folder / HISTORY, {"format_version": HISTORY_VERSION, "stages": stages})
