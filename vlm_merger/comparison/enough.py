"""Whether there are enough pictures for a verdict. It is known from the questions alone, before any model runs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from vlm_merger.data.store import Store
from vlm_merger.evaluation.bootstrap import TAIL, pictures_needed
from vlm_merger.evaluation.pictures import hashes_of_row, pictures_of
from vlm_merger.model.sizing import spread
from vlm_merger.terminal import log


def weights_of(tasks: Sequence[str]) -> np.ndarray:
    """Each question's task → its part in the score [Q], in which every task weighs the same."""
    counts = Counter(tasks)
    return np.array([1 / (counts[task] * len(counts)) for task in tasks])


def too_few(pictures: np.ndarray, weights: np.ndarray, keep: float | None = None, rivals: int = 1) -> str | None:
    """The reason, if not even the best case would show a lead over `rivals`, or that a share `keep` is kept."""
    sizes = np.bincount(pictures, weights) if len(pictures) else np.ones(1)
    share = max(keep, 0.5) if keep and keep < 1 else 0.5  # to keep it all, smaller pictures must be shown to lead
    count, needed = len(set(pictures.tolist())), pictures_needed(sizes, share, TAIL / rivals)
    if count >= needed:
        return None
    aim = f"showing that {100 * keep:g}% of the score is kept" if keep else "a verdict"
    about = "1 picture or text" if count == 1 else f"{count:,} different pictures or texts"
    uneven = "" if np.allclose(sizes, sizes[0]) else ", as some weigh more in the score than others"
    return f"the questions are about {about}, and {aim} needs at least {needed:,}{uneven}."


def warn_if_too_few(
    store: Store, limit: int | None = None, keep: float | None = None, rivals: int = 1, advice: str = ""
) -> str | None:
    """Prints and returns what the verdict on these rows is bound to be."""
    rows = [store[position] for position in spread(len(store), min(len(store), limit or len(store)))]
    asked = [(row.source, hashes) for row in rows for hashes in [hashes_of_row(row)] * len(row.sample.answers)]
    pictures = pictures_of([hashes for _, hashes in asked]) if asked else np.zeros(0, int)
    reason = too_few(pictures, weights_of([source for source, _ in asked]), keep, rivals)
    if not reason:
        return None
    if len(rows) < len(store):
        advice = f"The limit leaves out {len(store) - len(rows):,} of the rows. {advice}"
    text = f"Too few to tell: {reason} {advice}".strip()
    log.print(text)
    return text
