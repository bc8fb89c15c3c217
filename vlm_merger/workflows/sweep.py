"""`vlm-merger sweep`: how small can a model's pictures be?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.derived import rearranged
from vlm_merger.data.store import Store
from vlm_merger.estimates.equal_tokens import Changes, Smaller, in_words
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.divergence import Reference
from vlm_merger.evaluation.labelling import ANSWER_LIMIT, Labeller
from vlm_merger.evaluation.scoring import Protocol, asked_positions, asked_rows
from vlm_merger.evaluation.statistics import warn_if_too_few
from vlm_merger.model.errors import UserError
from vlm_merger.reports import curves
from vlm_merger.reports import sweep as sweep_views
from vlm_merger.reports.arms import by_arms, caveats_of
from vlm_merger.reports.compare import unreadable_note
from vlm_merger.reports.curves import SweepResult
from vlm_merger.reports.results import leave_out_unreadable, read_result
from vlm_merger.reports.summary import Curve
from vlm_merger.support.files import read_json, write_json
from vlm_merger.support.ownership import SWEEP, claimed
from vlm_merger.support.reuse import set_aside
from vlm_merger.workflows.steps import Labelling, Runner, Scoring, Step


@dataclass(frozen=True)
class Sweep:
    metric: str = "word_f1"
    keep: float = 0.95  # of the score
    tokens: Sequence[float] = ()  # budgets for the mean sample; by default, shares of each model's own
    caps: Changes = field(default_factory=dict)  # what counts as the full size
    protocol: Protocol = Protocol()  # noqa: RUF009 (frozen)
    dtype: torch.dtype | None = None
    cache: FeatureCache | None = None


def ladder_of(
    answerer: Answerer,
    test: tuple[Store, Protocol],
    folder: Path,
    budgets: Sequence[float] = (),
    reference: Reference | None = None,
) -> list[tuple[Changes, Scoring]]:
    """The model at its full size, and at each step down."""
    store, protocol = test
    workload = Workload.of(row.sample.media for row in asked_rows(store, protocol.limit).values())
    smaller = Smaller(answerer.source, workload, vars(answerer.encoder.resolution))
    return [
        (changes, Scoring(answerer.at(**changes), test, folder / "evaluations", in_words(changes), reference))
        for changes in smaller.ladder(budgets)
    ]


def curve_from(ladder: list[tuple[Changes, Scoring]], folder: Path, metric: str, keep: float) -> Curve:
    points = [(changes, str(step.file.relative_to(folder))) for changes, step in ladder]
    return curves.curve_of(ladder[0][1].model.source.name, points, folder, metric, keep)


def sweep(
    models: Sequence[ModelSource], store: Store, out: Path, settings: Sweep, runner: Runner | None = None
) -> SweepResult:
    """Writes sweep.json and sweep.png. Where answers are lacking, the first model writes them, at its full size."""
    runner, protocol = runner or Runner(), settings.protocol
    if not any(row.sample.media for row in asked_rows(store, protocol.limit).values()):
        raise UserError(f"The {store.split} rows of {store.folder} have no pictures or videos to make smaller.")
    store.require_media()
    answerers = [Answerer(model, settings.dtype, ranks=None, cache=settings.cache, **settings.caps) for model in models]
    warn_if_too_few(store, protocol.limit, settings.keep, advice="The sweep will recommend no setting.")
    result = SweepResult(
        format_version=curves.FORMAT_VERSION,
        metric=settings.metric,
        keep=settings.keep,
        agreement=bool(store.unanswered),
        machines=[],
        warnings=[],
        curves=[],
    )

    def steps(store: Store) -> Iterator[Step]:
        reference = None
        if store.unanswered:
            rearranged(store, {store.split: store.index[asked_positions(store, protocol.limit)]}, out / "asked")
            labeller = Labeller(answerers[0], protocol.batch_size, protocol.max_new_tokens or ANSWER_LIMIT)
            yield Labelling(labeller, out / "asked", out / "answered")
            store = Store(out / "answered", store.split)
            reference = Reference(answerers[0], list(asked_rows(store, protocol.limit).values()))
        for answerer in answerers:
            ladder = ladder_of(answerer, (store, protocol), out, settings.tokens, reference)
            yield from (step for _, step in ladder)
            result["curves"].append(curve_from(ladder, out, settings.metric, settings.keep))

    with claimed(out, SWEEP):
        file = out / curves.FILE
        if not file.exists():
            write_json(file, result)  # it makes the folder a sweep's
        runner.run(steps(store))
        add_caveats(result, out)
        before = read_json(file)
        if before != result or not (out / "sweep.png").exists():
            if before["curves"] and before != result:
                set_aside(file)
            write_json(file, result)
            sweep_views.draw(result, out / "sweep.png")
    return result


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
