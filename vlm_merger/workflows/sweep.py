"""`vlm-merger sweep`: from a model, some pictures and an accepted loss to the cheapest model that keeps to it."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import thumbnails_of
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Store
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.metrics import Metric
from vlm_merger.evaluation.prefill import machine
from vlm_merger.evaluation.questions import Question
from vlm_merger.evaluation.scoring import Protocol
from vlm_merger.reports import curves
from vlm_merger.reports.summary import Curve
from vlm_merger.reports.sweep import SweepResult, verdict
from vlm_merger.reports.sweep_page import CHART, REPORT, write_page
from vlm_merger.search import record
from vlm_merger.search.asking import Asker, OutOfTime, duration
from vlm_merger.search.candidates import Candidate, candidates_of
from vlm_merger.search.choosing import Search
from vlm_merger.search.deploying import usage_of
from vlm_merger.search.groups import Split, Unit, split_of
from vlm_merger.search.trials import Goal, Item, Trials, title_of
from vlm_merger.support.files import read_versioned, write_json
from vlm_merger.support.ownership import SWEEP, claimed
from vlm_merger.support.reuse import Kept, key_of, set_aside
from vlm_merger.support.settings import Location, Settings
from vlm_merger.support.terminal import log
from vlm_merger.workflows.ladder import curve_from
from vlm_merger.workflows.steps import Scoring, prepared_set

EXPORT = "export"
SECONDS_BETWEEN_REPORTS = 15
NEEDS_NO_PICTURES = 0.9  # of `keep`, with other rows' pictures
UNSTEADY = 50  # of 100, in the full model's agreement with itself


class Sweep(Settings):
    models: list[Location] = Field(min_length=1)  # the first is the full one
    data: Location
    prompt: str | None = None
    keep: float = Field(0.95, gt=0, le=1)
    minimise: Goal = "time"
    metric: Metric | None = None
    split_by: Unit | None = None
    visual_tokens: list[PositiveInt] = Field(default_factory=list)  # budgets to try, in the place of the usual ones
    caps: dict[str, Any] = Field(default_factory=dict)  # what counts as the full size
    limit: PositiveInt = 500
    max_minutes: PositiveFloat | None = None
    batch_size: PositiveInt = 16
    max_new_tokens: PositiveInt | None = None
    media_root: Location | None = None
    dtype: Literal["bfloat16", "float32"] | None = None
    pictures: bool = True  # whether the report shows them
    trust_remote_code: bool = False


@dataclass
class Inputs:
    """The models and the rows of a sweep. No weights are loaded."""

    settings: Sweep
    out: Path

    def __post_init__(self) -> None:
        settings = self.settings
        dtype = getattr(torch, settings.dtype) if settings.dtype else None
        sources = [ModelSource(name, settings.trust_remote_code) for name in dict.fromkeys(settings.models)]
        self.models = [Answerer(source, dtype, ranks=None, **settings.caps) for source in sources]
        self.protocol = Protocol(settings.batch_size, settings.max_new_tokens, settings.limit)
        self.kept = Kept(self.out / "evaluations" / ".answers")

    @cached_property
    def stores(self) -> list[Store]:
        settings = self.settings
        out = self.out / "prepared"
        prepared = prepared_set(settings.data, settings.prompt, settings.media_root, out, any_source=True)
        media_root = settings.media_root if prepared == Path(settings.data) else None
        return [Store(prepared, "held_out", media_root), Store(prepared, "train", media_root)]

    @cached_property
    def split(self) -> Split:
        sources = [model.source for model in self.models]
        return split_of(self.stores, sources, self.settings.limit, self.settings.split_by, self.kept)

    @cached_property
    def workload(self) -> Workload:
        return Workload.of(row.sample.media for row in self.split.rows)

    @cached_property
    def too_few(self) -> str | None:
        return self.split.too_few(self.settings.keep)

    @cached_property
    def machine(self) -> str:
        lazy = self.models[0].lazy
        return f"{machine(lazy.device)}, in {str(lazy.dtype).removeprefix('torch.')}"

    @cached_property
    def key(self) -> str:
        """Of all that decides the verdict."""
        readable = []
        for row in self.split.rows:
            with suppress(BadRow):
                readable.append(key_of(Question(row.sample, row.roots, limit=0)))
        asked = self.settings.model_dump(include={"keep", "minimise", "metric", "visual_tokens"})
        split = self.split.unit, len(self.split.choosing)
        return key_of(self.models, self.protocol, asked, readable, split, self.machine)

    def describe_rows(self) -> list[str]:
        split = self.split
        lines = [f"{len(split.choosing):,} {split.unit}s choose a setting, and {len(split.confirming):,} confirm it."]
        if self.too_few:
            lines.append(f"Too few to tell. {self.too_few} The sweep will measure, and export nothing.")
        return lines + split.notes


@dataclass
class Sweeping:
    inputs: Inputs
    before: dict[str, Any]  # the record that was there
    candidates: list[Candidate] = field(default_factory=list)  # all but the full model
    blind: float | None = None
    curves: list[Curve] = field(default_factory=list)
    last_report: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        inputs, settings, split = self.inputs, self.inputs.settings, self.inputs.split
        self.asker = Asker(inputs.kept, settings.batch_size, 60 * (settings.max_minutes or math.inf))
        self.trials = Trials(inputs.models[0], split, self.asker, settings.metric, inputs.protocol, settings.minimise)
        sizes = len(split.choosing), len(split.confirming)
        self.search = Search(self.trials, *sizes, settings.keep, not inputs.too_few, self.notice)

    def run(self) -> None:
        inputs, trials = self.inputs, self.trials
        timed = [item.question for item in trials.timed]
        one_pass = trials.time(trials.model, trials.timed) / len(timed) * inputs.workload.samples.total()
        self.asker.say(
            f"The full model takes about {duration(one_pass)} to the first tokens of these rows. "
            "A sweep takes up to three times that, and the time to write the answers."
        )
        trials.full, *self.candidates = (
            candidate
            for number, model in enumerate(inputs.models)
            for candidate in candidates_of(
                number, model, inputs.workload, timed, inputs.kept, inputs.settings.visual_tokens
            )
        )
        self.asker.say(f"There are {len(self.candidates):,} other settings, of which most need no trying.")
        plain = [own for own in [trials.full, *self.candidates] if not own.model and self.only_resizes(own)]
        self.blind = trials.blind_share(min(plain, key=lambda candidate: candidate.flops))
        self.search.run(self.candidates)
        self.add_curve()

    @staticmethod
    def only_resizes(candidate: Candidate) -> bool:
        return not candidate.changes.keys() & {"boldness", "shrink"}

    def add_curve(self) -> None:
        """For `compare`, where the rows have labels: smaller pictures that have answered all, or were asked for."""
        inputs, (held_out, train) = self.inputs, self.inputs.stores
        smaller = [own for own in self.candidates if not own.model and "boldness" not in own.changes]
        if not inputs.settings.visual_tokens:
            smaller = [own for own in smaller if own in self.search.findings and self.search.findings[own].confirming]
        if held_out.unanswered or not smaller:
            return
        test, folder = (held_out if len(held_out) else train, inputs.protocol), inputs.out
        points = [self.trials.full, *sorted(smaller, key=lambda candidate: -candidate.tokens)]
        ladder = [(own.changes, Scoring(own.answerer, test, folder / "evaluations", timed=False)) for own in points]
        for _, step in ladder:
            if not step.done:
                self.asker.check_time()
                self.asker.hold(step.model)
                step.run()
        self.curves = [curve_from(ladder, folder, inputs.settings.metric or "word_f1")]

    def notice(self, candidate: Candidate) -> None:
        finding = self.search.findings[candidate]
        kept = record.kept_of(finding.confirming or finding.choosing)
        text = f"{title_of(candidate)}: {1 / self.trials.share_of_time(candidate):.1f}× sooner"
        if kept and kept["share"] is not None:
            text += f", and {kept['share']:.0%} kept on {kept['groups']:,} {self.inputs.split.unit}s"
        self.asker.say(f"{text}: {finding.fate}.")
        if time.monotonic() - self.last_report > SECONDS_BETWEEN_REPORTS:  # so that even a kill leaves a report
            self.report(finished=False)

    def warnings(self, self_agreement: float | None) -> Iterator[str]:
        inputs, keep = self.inputs, self.inputs.settings.keep
        if self.blind is not None and self.blind >= NEEDS_NO_PICTURES * keep:
            yield (
                f"The task hardly needs the pictures: with those of other rows, {self.blind:.0%} is kept. "
                "Check the prompt and the answers, and that the rows include the rare cases that matter."
            )
        if self_agreement is not None and self_agreement < UNSTEADY:
            yield "The full model's answers change so easily that agreement says little. Ask for less, or give labels."
        if any(turn.by_model for row in inputs.split.rows for turn in row.sample.turns):
            yield "The labels are model-written, so the score is agreement with that model."
        for source in (model.source for model in inputs.models):
            if any("data" not in stage["settings"] for stage in source.history):
                yield f"Whether {source.name} was trained on these rows could not be checked: its run is not at hand."
        yield from inputs.split.notes
        yield from (f"Left out {row}: {cause}" for row, cause in self.trials.unreadable.items())

    def result(self, finished: bool) -> tuple[SweepResult, list[Item]]:
        """With the questions whose answers changed most."""
        inputs, settings, search, trials = self.inputs, self.inputs.settings, self.search, self.trials
        order = sorted(search.findings, key=trials.share_of_time, reverse=True)
        tried = {own: record.tried_of(own, search.findings[own], trials, settings.caps) for own in order}
        winners = record.winners(search, trials) if finished else []
        winner = next(iter(winners), None)
        stock = next((candidate for candidate in winners if candidate.is_stock), None)
        finalist = winner or record.nearest(search)
        changed = record.most_changed(finalist, trials) if finalist else []
        full = record.full_of(trials, self.blind) if hasattr(trials, "full") else None
        has_labels = any(not row.sample.open_answers for row in inputs.split.rows)
        result = SweepResult(
            format_version=curves.FORMAT_VERSION,
            inputs=inputs.key,
            finished=finished,
            verdict=[],
            settings=tried[winner]["settings"] if winner else None,
            speed_up=tried[winner]["speed_up"] if winner else None,
            model=trials.model.source.name,
            keep=settings.keep,
            minimise=settings.minimise,
            metric=settings.metric or ("word_f1" if has_labels else "agreement"),
            machine=inputs.machine,
            unit=inputs.split.unit,
            too_few=inputs.too_few,
            full=full,
            tried=list(tried.values()),
            winner=order.index(winner) if winner else None,
            best_stock=order.index(stock) if stock else None,
            finalist=order.index(finalist) if finalist else None,
            usage=usage_of(stock.answerer, inputs.workload.media) if stock else None,
            changed=[record.changed_of(item, trials.answers[finalist][item]) for item in changed if finalist],
            passes=record.passes_of(search, trials),
            warnings=list(self.warnings(full["self_agreement"] if full else None)),
            curves=self.curves,
        )
        result["verdict"] = verdict(result)
        return result, changed

    def report(self, finished: bool) -> SweepResult:
        result, changed = self.result(finished)
        self.last_report = time.monotonic()
        if finished or not self.before.get("finished"):  # a stop does not undo the same sweep's finished report
            shows = self.inputs.settings.pictures
            pictures = [thumbnails_of(item.question.sample, item.question.roots) if shows else [] for item in changed]
            write_page(result, pictures, self.inputs.out)
            write_json(self.inputs.out / curves.FILE, result)
        return result

    def export(self) -> None:
        folder, winner = self.inputs.out / EXPORT, next(iter(record.winners(self.search, self.trials)), None)
        settings = winner and self.inputs.settings.caps | winner.changes
        exported = self.before["tried"][self.before["winner"]] if self.before.get("winner") is not None else {}
        made_of = exported.get("model"), exported.get("settings")
        if folder.exists() and (not winner or made_of != (winner.answerer.source.name, settings)):
            set_aside(folder)
        if winner and not folder.exists():
            self.asker.say(f"Writing {folder}.")
            export(winner.answerer.source, folder, layout="auto" if winner.is_stock else "code", **settings or {})


def earlier_record(inputs: Inputs) -> dict[str, Any]:
    """That of the same inputs, if there is one. Another's finished result is set aside."""
    file = inputs.out / curves.FILE
    before = read_versioned(file, curves.FORMAT_VERSION, "curves")
    if before.get("inputs") == inputs.key:
        return before
    names = [curves.FILE, REPORT, CHART, EXPORT] if before.get("finished") or before["curves"] else [EXPORT]
    for name in names:
        if (inputs.out / name).exists():
            set_aside(inputs.out / name)
    return {}


def sweep(settings: Sweep, out: Path) -> SweepResult:
    """Writes sweep.json, report.html and sweep.png, and `out/export` if there is a winner. The same call goes on."""
    inputs = Inputs(settings, out)
    with claimed(out, SWEEP):
        if not (out / curves.FILE).exists():  # it makes the folder a sweep's
            write_json(out / curves.FILE, {"format_version": curves.FORMAT_VERSION, "curves": []})
        for line in inputs.describe_rows():
            log.print(line)
        sweeping = Sweeping(inputs, earlier_record(inputs))
        sweeping.report(finished=False)
        try:
            sweeping.run()
        except OutOfTime:
            return sweeping.report(finished=False)
        except KeyboardInterrupt:
            log.print(f"{sweeping.report(finished=False)['verdict'][0]} What it has so far is in {out / REPORT}.")
            raise
        finally:
            sweeping.asker.hold(None)
        sweeping.export()
        return sweeping.report(finished=True)
