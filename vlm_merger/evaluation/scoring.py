"""A model's accuracy on a prepared set."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from statistics import mean
from typing import Any, cast

import numpy as np
from rich.table import Table
from rich.text import Text

from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.data.sample import BadRow, Sample, Split
from vlm_merger.data.store import Row, Store
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.metrics import METRICS, is_choice, scores_of
from vlm_merger.evaluation.prefill import time_prefill
from vlm_merger.evaluation.questions import Question
from vlm_merger.evaluation.result import (
    FORMAT_VERSION,
    Answered,
    Asked,
    Evaluation,
    MetricScores,
    ModelFacts,
    Scored,
    Summary,
    is_unreadable,
    warnings_of,
)
from vlm_merger.evaluation.server import REFUSED, Server, require_answered
from vlm_merger.evaluation.statistics import hashes_of_row, interval, mean_draws, pictures_of, with_others_media
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import spread
from vlm_merger.support.reuse import Kept, key_of
from vlm_merger.support.terminal import log

TITLES = ("exact\nmatch", "ANLS", "relaxed", "word\nF1", "character\naccuracy")  # of METRICS
LEAST_LIMIT = 128  # tokens of an answer, however short its reference
CHOICE_LIMIT = 1024  # a model may reason at length before it names an option
BYTES_A_TOKEN = 2  # for a server, whose tokenizer is unknown. Prose has four, and digits one


@dataclass(frozen=True)
class Protocol:
    batch_size: int = field(default=16, compare=False)
    max_new_tokens: int | None = None  # unset, it follows each reference
    limit: int | None = None
    blind: bool = False


def evaluation_split(folder: str, split: Split | None = None, media_root: str | None = None) -> Store:
    """The held-out rows if there are any, unless told."""
    store = Store(folder, split or "held_out", media_root)
    return store if split or len(store) else Store(folder, "train", media_root)


def asked_positions(store: Store, limit: int | None) -> list[int]:
    return spread(len(store), min(len(store), limit or len(store)))


def asked_rows(store: Store, limit: int | None) -> dict[int, Row]:
    """By their position in the set."""
    return {position: store[position] for position in asked_positions(store, limit)}


def describe_model(answerer: Answerer, kept: Kept) -> ModelFacts:
    source, shapes = answerer.source, answerer.source.shapes
    size, video_size = answerer.encoder.size_of.values()
    merger = merger_name(source.config)
    if answerer.preprocessing.elastic_sizes:
        merger += f" at {size}×{size}"
        if video_size != size:
            merger += f", video at {video_size}×{video_size}"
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
        parameters=kept.made(key_of("parameters", answerer.lazy), lambda: answerer.model.num_parameters()),
        merger_parameters=shapes.merger_parameters,
        training=source.history,
        dtype=str(answerer.lazy.dtype).removeprefix("torch."),
        resolution=answerer.preprocessing.pixels.resolution.stored(),
    )


def questions_of(answerer: Answerer | Server, rows: Iterable[Row], protocol: Protocol) -> list[Question]:
    """Every supervised answer is a question, asked after the true earlier turns."""
    return [
        Question(row.sample.first(turn), row.roots, length_limit(answerer, row.sample, turn, protocol))
        for row in rows
        for turn in row.sample.answers
    ]


def evaluation_key(answerer: Answerer, store: Store, protocol: Protocol) -> str:
    """Of all that decides the result of `evaluate`."""
    rows = asked_rows(store, protocol.limit)
    readable = []
    for question in questions_of(answerer, rows.values(), protocol):
        with suppress(BadRow):
            readable.append(key_of(question))
    described = [(row.source, row.sample.turns) for row in rows.values()]
    training = answerer.source.history, trained_rows(answerer.source, store, list(rows))
    return key_of(answerer, protocol, store.split, store.identity, described, readable, training)


def evaluate(
    answerer: Answerer, store: Store, protocol: Protocol, kept: Kept | None = None, timed: bool = True
) -> Evaluation:
    """`accuracy` is the exact match. The model is loaded only for what is not `kept`."""
    kept = kept or Kept()
    rows = rows_to_score(store, protocol)
    answers = answer_all(answerer, rows, protocol, kept)
    questions = questions_of(answerer, rows.values(), protocol)
    trained = dict(zip(rows, trained_rows(answerer.source, store, list(rows)), strict=True))
    for answer, question in zip(answers, questions, strict=True):
        answer["trained_on"] = trained[answer["position"]]
        answer["misread"] = answerer.misread(question.sample, question.roots)
    readable = [question for question, answer in zip(questions, answers, strict=True) if "error" not in answer]
    result: Evaluation = {
        **describe_model(answerer, kept),
        "prefill": time_prefill(answerer, readable, kept) if timed else None,
        **scores_on(store, protocol, questions, answers),
    }
    result["warnings"] = warnings_of(result)
    return result


def evaluate_served(server: Server, store: Store, protocol: Protocol, kept: Kept) -> dict[str, Any]:
    """A server tells nothing of its model, and counts the tokens of whole prompts."""
    rows = rows_to_score(store, protocol)
    answers = answer_all(server, rows, protocol, kept)
    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": server.model,
        "server": server.url,
        "refused": sum(answer.get("error", "").startswith(REFUSED) for answer in answers),
        **scores_on(store, protocol, questions_of(server, rows.values(), protocol), answers),
    }
    for counted in (result, *result["sources"].values(), *result["rows"]):
        counted["prompt_tokens"] = counted.pop("visual_tokens")
    result["warnings"] = warnings_of(result)
    return result


def rows_to_score(store: Store, protocol: Protocol) -> dict[int, Row]:
    if not len(store):
        raise UserError(f"{store.folder} has no {store.split} rows.")
    store.require_answers()
    store.require_media()
    return asked_rows(store, protocol.limit)


def scores_on(store: Store, protocol: Protocol, questions: list[Question], answers: list[Answered]) -> Scored:
    sources = defaultdict(list)
    for answer in answers:
        sources[answer["source"]].append(answer)
    result: Scored = {
        "data": str(store.folder.resolve()),
        "split": store.split,
        "data_fingerprint": store.fingerprint,
        "media_fingerprint": store.identity.get("media"),
        "settings": asdict(protocol) | {"max_new_tokens": max(question.limit for question in questions)},
        **summarise(answers),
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
    return result


def trained_rows(source: ModelSource, store: Store, positions: Sequence[int]) -> list[bool]:
    """Of a model that has no hashes of its rows, only the whole set's fingerprint is known."""
    seen = source.seen
    if len(seen):
        return store.among(seen, positions).tolist()
    return [store.fingerprint in [stage["settings"].get("data") for stage in source.history]] * len(positions)


