"""A stage's model and rows. A stopped run keeps enough of both to go on, whatever becomes of their folders."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch

from vlm_merger.checkpoints.assemble import Assembly, assemble, inheriting_if_possible
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.lora import plain_name
from vlm_merger.checkpoints.record import Stage
from vlm_merger.checkpoints.runs import INFO, as_begun, checkpoint_folders, with_whole_weights
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import require_same, run_to_resume
from vlm_merger.model.errors import UserError
from vlm_merger.model.vlm import VLM
from vlm_merger.support.files import atomic_folder, link_or_copy, read_json, write_json
from vlm_merger.training.config import StageConfig

ROWS, BASE = ".rows", "base"  # in the run's folder


class Origin(ModelSource):
    """What a run began from, as told by a checkpoint of its own, which holds the earlier stages' changes too."""

    @property
    def history(self) -> list[Stage]:
        return super().history[:-1]

    @property
    def whole_fingerprint(self) -> str:
        _ = self.fingerprint  # checks the base model
        return super().history[-1]["settings"]["model"]

    def load_with_changes(self, dtype: torch.dtype | None = None) -> tuple[VLM, set[str]]:
        """The changed parameters are left for resuming to fill."""
        assert self.checkpoint
        model = self.load_base(dtype)
        return model, {plain_name(name) for name in self.checkpoint.record.tensors if ".lora_" not in name}


def began_with(config: StageConfig, key: str) -> bool:
    """Whether there is a run to resume, in which this setting was the same."""
    began = run_to_resume(Path(config.out))
    return began is not None and began["config"].get(key) == getattr(config, key)


def source_of(config: StageConfig) -> ModelSource:
    out = Path(config.out)
    model = config.model if isinstance(config.model, str) else str(out / BASE)
    folder = Path(model).expanduser()
    source = ModelSource(as_begun(model, out), config.trust_remote_code)
    is_gone = not (checkpoint_folders(folder) or (folder / INFO).exists() or (folder / "config.json").exists())
    if is_gone and began_with(config, "model"):
        own = next(with_whole_weights(out), None)
        if own:
            source = Origin(str(own.folder), config.trust_remote_code)
    is_kept = source.checkpoint and source.checkpoint.stage.base.is_in(out / BASE)
    source.base_folder = config.base or (str(out / BASE) if is_kept else None)
    return source


def keep_base(config: StageConfig) -> None:
    """A base model inside the earlier stage's folder would go with that, so this run gets links of its own."""
    source = source_of(config)
    kept = Path(config.out) / BASE
    if source.checkpoint and not kept.exists():
        base = Path(source.base).resolve()
        if base.is_dir() and base == source.checkpoint.folder.resolve().with_name(BASE):
            with atomic_folder(kept) as scratch:
                for file in filter(Path.is_file, base.iterdir()):
                    link_or_copy(file, scratch / file.name)


def kept_rows(config: StageConfig) -> Path | None:
    """The run's own copy, if the set has been prepared again since, or deleted."""
    copy = Path(config.out) / ROWS
    if not (copy.exists() and began_with(config, "data")):
        return None
    with suppress(UserError):
        if Store(config.data).identity == Store(config.data, copy=copy).identity:
            return None
    return copy


def keep_rows(store: Store, out: Path) -> None:
    if store.rows_folder != out / ROWS:
        release_rows(out)
        store.copy_to(out / ROWS)


def release_rows(out: Path) -> None:
    if (out / ROWS).exists():
        shutil.rmtree(out / ROWS)


def assemble_base(out: Path, assembly: Assembly, retrofit: bool) -> None:
    """Assembles `out/base`, once. A retrofit inherits unless told, or unless it began without."""
    base, note = out / BASE, out / "assembly.json"
    before = read_json(note) if note.exists() else None
    if isinstance(before, dict):
        before = {"inherit": False} | before
    if assembly.inherit is None and isinstance(before, dict) and checkpoint_folders(out):
        assembly = assembly.model_copy(update={"inherit": before["inherit"]})
    elif assembly.inherit is None and retrofit:
        assembly = inheriting_if_possible(assembly)
    wanted = assembly.model_dump(mode="json") | {"merger": assembly.spec().kind, "inherit": bool(assembly.inherit)}
    if note.exists() and before != wanted:
        if not isinstance(before, dict) or not before.keys() >= {"vision", "merger", "options"}:
            raise UserError(f"{note} was not made by this run. Choose another out.")
        require_same(out, {"model": before}, {"model": wanted})
        shutil.rmtree(base, ignore_errors=True)
    elif base.exists() and not note.exists():
        raise UserError(f"{base} was not made by this run. Choose another out.")
    write_json(note, wanted)
    if not base.exists():
        assemble(assembly, base)
