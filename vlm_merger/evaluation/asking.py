"""Answers any number of questions: on all of an answerer's devices, and from where an earlier try stopped."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.questions import Outcome, Question, units_of
from vlm_merger.support.files import digest, read_json, write_json
from vlm_merger.support.terminal import log, progress_bar

FORMAT_VERSION = 1  # of a kept unit; it is a part of the file's name
KEPT = "answers-" + "[0-9a-f]" * 24 + ".json"
Work = Callable[[list[Question], int], list[Outcome]]


@contextmanager
def progress_beside(result: Path) -> Iterator[Path]:
    """A folder for the answers so far, which goes once the block has ended well."""
    folder = result.with_name(f".{result.name}.progress")
    yield folder
    for file in [*folder.glob(KEPT), *folder.glob(f".{KEPT}.*.partial")]:
        file.unlink()
    with suppress(OSError):  # it is not there, or holds something of the user's
        folder.rmdir()


def ask_all(
    answerer: Answerer,
    questions: Sequence[Question],
    batch_size: int,
    title: str = "Answering",
    progress: Path | None = None,
) -> list[Outcome]:
    """In the questions' order. Finished units are kept in `progress`, and found there again."""
    outcomes: dict[int, Outcome] = {}
    waiting: deque[tuple[list[int], Path | None]] = deque()
    model = progress and answerer.identity
    for unit in units_of(questions, answerer.encoder, batch_size):
        file = None
        if progress:
            file = progress / f"answers-{digest(FORMAT_VERSION, model, [questions[n].identity for n in unit])}.json"
        if file and file.exists():
            outcomes.update(zip(unit, (Outcome(*stored) for stored in read_json(file)), strict=True))
        else:
            waiting.append((unit, file))
    if outcomes:
        log.print(f"Resuming with {len(outcomes):,} of {len(questions):,} answers.")

    def drain(work: Work) -> None:
        while True:
            try:
                unit, file = waiting.popleft()
            except IndexError:
                return
            found = work([questions[number] for number in unit], batch_size)
            if file and not any(outcome.fault for outcome in found):  # a missing file may come back
                write_json(file, found)
            outcomes.update(zip(unit, found, strict=True))
            bar.advance(task, len(unit))

    workers = answerer.workers(len(waiting) - 1)
    with progress_bar() as bar, ThreadPoolExecutor(len(workers) + 1) as pool:
        task = bar.add_task(title, total=len(questions), completed=len(outcomes))
        others = [pool.submit(drain, partial(worker.answer, answerer)) for worker in workers]
        for other in others:
            other.add_done_callback(lambda _: waiting.clear())  # one that ends before the work does has failed
        try:
            drain(answerer.answer_unit)
            for other in others:
                other.result()
        except BaseException:
            waiting.clear()
            answerer.stop_workers()
            raise
    return [outcomes[number] for number in range(len(questions))]
