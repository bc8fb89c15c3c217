"""Asks in short stretches, so that a stop loses little, and the time limit and the progress are never far off."""

import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from vlm_merger.data.sample import BadRow
from vlm_merger.evaluation.answering import Answerer, Holder
from vlm_merger.evaluation.asking import answer_key, ask_all
from vlm_merger.evaluation.prefill import answer_timed, machine
from vlm_merger.evaluation.questions import Outcome, Question
from vlm_merger.support.reuse import Kept, key_of
from vlm_merger.support.terminal import log

STRETCH_SECONDS = 20


class OutOfTime(Exception):
    pass


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def count(groups: Iterable[Sequence[Question]]) -> int:
    return sum(map(len, groups))


@dataclass
class Asker(Holder):
    """It holds one model at a time, and loads none for what is kept."""

    kept: Kept
    batch_size: int
    max_seconds: float = math.inf
    began: float = field(default_factory=time.monotonic)
    last_spoke: float = field(default_factory=time.monotonic)
    pace: dict[Answerer, float] = field(default_factory=dict)  # the seconds of a question, in its last stretch

    def say(self, text: str) -> None:
        self.last_spoke = time.monotonic()
        log.print(f"[{self.last_spoke - self.began:4.0f} s] {text}")

    def check_time(self) -> None:
        if time.monotonic() - self.began > self.max_seconds:
            raise OutOfTime

    def knows(self, answerer: Answerer, questions: Sequence[Question]) -> bool:
        """A question whose file is gone needs no asking either."""
        model = key_of(answerer)
        for question in questions:
            try:
                if answer_key(model, question) not in self.kept:
                    return False
            except BadRow:
                continue
        return True

    def seconds(self, answerer: Answerer, question: Question) -> float:
        """To the first token. The answer is kept too, so that timing costs nothing more."""
        key = key_of("first token", answerer, question, machine(answerer.lazy.device))
        if key not in self.kept:
            self.check_time()
            self.hold(answerer)
            outcome, seconds = answer_timed(answerer, question)
            answer = {} if self.knows(answerer, [question]) else {answer_key(key_of(answerer), question): outcome[:3]}
            self.kept.add({key: seconds, **answer})
            self.pace.setdefault(answerer, seconds)
        return self.kept[key]

    def answers(self, answerer: Answerer, groups: Sequence[Sequence[Question]], title: str) -> list[list[Outcome]]:
        """A group's questions stay together, so that its pictures pass the ViT once."""
        waiting = deque(group for group in groups if not self.knows(answerer, group))
        while waiting:
            self.check_time()
            self.hold(answerer)
            stretch, room = [waiting.popleft()], STRETCH_SECONDS / self.pace.get(answerer, STRETCH_SECONDS)
            while waiting and count(stretch) + len(waiting[0]) <= room:
                stretch.append(waiting.popleft())
            began = time.monotonic()
            self.ask(answerer, stretch)
            self.pace[answerer] = (time.monotonic() - began) / count(stretch)
            if waiting and time.monotonic() - self.last_spoke > STRETCH_SECONDS:
                done, left = count(groups) - count(waiting), duration(count(waiting) * self.pace[answerer])
                self.say(f"{title}: {done:,} of {count(groups):,} answers, and about {left} for the rest.")
        return self.ask(answerer, groups)

    def ask(self, answerer: Answerer, groups: Sequence[Sequence[Question]]) -> list[list[Outcome]]:
        questions = [question for group in groups for question in group]
        outcomes = iter(ask_all(answerer, questions, self.batch_size, "", self.kept))
        return [[next(outcomes) for _ in group] for group in groups]
