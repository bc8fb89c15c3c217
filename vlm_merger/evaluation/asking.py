"""Answers any number of questions that have no kept answer: on all of a model's devices, or through a server."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool

from vlm_merger.data.sample import BadRow
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.questions import Outcome, Question, groups_of
from vlm_merger.evaluation.server import Server, is_missed
from vlm_merger.evaluation.workers import workers_of
from vlm_merger.model.errors import UserError
from vlm_merger.support.reuse import Kept, key_of
from vlm_merger.support.terminal import log, progress_bar

MOST_MISSES = 8  # a server's failures in a row, each after the client's own retries
Work = Callable[[list[Question], int], list[Outcome]]
Take = Callable[[dict[int, Outcome]], None]  # is given outcomes as they come, by their questions' places


def answer_key(model: str, question: Question) -> str:
    """`model` is an answerer's key. A file that is gone raises `BadRow`."""
    return key_of(model, question)


def ask_all(
    answerer: Answerer | Server,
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
    answered = [(questions[number], outcome) for number, outcome in outcomes.items() if not outcome.fault]
    if answered and isinstance(answerer, Server):
        answerer.require_unchanged(answered)
    if answered and keys and title:
        log.print(f"Resuming with {len(answered):,} of {len(questions):,} answers.")
    numbers = list(keys)

    def take(found: dict[int, Outcome]) -> None:
        kept.add({keys[numbers[place]]: outcome[:3] for place, outcome in found.items() if not outcome.fault})
        outcomes.update({numbers[place]: outcome for place, outcome in found.items()})
        bar.advance(task, len(found))

    with progress_bar() as bar:
        task = bar.add_task(title, total=len(questions), completed=len(outcomes), visible=bool(title))
        waiting = [questions[number] for number in numbers]
        if isinstance(answerer, Server):
            ask_server(answerer, waiting, batch_size, take)
        else:
            ask_model(answerer, waiting, batch_size, take)
    return [outcomes[number] for number in range(len(questions))]


def ask_model(answerer: Answerer, questions: list[Question], batch_size: int, take: Take) -> None:
    waiting = deque(groups_of(questions, answerer.encoder, batch_size))

    def drain(work: Work) -> None:
        while True:
            try:
                group = waiting.popleft()
            except IndexError:
                return
            take(dict(zip(group, work([questions[place] for place in group], batch_size), strict=True)))

    workers = workers_of(answerer.lazy, len(waiting) - 1)
    with ThreadPoolExecutor(len(workers) + 1) as pool:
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


def ask_server(server: Server, questions: list[Question], at_once: int, take: Take) -> None:
    def work(place: int) -> Outcome:
        outcome = server.answer(questions[place])
        take({place: outcome})
        return outcome

    began, answers, misses = time.perf_counter(), 0, 0
    with ThreadPool(at_once) as pool:  # unlike an executor, it does not make Ctrl-C wait for a slow server
        for outcome in pool.imap_unordered(work, range(len(questions))):
            answers += not outcome.fault
            misses = misses + 1 if is_missed(outcome) else 0
            if misses == MOST_MISSES:
                raise UserError(f"{server.url} has stopped answering ({outcome.fault}). The same command resumes.")
    if answers:
        seconds = time.perf_counter() - began
        log.print(
            f"The server gave {answers:,} answers in {seconds:,.1f} s, which is {answers / seconds:.3g} a second."
        )
