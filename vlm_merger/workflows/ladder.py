"""A model's score at ever smaller pictures, on all the rows of a test. Studies and retrofits draw it as a curve."""

from pathlib import Path

from vlm_merger.data.store import Store
from vlm_merger.estimates.equal_tokens import Changes, Smaller, in_words
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.scoring import Protocol, asked_rows
from vlm_merger.reports import curves
from vlm_merger.reports.summary import Curve
from vlm_merger.support.files import read_json, write_json
from vlm_merger.support.ownership import SWEEP, claimed
from vlm_merger.support.reuse import set_aside
from vlm_merger.workflows.steps import Runner, Scoring

Ladder = list[tuple[Changes, Scoring]]


def ladder_of(answerer: Answerer, test: tuple[Store, Protocol], folder: Path) -> Ladder:
    """The model at its full size, and at each step down."""
    store, protocol = test
    workload = Workload.of(row.sample.media for row in asked_rows(store, protocol.limit).values())
    smaller = Smaller(answerer.source, workload, vars(answerer.encoder.resolution))
    return [
        (changes, Scoring(answerer.at(**changes), test, folder / "evaluations", in_words(changes)))
        for changes in smaller.ladder()
    ]


def curve_from(ladder: Ladder, folder: Path, metric: str) -> Curve:
    points = [(changes, str(step.file.relative_to(folder))) for changes, step in ladder]
    return curves.curve_of(ladder[0][1].model.source.name, points, folder, metric)


def write_ladder(answerer: Answerer, test: tuple[Store, Protocol], out: Path, metric: str, runner: Runner) -> None:
    """As a sweep's folder with nothing but a curve, which `compare` reads."""
    file, record = out / curves.FILE, {"format_version": curves.FORMAT_VERSION, "curves": []}
    with claimed(out, SWEEP):
        if not file.exists():
            write_json(file, record)  # it makes the folder a sweep's
        ladder = ladder_of(answerer, test, out)
        runner.run(step for _, step in ladder)
        curve, before = curve_from(ladder, out, metric), read_json(file)["curves"]
        if before != [curve]:
            if before:
                set_aside(file)
            write_json(file, record | {"curves": [curve]})