def length_limit(answerer: Answerer | Server, sample: Sample, position: int, protocol: Protocol) -> int:
    """A reference that was cut can be matched only by an answer that is cut alike."""
    question, turn = sample.turns[position - 1 : position + 1]
    references = turn.references or [turn.text]
    least = CHOICE_LIMIT if is_choice(question.text, references) else LEAST_LIMIT
    if isinstance(answerer, Server):
        longest = max(len(text.encode()) for text in references) // BYTES_A_TOKEN
    else:
        longest = max(len(answerer.encoder.text(text)) for text in references)
    return protocol.max_new_tokens or turn.cut_at or max(least, 2 * longest)


def scored(asked: Asked, answer: str | None) -> MetricScores:
    return cast(MetricScores, scores_of(asked["question"], answer, asked.get("references") or [asked["reference"]]))


def answered(asked: Asked, answer: str | None, visual_tokens: int, cut: bool = False) -> Answered:
    return {**asked, "answer": answer, "visual_tokens": visual_tokens, "cut": cut, **scored(asked, answer)}


def by_metric(scores: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([found[name] for found in scores]) for name in METRICS}


def means(scores: Sequence[MetricScores]) -> MetricScores:
    return cast(MetricScores, {name: mean(values.tolist()) for name, values in by_metric(scores).items()})


def summarise(answers: list[Answered]) -> Summary:
    scores, weights = means(answers), np.ones(len(answers))
    pictures = pictures_of([[answer["position"], *answer.get("hashes", [])] for answer in answers])
    summary: Summary = {
        "questions": len(answers),
        "different_pictures": int(pictures.max()) + 1,
        "unreadable": sum(map(is_unreadable, answers)),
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
    blind = [scored(answer, answer["blind_answer"]) for answer in answers if "blind_answer" in answer]
    if blind:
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
    summaries = list(result["sources"].items())
    if len(summaries) > 1:
        summaries.append(("all", result))
    for name, summary in summaries:
        table.add_row(Text(name), f"{summary['questions']:,}", *figures(summary))
        intervals = [f"{low:.2f}–{high:.2f}" for low, high in summary["intervals"].values()]
        table.add_row("  95% interval", "", *intervals, style="dim")
        if "blind" in summary:
            table.add_row("  shuffled media", "", *figures(summary["blind"]), style="dim")
    return table


def answer_all(answerer: Answerer | Server, rows: dict[int, Row], protocol: Protocol, kept: Kept) -> list[Answered]:
    """A row whose media do not decode counts as wrong, and says why."""
    # The blind questions go with the others, so that each picture still passes the ViT once.
    swapped = with_others_media(list(rows.values())) if protocol.blind else []
    blind_rows = {position: row for position, row in zip(rows, swapped, strict=False) if row}
    questions = questions_of(answerer, [*rows.values(), *blind_rows.values()], protocol)
    outcomes = ask_all(answerer, questions, protocol.batch_size, kept=kept)
    if isinstance(answerer, Server):
        require_answered(answerer, outcomes)
    asked = [asked_in(row, position, turn) for position, row in rows.items() for turn in row.sample.answers]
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
