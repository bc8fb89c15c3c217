"""Answers any number of questions: on all of an answerer's devices, and only those that have no kept answer."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from vlm_merger.data.sample import BadRow
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.questions import Outcome, Question, groups_of
from vlm_merger.evaluation.workers import workers_of
from vlm_merger.support.reuse import Kept, key_of
from vlm_merger.support.terminal import log, progress_bar

Work = Callable[[list[Question], int], list[Outcome]]


def answer_key(model: str, question: Question) -> str:
    """`model` is an answerer's key. A file that is gone raises `BadRow`."""
    return key_of(model, question)


def ask_all(
    answerer: Answerer,
    questions: Sequence[Question],
    batch_size: int,
    title: str = "Answering",
    kept: Kept | None = None,
) -> list[Outcome]:
    """In the questions' order. Each answer is kept as it comes. Without a title, it prints nothing."""
    kept = kept or Kept()
    model = key_of(answerer)
    outcomes: dict[int, Outcome] = {}
    keys: dict[int, str] = {}  # of the open questions
    for number, question in enumerate(questions):
        try:
            key = answer_key(model, question)
        except BadRow as fault:
            outcomes[number] = Outcome(fault=fault)
            continue
        if key in kept:
            outcomes[number] = Outcome(*kept[key])
        else:
            keys[number] = key
    answered = sum(not outcome.fault for outcome in outcomes.values())
    if answered and keys and title:
        log.print(f"Resuming with {answered:,} of {len(questions):,} answers.")

    numbers = list(keys)
    groups = groups_of([questions[number] for number in numbers], answerer.encoder, batch_size)
    waiting = deque([numbers[place] for place in group] for group in groups)

    def drain(work: Work) -> None:
        while True:
            try:
                group = waiting.popleft()
            except IndexError:
                return
            found = dict(zip(group, work([questions[number] for number in group], batch_size), strict=True))
            kept.add({keys[number]: outcome[:3] for number, outcome in found.items() if not outcome.fault})
            outcomes.update(found)
            bar.advance(task, len(group))

    workers = workers_of(answerer.lazy, len(waiting) - 1)
    with progress_bar() as bar, ThreadPoolExecutor(len(workers) + 1) as pool:
        task = bar.add_task(title, total=len(questions), completed=len(outcomes), visible=bool(title))
        others = [pool.submit(drain, partial(worker.answer, answerer)) for worker in workers]
        for other in others:
            other.add_done_callback(lambda _: waiting.clear())  # one that ends before the work does has failed
        try:
            drain(answerer.answer_group)
            for other in others:
                other.result()
        except BaseException:
            waiting.clear()
            answerer.lazy.stop_workers()
            raise
    return [outcomes[number] for number in range(len(questions))]
