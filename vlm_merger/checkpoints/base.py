"""Finds the model that a run began from, after either has been moved or copied."""

from contextlib import suppress
from pathlib import Path

from vlm_merger.checkpoints.hub import settings_fingerprint, weights_fingerprint
from vlm_merger.checkpoints.record import Base
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import candidates, is_own

BASE_ADVICE = "If it is elsewhere now, say where: --base DIR for `vlm-merger export`, or base=DIR for training."


def difference(base: Base, folder: Path) -> str | None:
    """How the model in `folder` differs from that one."""
    if weights_fingerprint(folder) != base.fingerprint:
        return "its weights differ"
    if base.settings not in (None, settings_fingerprint(folder)):
        return "its merger's options, its config or its tokenizer differ"
    return None


def is_in(base: Base, folder: Path) -> bool:
    with suppress(UserError, OSError):
        return not difference(base, folder)
    return False


def find_base(base: Base, checkpoint: Path) -> str:
    """Its hub id or its folder. One that the run held comes before whatever now stands at the old path."""
    if base.hub:
        return base.hub
    places = candidates(saved := base.model_dump(), checkpoint, levels=1)
    fitting = [place for place in places if len(places) > 1 and is_in(base, place)]
    if len(set(map(settings_fingerprint, fitting))) > 1 and not is_own(saved, levels=1):
        raise UserError(f"{checkpoint} began from {fitting[0]} or from {fitting[1]}, which differ. {BASE_ADVICE}")
    return str((fitting or places)[0])
