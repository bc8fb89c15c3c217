"""A model's accuracy on a prepared set."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from statistics import mean
from typing import Any

from rich.table import Table
from rich.text import Text

from vlm_merger.checkpoints.loading import merger_name
from vlm_merger.costs import Shapes
from vlm_merger.data.encoding import TEXT, Encoded
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Row, Store
from vlm_merger.evaluation.answering import Answerer, batches
from vlm_merger.evaluation.metrics import METRICS
from vlm_merger.model.sizing import spread
from vlm_merger.terminal import log, progress_bar

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Protocol:
    batch_size: int = 16
    max_new_tokens: int = 128
    limit: int | None = None
    blind: bool = False


def evaluation_split(folder: str, split: Any = None, media_root: str | None = None) -> Store:
    """The held-out rows if there are any, unless told."""
    store = Store(folder, split or "held_out", media_root)
    return store if split or len(store) else Store(folder, "train", media_root)


def describe_model(answerer: Answerer) -> dict[str, Any]:
    merger, size, video_size = merger_name(answerer.source.config), *answerer.encoder.size_of.values()
    if answerer.preprocessing.elastic_sizes:
        merger += f" at {size}×{size}" + f", video at {video_size}×{video_size}" * (video_size != size)
    return {
        "format_version": FORMAT_VERSION,
        "model": answerer.source.name,
        "merger": merger,
        "merger_spec": answerer.source.config.merger,
        "size": size,
        "parameters": sum(parameter.numel() for parameter in answerer.model.parameters()),
        "merger_parameters": Shapes.of(answerer.source.config).merger_parameters,
        "training": answerer.source.history,
        "dtype": str(answerer.model.dtype).removeprefix("torch."),
        "resolution": asdict(answerer.preprocessing.pixels.resolution),
    }


def evaluate(answerer: Answerer, store: Store, protocol: Protocol) -> dict[str, Any]:
    """Every supervised answer is a question, asked after the true earlier turns. `accuracy` is the exact match."""
    if not len(store):
        raise ValueError(f"{store.folder} has no {store.split} rows.")
    store.require_answers()
    store.require_media()
    positions = spread(len(store), min(len(store), protocol.limit or len(store)))
    rows = {position: store[position] for position in positions}
    answers = answer_all(answerer, rows, protocol, "Answering")
    sources = defaultdict(list)
    for answer in answers:
        sources[answer["source"]].append(answer)
    result = describe_model(answerer) | {"data": str(store.folder.resolve()), "split": store.split}
    result |= {"data_fingerprint": store.fingerprint, "settings": asdict(protocol), **summarise(answers)}
    result["prefill"] = answerer.prefill(answerer.meter.kept)
    if protocol.blind:
        shuffled = dict(zip(positions, with_others_media(list(rows.values())), strict=True))
        blind = answer_all(answerer, shuffled, protocol, "Answering with shuffled media")
        result["blind_accuracy"] = summarise(blind)["accuracy"]
        for answer, other in zip(answers, blind, strict=True):
            answer["blind_answer"] = other["answer"]
    return result | {"sources": {name: summarise(found) for name, found in sources.items()}, "rows": answers}


def summarise(answers: list[dict[str, Any]]) -> dict[str, Any]:
    scores = {name: mean(answer[name] for answer in answers) for name in (*METRICS, "visual_tokens")}
    unreadable = sum("error" in answer for answer in answers)
    return {"questions": len(answers), "unreadable": unreadable, "accuracy": scores["exact_match"], **scores}


def render(result: dict[str, Any]) -> Table:
    caption = f"The {result['split']} rows."
    if "blind_accuracy" in result:
        caption += f" With shuffled media, the exact match is {result['blind_accuracy']:.3f}."
    table = Table("source", box=None, pad_edge=False, caption=caption, caption_justify="left")
    table.columns[0].overflow = "fold"
    for title in ("questions", "exact match", "ANLS", "relaxed"):
        table.add_column(title, justify="right")
    for name, scores in [*result["sources"].items(), *[("all", result)] * (len(result["sources"]) > 1)]:
        table.add_row(Text(name), f"{scores['questions']:,}", *(f"{scores[metric]:.3f}" for metric in METRICS))
    return table


def with_others_media(rows: list[Row]) -> list[Row]:
    """Each row takes the media of another row that has the same kinds, if there is one."""
    groups = defaultdict(list)
    for position, row in enumerate(rows):
        groups[tuple(media.kind for media in row.sample.media)].append(position)
    shuffled = list(rows)
    for group in groups.values():
        random.Random(0).shuffle(group)
        for taker, giver in zip(group, group[1:] + group[:1], strict=True):
            sample = replace(rows[taker].sample, media=rows[giver].sample.media)
            shuffled[taker] = replace(rows[taker], sample=sample, roots=rows[giver].roots)
    return shuffled


def answer_all(answerer: Answerer, rows: dict[int, Row], protocol: Protocol, title: str) -> list[dict[str, Any]]:
    """`rows` are by their position in the set. A row whose media do not decode counts as wrong, and says why."""
    records: list[dict[str, Any]] = []

    def prompts() -> Iterator[tuple[dict[str, Any], Encoded]]:
        for position, row in progress.track(rows.items(), description=title):
            for turn in row.sample.answers:
                question, reference = row.sample.turns[turn - 1].text, row.sample.turns[turn].text
                record = {
                    "row": row.name,
                    "position": position,
                    "turn": turn,
                    "source": row.source,
                    "question": question,
                    "reference": reference,
                }
                records.append(record := record | {"answer": None, "visual_tokens": 0} | dict.fromkeys(METRICS, 0.0))
                try:
                    yield record, answerer.encode(row.sample.first(turn), Reader(row.roots))
                except BadRow as fault:
                    record["error"] = str(fault)
                    log.print(f"Counted as wrong: {row.name}: {fault}")

    with progress_bar() as progress:
        for batch in batches(prompts(), protocol.batch_size):
            answers = answerer.answer([prompt for _, prompt in batch], protocol.max_new_tokens)
            for (record, prompt), answer in zip(batch, answers, strict=True):
                record |= {"answer": answer, "visual_tokens": int((prompt.types != TEXT).sum())}
                record |= {name: metric(answer, record["reference"]) for name, metric in METRICS.items()}
    return records
