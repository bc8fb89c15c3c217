"""A model's accuracy on a prepared set."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from typing import Any, cast

import numpy as np
from rich.table import Table
from rich.text import Text

from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.data.sample import Sample
from vlm_merger.data.store import Row, Split, Store
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.metrics import METRICS, is_choice, scores_of
from vlm_merger.evaluation.questions import Question
from vlm_merger.evaluation.result import (
    FORMAT_VERSION,
    Answered,
    Asked,
    Evaluation,
    ModelFacts,
    Scores,
    Summary,
    warnings_of,
)
from vlm_merger.evaluation.statistics import hashes_of_row, interval, mean_draws, pictures_of, with_others_media
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import spread
from vlm_merger.support.terminal import log

TITLES = ("exact\nmatch", "ANLS", "relaxed", "word\nF1", "character\naccuracy")  # of METRICS
LEAST_LIMIT = 128  # tokens of an answer, however short its reference
CHOICE_LIMIT = 1024  # a model may reason at length before it names an option


@dataclass(frozen=True)
class Protocol:
    batch_size: int = 16
    max_new_tokens: int | None = None  # unset, it follows each reference
    limit: int | None = None
    blind: bool = False


def evaluation_split(folder: str, split: Split | None = None, media_root: str | None = None) -> Store:
    """The held-out rows if there are any, unless told."""
    store = Store(folder, split or "held_out", media_root)
    return store if split or len(store) else Store(folder, "train", media_root)


def asked_positions(store: Store, limit: int | None) -> list[int]:
    return spread(len(store), min(len(store), limit or len(store)))


def describe_model(answerer: Answerer) -> ModelFacts:
    source, (size, video_size) = answerer.source, answerer.encoder.size_of.values()
    merger, shapes = merger_name(source.config), source.shapes
    if answerer.preprocessing.elastic_sizes:
        merger += f" at {size}×{size}" + f", video at {video_size}×{video_size}" * (video_size != size)
    return ModelFacts(
        format_version=FORMAT_VERSION,
        model=source.name,
        family=source.family.name,
        merger=merger,
        merger_spec=source.config.merger,
        inherited=bool(source.inheritance),
        size=size,
        stock_size=shapes.stock_size,
        patches_per_token=shapes.with_merger(shapes.merger, size).patches_per_token(answerer.encoder.resolution),
        parameters=sum(parameter.numel() for parameter in answerer.model.parameters()),
        merger_parameters=shapes.merger_parameters,
        training=source.history,
        dtype=str(answerer.model.dtype).removeprefix("torch."),
        resolution=answerer.preprocessing.pixels.resolution.stored(),
    )


def evaluate(answerer: Answerer, store: Store, protocol: Protocol, progress: Path | None = None) -> Evaluation:
    """Every supervised answer is a question, asked after the true earlier turns. `accuracy` is the exact match.

    The answers so far are kept in the folder `progress`, from which the same call resumes.
    """
    if not len(store):
        raise UserError(f"{store.folder} has no {store.split} rows.")
    store.require_answers()
    store.require_media()
    positions = asked_positions(store, protocol.limit)
    rows = {position: store[position] for position in positions}
    answers = answer_all(answerer, rows, protocol, "Answering", progress)
    trained = dict(zip(positions, trained_rows(answerer.source, store, positions), strict=True))
    for answer in answers:
        answer["trained_on"] = trained[answer["position"]]
        row = rows[answer["position"]]
        answer["misread"] = answerer.misread(row.sample.first(answer["turn"]), row.roots)
        answer["model_written"] |= "answered_by" in store.manifest and "turns_marked" not in store.manifest
    samples = [row.sample for row in rows.values()]
    longest = max(length_limit(answerer, sample, turn, protocol) for sample in samples for turn in sample.answers)
    prefill = answerer.prefill(answerer.meter.kept)
    sources = defaultdict(list)
    for answer in answers:
        sources[answer["source"]].append(answer)
    result: Evaluation = {
        **describe_model(answerer),
        "data": str(store.folder.resolve()),
        "split": store.split,
        "data_fingerprint": store.fingerprint,
        "media_fingerprint": store.identity.get("media"),
        "settings": asdict(protocol) | {"max_new_tokens": longest},
        **summarise(answers),
        "prefill": prefill,
        "warnings": [],
        "sources": {name: summarise(found) for name, found in sources.items()},
        "rows": answers,
    }
    if store.media_root:
        result["media_root"] = str(store.media_root.resolve())
    if protocol.blind:
        result["not_blinded"] = sum("blind_answer" not in answer for answer in answers)
    if "blind" in result:
        result["blind_accuracy"] = result["blind"]["exact_match"]
    result["warnings"] += warnings_of(result)
    return result


def trained_rows(source: ModelSource, store: Store, positions: Sequence[int]) -> list[bool]:
    """Of a model that has no hashes of its rows, only the whole set's fingerprint is known."""
    if len(seen := source.seen):
        return store.among(seen, positions).tolist()
    return [store.fingerprint in [stage["settings"].get("data") for stage in source.history]] * len(positions)


