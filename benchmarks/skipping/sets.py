"""Public pictures and clips with their questions. What was used to choose the plan's settings is left out."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.chartqa import RULES
from data_prep.sroie import FIELDS
from vlm_merger.data.sample import Sample
from vlm_merger.evaluation.answering import question_about
from vlm_merger.evaluation.metrics import anls, relaxed_accuracy

TUNING_CHARTS, TUNING_RECEIPTS = 10, 4  # the last ones
FIGHT = "Are people fighting in this video? Answer yes or no."


@dataclass(frozen=True)
class Item:
    file: Path
    questions: dict[str, str] = field(default_factory=dict)  # with their labels
    describe: str | None = None  # a question without a label, where the stock model's answer is the reference


def sample_of(file: Path, question: str) -> Sample:
    return question_about(question, videos=[file]) if file.suffix == ".mp4" else question_about(question, [file])


def charts(folder: Path, file: str = "test_augmented.json") -> list[Item]:
    """ChartQA's `png/` and `test_*.json`."""
    questions: dict[str, dict[str, str]] = {}
    for row in json.loads((folder / file).read_text()):
        questions.setdefault(row["imgname"], {})[RULES + row["query"]] = row["label"]
    return [Item(folder / "png" / name, own) for name, own in questions.items()][:-TUNING_CHARTS]


def receipts(folder: Path) -> list[Item]:
    """SROIE's `img/` and `key/`: one receipt of each company."""
    items = []  # each after its company
    for file in sorted((folder / "img").iterdir()):
        labels = json.loads((folder / "key" / f"{file.stem}.json").read_text())
        questions = {f"{FIELDS[key]} Answer briefly.": label for key, label in labels.items() if label}
        items.append((labels["company"], Item(file, questions)))
    tuning = dict(items[-TUNING_RECEIPTS:])
    return [item for company, item in dict(items).items() if company not in tuning]


def clips(folder: Path) -> list[Item]:
    """Surveillance clips and their `labels.jsonl`: one clip of each source."""
    rows = [json.loads(line) for line in (folder / "labels.jsonl").read_text().splitlines()]
    return [
        Item(folder / row["video"], {FIGHT: "yes" if row["fight"] else "no"}, "What happens in this video?")
        for source, row in {row["source"]: row for row in rows}.items()
        if source % 4 != 1
    ]


def cameras(folder: Path) -> list[Item]:
    return [Item(file, describe="What happens in this video?") for file in sorted(folder.glob("*.mp4"))]


def photos(folder: Path) -> list[Item]:
    return [Item(file, describe="Describe this picture.") for file in sorted(folder.glob("*.jpg"))]


def first_word(answer: str, label: str) -> float:
    return float(answer.lower().startswith(label))


SETS: dict[str, Callable[[Path], list[Item]]] = {
    own.__name__: own for own in (charts, receipts, clips, cameras, photos)
}
SCORES = {"charts": relaxed_accuracy, "receipts": anls, "clips": first_word}


def drawn(items: list[Item]) -> list[Item]:
    """In a seeded order, so that any first few are a fair sample."""
    return random.Random(0).sample(items, len(items))
