"""A training run's checkpoints. They hold what trained, and point to the model that holds the rest."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_merger.checkpoints.hub import weights_fingerprint
from vlm_merger.data.store import recall
from vlm_merger.files import read_json, read_versioned, write_json
from vlm_merger.terminal import log

FORMAT_VERSION = 1
INFO = "checkpoint.json"
HISTORY, HISTORY_VERSION = "training.json", 1  # in an export
LANGUAGE_MODEL = "language_model"  # the key of its config, in a checkpoint of `lm train`


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    info: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        checkpoint = cls(folder, read_versioned(folder / INFO, FORMAT_VERSION))
        for name, size in checkpoint.info["files"].items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise FileNotFoundError(f"{folder} is incomplete: {name} is missing or cut short.")
        return checkpoint

    @property
    def step(self) -> int:
        return self.info["step"]

    @property
    def finished(self) -> bool:
        return self.step == self.info["steps"]

    def warn_if_unfinished(self, doing: str) -> None:
        if not self.finished:
            log.print(f"{doing} step {self.step:,} of {self.info['steps']:,}: the run has not finished.")

    @property
    def base(self) -> str:
        """The hub id or folder of the model that training began from."""
        return self.info["base"].get("hub") or str(recall(self.info["base"], self.folder))

    @property
    def fingerprint(self) -> str:
        return weights_fingerprint(self.folder, "weights-*.safetensors")

    def tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """`kind` is "weights" or "optimizer". Tensors are read one at a time."""
        for file in sorted(name for name in self.info["files"] if name.startswith(kind)):
            try:
                with safe_open(self.folder / file, "pt") as stored:
                    yield from ((name, stored.get_tensor(name)) for name in stored.keys())  # noqa: SIM118
            except SafetensorError as error:
                raise ValueError(f"{self.folder / file} is damaged: {error}") from None


def checkpoint_folders(run: Path) -> list[Path]:
    """The newest first."""
    folders = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=lambda path: -int(path.name.partition("-")[2]))


def complete_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """The newest first."""
    for folder in checkpoint_folders(run):
        try:
            yield Checkpoint.open(folder)
        except FileNotFoundError:
            continue
        except ValueError as error:
            if "not valid JSON" not in str(error):
                raise


def find_checkpoint(source: str | Path) -> Checkpoint | None:
    """The checkpoint itself, or a run's newest. None for anything else."""
    path = Path(source).expanduser()
    if (path / INFO).is_file():
        return Checkpoint.open(path)
    if not (path / "run.json").is_file():
        return None
    if (newest := next(complete_checkpoints(path), None)) is None:
        raise ValueError(f"The run {path} has no complete checkpoint yet.")
    return newest


def holds_language_model(source: str | Path) -> bool:
    """Whether this run, checkpoint or local export comes from `lm train`."""
    if checkpoint := find_checkpoint(source):
        return LANGUAGE_MODEL in checkpoint.info
    config = Path(source).expanduser() / "config.json"
    return config.is_file() and "sparse_attention" in read_json(config)


def read_history(folder: Path) -> list[dict[str, Any]]:
    return read_versioned(folder / HISTORY, HISTORY_VERSION)["stages"] if (folder / HISTORY).exists() else []


def write_history(folder: Path, stages: list[dict[str, Any]] | None) -> None:
    if stages:
        write_json(folder / HISTORY, {"format_version": HISTORY_VERSION, "stages": stages})