def length_limit(answerer: Answerer, sample: Sample, position: int, protocol: Protocol) -> int:
    """A reference that was cut can be matched only by an answer that is cut alike."""
    question, turn = sample.turns[position - 1 : position + 1]
    references = turn.references or [turn.text]
    least = CHOICE_LIMIT if is_choice(question.text, references) else LEAST_LIMIT
    longest = max(len(answerer.encoder.text(text)) for text in references)
    return protocol.max_new_tokens or turn.cut_at or max(least, 2 * longest)


def scored(asked: Asked, answer: str | None) -> Scores:
    return cast(Scores, scores_of(asked["question"], answer, asked.get("references") or [asked["reference"]]))


def answered(asked: Asked, answer: str | None, visual_tokens: int, cut: bool = False) -> Answered:
    return {**asked, "answer": answer, "visual_tokens": visual_tokens, "cut": cut, **scored(asked, answer)}


def by_metric(scores: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([found[name] for found in scores]) for name in METRICS}


def means(scores: Sequence[Scores]) -> Scores:
    return cast(Scores, {name: mean(values.tolist()) for name, values in by_metric(scores).items()})


def summarise(answers: list[Answered]) -> Summary:
    scores, weights = means(answers), np.ones(len(answers))
    pictures = pictures_of([[answer["position"], *answer.get("hashes", [])] for answer in answers])
    summary: Summary = {
        "questions": len(answers),
        "different_pictures": int(pictures.max()) + 1,
        "unreadable": sum("error" in answer for answer in answers),
        "trained_on": sum(answer.get("trained_on", 0) for answer in answers),
        "model_written": sum(answer.get("model_written", 0) for answer in answers),
        "cut": sum(answer.get("cut", 0) for answer in answers),
        "misread": sum(answer.get("misread", 0) for answer in answers),
        "accuracy": scores["exact_match"],
        **scores,
        "visual_tokens": mean(answer["visual_tokens"] for answer in answers),
        "intervals": {
            name: interval(mean_draws(pictures, weights, values, (0, 1), draws=4000))
            for name, values in by_metric(answers).items()
        },
    }
    if blind := [scored(answer, answer["blind_answer"]) for answer in answers if "blind_answer" in answer]:
        summary["blind"] = means(blind)
    return summary


def render(result: Evaluation) -> Table:
    def figures(scores: Mapping[str, Any]) -> list[str]:
        return [f"{scores[name]:.3f}" if name in scores else "" for name in METRICS]

    caption = f"The {result['split']} rows."
    table = Table("source", box=None, pad_edge=False, padding=(0, 1, 0, 0), caption=caption, caption_justify="left")
    table.columns[0].overflow = "fold"
    for title in ("questions", *TITLES):
        table.add_column(title, justify="right", no_wrap=True)
    for name, summary in [*result["sources"].items(), *[("all", result)] * (len(result["sources"]) > 1)]:
        table.add_row(Text(name), f"{summary['questions']:,}", *figures(summary))
        if intervals := summary.get("intervals"):
            table.add_row("  95% interval", "", *(f"{a:.2f}–{b:.2f}" for a, b in intervals.values()), style="dim")
        if "blind" in summary:
            table.add_row("  shuffled media", "", *figures(summary["blind"]), style="dim")
    return table


def answer_all(
    answerer: Answerer, rows: dict[int, Row], protocol: Protocol, title: str, progress: Path | None = None
) -> list[Answered]:
    """`rows` are by their position in the set. A row whose media do not decode counts as wrong, and says why."""
    # The blind questions go with the others, so that each picture is still seen once.
    swapped = with_others_media(list(rows.values())) if protocol.blind else []
    blind_rows = {position: row for position, row in zip(rows, swapped, strict=False) if row}
    questions = [
        Question(row.sample.first(turn), row.roots, length_limit(answerer, row.sample, turn, protocol))
        for row in [*rows.values(), *blind_rows.values()]
        for turn in row.sample.answers
    ]
    outcomes = ask_all(answerer, questions, protocol.batch_size, title, progress)
    asked = [asked_in(row, position, turn) for position, row in rows.items() for turn in row.sample.answers]
    answerer.meter_all(questions[: len(asked)], outcomes[: len(asked)])
    records = []
    for question, (text, cut, visual_tokens, fault) in zip(asked, outcomes, strict=False):
        records.append(answered(question, None if fault else text, visual_tokens, cut))
        if fault:
            records[-1]["error"] = str(fault)
            log.print(f"Counted as wrong: {question['row']}: {fault}")
    blinded = [record for record in records if record["position"] in blind_rows]
    for record, blind in zip(blinded, outcomes[len(asked) :], strict=True):
        record["blind_answer"] = None if blind.fault else blind.text
    return records


def asked_in(row: Row, position: int, turn: int) -> Asked:
    question, reference = row.sample.turns[turn - 1 : turn + 1]
    asked = Asked(
        row=row.name,
        position=position,
        turn=turn,
        source=row.source,
        question=question.text,
        reference=reference.text,
        hashes=hashes_of_row(row),
        model_written=reference.by_model,
        trained_on=False,
    )
    if reference.references:
        asked["references"] = list(reference.references)
    return asked
