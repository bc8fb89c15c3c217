"""`prepare`. It stands apart, since it needs no model's code."""

from collections.abc import Mapping, Sequence

from vlm_merger.api.arguments import PathArgument, given, path_of, plain, require_positive, several
from vlm_merger.api.results import PreparedSet
from vlm_merger.data import prepare as preparing
from vlm_merger.data.mixture import Mixture, Overlap, mixture_of
from vlm_merger.support.settings import validate


def prepare(
    files: PathArgument | Sequence[PathArgument],
    out: PathArgument,
    *,
    media_root: PathArgument | None = None,
    root: PathArgument | None = None,
    held_out: float | None = None,
    seed: int | None = None,
    decode: bool = False,
    strict: bool = False,
    min_kept: float = 0.25,
    fetch_urls: bool = False,
    unanswered: bool = False,
    workers: int | None = None,
    prompt: str | None = None,
    columns: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    overlap: Overlap | None = None,
) -> PreparedSet:
    """Checks every row of annotation files, of a folder of pictures or of a mixture, and writes a prepared set."""
    require_positive(workers=workers)
    mixture, start = mixture_of(plain(several(files)), path_of(root) if root else None)
    mixture = validate(Mixture, dict(mixture) | given(held_out=held_out, seed=seed, overlap=overlap), "prepare")
    options = preparing.Options(
        media_root=path_of(media_root) if media_root else None,
        check="decode" if decode else "headers",
        fetch_urls=fetch_urls, strict=strict, min_kept=min_kept, workers=workers, unanswered=unanswered,
        ignore=several(ignore), columns=columns or {}, prompt=prompt,
    )  # fmt: skip
    return PreparedSet(path_of(out), preparing.prepare(mixture, start, path_of(out), options))
