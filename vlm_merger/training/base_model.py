"""The model that a stage assembles for itself."""

import shutil
from pathlib import Path

from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.engine.run_folder import require_same
from vlm_merger.errors import UserError
from vlm_merger.files import read_json, write_json


def model_in(out: Path, assembly: Assembly) -> None:
    """Assembles `out/base`, once."""
    base, note = out / "base", out / "assembly.json"
    wanted = assembly.model_dump(mode="json") | {"merger": assembly.spec().kind}
    if note.exists() and (before := read_json(note)) != wanted:
        if not isinstance(before, dict) or not before.keys() >= {"vision", "merger", "options"}:
            raise UserError(f"{note} was not made by this run. Choose another out.")
        require_same(out, {"model": before}, {"model": wanted})
        shutil.rmtree(base, ignore_errors=True)
    elif base.exists() and not note.exists():
        raise UserError(f"{base} was not made by this run. Choose another out.")
    write_json(note, wanted)
    if not base.exists():
        assemble(assembly, base)
