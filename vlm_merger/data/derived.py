"""Prepared sets that are made from another: with other splits, or with rewritten parts."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlm_merger.data.pixel_hashes import PixelHashes
from vlm_merger.data.prepare import count_unanswered, describe_splits
from vlm_merger.data.sides import Hashes, hold_out
from vlm_merger.data.store import FORMAT_VERSION, Split, Store
from vlm_merger.support.files import atomic_file, link_or_copy, remember, write_json
from vlm_merger.support.ownership import ANY_SET, claimed

Indices = Mapping[Split, np.ndarray]  # (part, offset) pairs [rows,2]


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
    changes = {
        "format_version": FORMAT_VERSION,
        "parts": [part | {"name": path.name} for part, path in zip(store.parts, parts, strict=True)],
        "files": files,
        "splits": describe_splits(parts, splits, out),
        "unanswered": count_unanswered(parts, splits),
    }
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


def split_in_two(store: Store, amount: float, seed: int) -> Indices:
    """By the rule of `data prepare --held-out`, for all sources together."""
    hashes, pixels, counts = [], [], []
    pixel_hashes = PixelHashes()
    for position in range(len(store)):
        row, found = store[position], store.hashes_of(position)
        own = found[:-1] or found  # the last is the whole row's
        by_media = len(own) == len(row.sample.media)  # not so for text, or where a file of format 1 is gone
        hashes += own
        pixels += [pixel_hashes.of(media, row.roots) for media in row.sample.media] if by_media else own
        counts.append(len(own))
    every = Hashes(np.array(hashes, np.uint64), np.array(counts))
    groups = every.with_copies_alike(np.array(pixels, np.uint64)).groups()
    none = np.zeros(len(store), bool)
    held = np.isin(groups, hold_out(groups, amount, seed, ~none, none, str(store.folder)))
    return {"train": store.index[~held], "held_out": store.index[held]}
