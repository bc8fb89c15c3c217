"""Prepared sets that are made from another: with other splits, or with rewritten parts."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from vlm_merger.data.hashes import Hashes
from vlm_merger.data.media import pixel_hash
from vlm_merger.data.splitting import hold_out
from vlm_merger.data.store import Indices, Store, read_part, write_indices
from vlm_merger.support.files import atomic_file, link_or_copy, remember, write_json
from vlm_merger.support.ownership import ANY_SET, claimed
from vlm_merger.support.reuse import Kept


def write_manifest(store: Store, parts: list[Path], splits: Indices, out: Path, **facts: Any) -> None:
    """Makes `out` a set about the media of `store`. `parts` lie in it, one for each of the store's."""
    if (store.folder / "downloads").is_dir():
        shutil.copytree(store.folder / "downloads", out / "downloads", dirs_exist_ok=True)
    files = [
        file
        | {"path": remember(roots.rows / Path(file["path"]["absolute"]).name, out)}
        | {"media_root": remember(roots.media, out)}
        for file, roots in zip(store.files, store.roots, strict=True)
    ]
    named = [part | {"name": path.name} for part, path in zip(store.parts, parts, strict=True)]
    changes = write_indices(list(map(read_part, parts)), splits, out) | {"parts": named, "files": files}
    write_json(out / "manifest.json", store.manifest | changes | facts)


def rearranged(store: Store, splits: Indices, out: Path) -> None:
    """Some of its rows as a set of their own, which stays as it is when the first is prepared again."""
    with claimed(out, ANY_SET):
        (out / "parts").mkdir(exist_ok=True)
        parts = [out / "parts" / part["name"] for part in store.parts]
        for part in parts:
            if not part.exists():
                with atomic_file(part) as scratch:
                    link_or_copy(store.rows_folder / "parts" / part.name, scratch)
        write_manifest(store, parts, {"train": store.index[:0], "held_out": store.index[:0], **splits}, out)


def split_in_two(store: Store, amount: float, seed: int, kept: Kept) -> Indices:
    """By the rule of `data prepare --held-out`, for all sources together. `kept` spares decoding a picture twice."""
    hashes, pixel_hashes = [], []
    known_pixels: dict[int | None, int] = {int(content): pixels for content, pixels in kept.values.items()}
    for position in range(len(store)):
        row = store[position]
        *own, whole_row = store.hashes_of(position)
        hashes.append(own or [whole_row])
        if len(hashes[-1]) == len(row.sample.media):  # not so for text, or where a file of format 1 is gone
            pixel_hashes += [pixel_hash(media, row.roots, known_pixels) for media in row.sample.media]
        else:
            pixel_hashes += hashes[-1]
    decoded = {str(content): pixels for content, pixels in known_pixels.items() if content not in (None, pixels)}
    kept.add({content: pixels for content, pixels in decoded.items() if content not in kept})
    groups = Hashes.of_rows(hashes).merged_by(np.array(pixel_hashes, np.uint64)).groups()
    none = np.zeros(len(store), bool)
    held = np.isin(groups, hold_out(groups, amount, seed, free=~none, held=none, label=str(store.folder)))
    return {"train": store.index[~held], "held_out": store.index[held]}
