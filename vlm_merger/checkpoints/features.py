"""A frozen ViT's features on disk, so that models that share it see each picture through it once.

An entry's key is the ViT's weights and settings, and the very pixels that enter it. So no change of resolution,
normalisation, decoder or media file can meet a stale entry. Entries are in raster order, and serve every block size.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from vlm_merger.data.encoding import Grid, to_blocks, to_raster
from vlm_merger.model.vlm import Tower, features_of
from vlm_merger.support.locks import lock_file
from vlm_merger.support.settings import Settings

FORMAT_VERSION = 1


class FeatureCache(Settings):
    folder: str
    max_gb: float = Field(gt=0)


def raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data


def tower_key(tower: Tower) -> str:
    settings = [getattr(tower.config, name, None) for name in tower.decisive_settings]
    kinds = [type(child).__name__ for child in tower.children()]  # among them, whether it rotates
    key = hashlib.sha256(repr((FORMAT_VERSION, tower.dtype, settings, kinds)).encode())
    for name, parameter in tower.named_parameters():
        if "merger" not in name:
            key.update(raw(parameter))
    return key.hexdigest()[:24]


class CachedViT:
    """Stands in for a tower's `unmerged`. `hints` gives the ViT's keyword arguments for some grids."""

    def __init__(self, tower: Tower, cache: FeatureCache, hints: Callable[[Sequence[Grid]], dict[str, Any]]) -> None:
        self.tower = tower
        self.compute = tower.unmerged
        self.hints = hints
        self.cache = cache
        self.root = Path(cache.folder).expanduser()
        self.limit = cache.max_gb * 1e9
        self.folder = self.root / tower_key(tower)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.full = False

    def __call__(
        self, pixels: Tensor, grid_thw: Tensor, size: int | None = None, **kwargs: Any
    ) -> BaseModelOutputWithDeepstackFeatures:
        size = size or self.tower.spatial_merge_size
        grids: list[Grid] = [(t, h, w) for t, h, w in grid_thw.tolist()]
        items = pixels.to(self.tower.dtype).split([t * h * w for t, h, w in grids])
        paths = [self.path_of(item, grid, size) for item, grid in zip(items, grids, strict=True)]
        found = [self.read(path, pixels.device, size) for path in paths]
        missing = [place for place, features in enumerate(found) if features is None]
        if missing:
            hints = self.hints([grids[place] for place in missing])
            output = self.compute(torch.cat([items[place] for place in missing]), grid_thw[missing], size=size, **hints)
            fresh = torch.stack(features_of(output))
            for place, features in zip(missing, fresh.split([len(items[n]) for n in missing], dim=1), strict=True):
                found[place] = features
                self.write(paths[place], to_raster(features, grids[place], size))
        last, *deepstack = torch.cat(found, dim=1)  # type: ignore[arg-type]
        return BaseModelOutputWithDeepstackFeatures(
            last_hidden_state=last, pooler_output=last, deepstack_features=deepstack
        )

    def path_of(self, pixels: Tensor, grid: Grid, size: int) -> Path:
        key = hashlib.sha256(raw(to_raster(pixels, grid, size))).hexdigest()
        return self.folder / key[:2] / "{}-{}x{}x{}.safetensors".format(key[2:32], *grid)

    def read(self, path: Path, device: torch.device, size: int) -> Tensor | None:
        """[mergers,N,d], or None for an entry that is missing or damaged."""
        try:
            return to_blocks(load_file(path)["features"].to(device), size)
        except (OSError, SafetensorError):
            return None

    def write(self, path: Path, features: Tensor) -> None:
        """A run goes on without an entry that cannot be stored."""
        if self.full:
            return
        content = save({"features": features.cpu().contiguous()})
        scratch = path.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            if not path.exists() and not self.reserve(len(content)):
                self.full = True
                return
            path.parent.mkdir(exist_ok=True)
            with scratch.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)

    def reserve(self, size: int) -> bool:
        """All processes count in one file. The cache also leaves as much free disk as it takes, for checkpoints."""
        with open(os.open(self.root / "bytes", os.O_RDWR | os.O_CREAT, 0o666), "r+") as ledger:
            lock_file(ledger)
            used = int(ledger.read() or 0) + size
            if used > min(self.limit, shutil.disk_usage(self.root).free):
                return False
            ledger.seek(0)
            ledger.write(str(used))
            return True


def cache_features(
    tower: Tower, cache: FeatureCache, hints: Callable[[Sequence[Grid]], dict[str, Any]] = lambda grids: {}
) -> None:
    tower.unmerged = CachedViT(tower, cache, hints)  # type: ignore[assignment]


@contextmanager
def uncached(tower: Tower) -> Iterator[None]:
    """For timing the ViT."""
    standing = tower.unmerged
    tower.unmerged = getattr(standing, "compute", standing)  # type: ignore[method-assign]
    try:
        yield
    finally:
        tower.unmerged = standing  # type: ignore[method-assign]
