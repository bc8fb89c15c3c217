"""`vlm-merger sweep`: how small can a model's pictures be?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.derived import rearranged
from vlm_merger.data.store import Store
from vlm_merger.estimates.equal_tokens import Changes, Smaller
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.labelling import Labeller
from vlm_merger.evaluation.scoring import Protocol, asked_positions
from vlm_merger.evaluation.statistics import warn_if_too_few
from vlm_merger.model.errors import UserError
from vlm_merger.reports import curves
from vlm_merger.reports import sweep as sweep_views
from vlm_merger.reports.arms import by_arms, caveats_of
from vlm_merger.reports.compare import unreadable_note
from vlm_merger.reports.curves import SweepResult
from vlm_merger.reports.results import leave_out_unreadable, read_result
from vlm_merger.support.files import write_json
from vlm_merger.support.ownership import SWEEP, claimed
from vlm_merger.workflows.scorer import Loader, Scorer


@dataclass(frozen=True)
class Sweep:
    metric: str = "word_f1"
    keep: float = 0.95  # of the score
    tokens: Sequence[float] = ()  # budgets for the mean sample; by default, shares of each model's own
    caps: Changes = field(default_factory=dict)  # what counts as the full size
    protocol: Protocol = Protocol()  # noqa: RUF009 (frozen)
    dtype: torch.dtype | None = None
    cache: FeatureCache | None = None


def sweep(models: Sequence[ModelSource], store: Store, out: Path, settings: Sweep | None = None) -> SweepResult:
    """Writes sweep.json and sweep.png. Where answers are lacking, the first model writes them, at its full size."""
    settings = settings or Sweep()
    caps, load = settings.caps, Loader(settings.dtype, settings.cache)
    if not Workload.of(store[n].sample.media for n in asked_positions(store, settings.protocol.limit)).has_media:
        raise UserError(f"The {store.split} rows of {store.folder} have no pictures or videos to make smaller.")
    store.require_media()
    for model in models:
        model.preprocessing.at(**caps)  # refuses the last model before the first has run
    warn_if_too_few(store, settings.protocol.limit, settings.keep, advice="The sweep will recommend no setting.")
    result = SweepResult(
        format_version=curves.FORMAT_VERSION,
        metric=settings.metric,
        keep=settings.keep,
        agreement=bool(store.unanswered),
        machines=[],
        warnings=[],
        curves=[],
    )
    with claimed(out, SWEEP):
        if not (out / curves.FILE).exists():
            write_json(out / curves.FILE, result)
        if result["agreement"]:
            store = answered(store, models[0], load, settings, out)
        reference = (models[0], caps) if result["agreement"] else None
        scorer = Scorer(store, out / "evaluations", settings.protocol, load, reference)
        for model in models:
            ladder = Smaller(model, scorer.workload, caps).ladder(settings.tokens)
            steps = [(changes, str(scorer.result(model, caps | changes).relative_to(out))) for changes in ladder]
            result["curves"].append(curves.curve_of(model.name, steps, out, settings.metric, settings.keep))
        load.release()
        add_caveats(result, out)
        sweep_views.draw(result, out / "sweep.png")
        write_json(out / curves.FILE, result)
    return result


def answered(store: Store, model: ModelSource, load: Loader, settings: Sweep, out: Path) -> Store:
    """Only the rows that will be asked."""
    protocol = settings.protocol
    rearranged(store, {store.split: store.index[asked_positions(store, protocol.limit)]}, out / "asked")
    limit = protocol.max_new_tokens or Labeller.max_new_tokens
    splits = [Store(out / "asked", "train"), Store(out / "asked", "held_out")]
    Labeller(load(model, settings.caps), protocol.batch_size, limit).label(splits, out / "answered")
    return Store(out / "answered", store.split)


def add_caveats(result: SweepResult, out: Path) -> None:
    results, left_out = {}, 0
    for curve in result["curves"]:
        found = [read_result(out / point["file"], result["metric"]) for point in curve["points"]]
        left_out = max(left_out, leave_out_unreadable(found))
        for point, own in zip(curve["points"], found, strict=True):
            results[f"{curve['model']} at {point['visual_tokens']:,.0f} tokens"] = own.facts
    result["machines"] = sorted({facts["prefill"]["machine"] for facts in results.values() if facts["prefill"]})
    result["warnings"] = by_arms({name: caveats_of(facts) for name, facts in results.items()})
    result["warnings"] += unreadable_note(left_out)
    if len(result["machines"]) > 1:
        result["warnings"].append(f"The times come from different machines: {'; '.join(result['machines'])}.")
