"""Evaluates models on one set at several resolutions. A result that is there already is not made again."""

import gc
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from vlm_merger.checkpoints.features import FeatureCache, cache_features, uncached
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Row, Store
from vlm_merger.estimates.equal_tokens import Changes, in_words
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer, usual_dtype
from vlm_merger.evaluation.asking import progress_beside
from vlm_merger.evaluation.divergence import Reference
from vlm_merger.evaluation.scoring import Protocol, asked_positions, evaluate
from vlm_merger.support.files import digest, write_json
from vlm_merger.support.terminal import log


@dataclass
class Loader:
    """Holds one model at a time."""

    dtype: torch.dtype | None = None
    cache: FeatureCache | None = None
    ranks: int | None = None  # one for each GPU
    held: Answerer | None = field(default=None, init=False)

    def __call__(self, source: ModelSource, changes: Changes) -> Answerer:
        if not self.held or self.held.source is not source:
            self.release()
            self.held = Answerer(source, self.dtype, ranks=self.ranks)
            if self.cache:
                cache_features(self.held.model.tower, self.cache)
        return self.held.at(**changes)

    def release(self) -> None:
        if self.held:
            self.held.stop_workers()
        self.held = None
        gc.collect()
        torch.cuda.empty_cache()


@dataclass
class Scorer:
    store: Store
    folder: Path
    protocol: Protocol
    load: Loader
    reference: tuple[ModelSource, Changes] | None = None  # each result then has its KL divergence from this one

    @cached_property
    def rows(self) -> list[Row]:
        return [self.store[position] for position in asked_positions(self.store, self.protocol.limit)]

    @cached_property
    def workload(self) -> Workload:
        return Workload.of(row.sample.media for row in self.rows)

    @cached_property
    def loaded_reference(self) -> Reference | None:
        return Reference(self.load(*self.reference), self.rows) if self.reference else None

    def result(self, source: ModelSource, changes: Changes) -> Path:
        models = [self.identity(*model) for model in filter(None, [(source, changes), self.reference])]
        key = digest(models, self.store.split, self.store.identity, self.protocol.limit, self.protocol.max_new_tokens)
        file = self.folder / f"{re.sub(r'[^a-zA-Z0-9]+', '-', Path(source.name).name)[-60:]}-{key[:16]}.json"
        if not file.exists():
            log.print(f"Evaluating {source.name}, {in_words(changes)}.")
            reference, answerer = self.loaded_reference, self.load(source, changes)
            with progress_beside(file) as progress:
                result = evaluate(answerer, self.store, self.protocol, progress)
                with uncached(answerer.model.tower):
                    result["prefill"] = result["prefill"] or answerer.prefill(answerer.meter.kept)
                write_json(file, {**result, "kl": reference and reference.divergence(answerer)})
        return file

    def identity(self, source: ModelSource, changes: Changes) -> list[object]:
        resolution = replace(source.pixels.resolution, **changes).stored()
        dtype = self.load.dtype or usual_dtype(source)
        return [source.whole_fingerprint, source.settings_fingerprint, source.size, resolution, dtype]
