"""The model that a stage assembles for itself."""

import shutil
from pathlib import Path

from vlm_merger.checkpoints.assemble import Assembly, assemble, inheriting_if_possible
from vlm_merger.checkpoints.runs import checkpoint_folders
from vlm_merger.engine.run_folder import require_same
from vlm_merger.errors import UserError
from vlm_merger.files import read_json, write_json


def model_in(out: Path, assembly: Assembly, retrofit: bool = False) -> None:
    """Assembles `out/base`, once. A retrofit inherits unless told, or unless it began without."""
    base, note = out / "base", out / "assembly.json"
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
