"""Scores and times candidates on a split's groups, beside the full model."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import mean
from typing import Literal, TypeVar

import numpy as np

from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Row
from vlm_merger.estimates.equal_tokens import in_words
from vlm_merger.evaluation.agreement import agreement
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.labelling import ANSWER_LIMIT
from vlm_merger.evaluation.metrics import scores_of
from vlm_merger.evaluation.questions import Outcome, Question
from vlm_merger.evaluation.scoring import Protocol, length_limit
from vlm_merger.evaluation.statistics import with_others_media
from vlm_merger.model.errors import UserError
from vlm_merger.search.asking import Asker
from vlm_merger.search.candidates import Candidate
from vlm_merger.search.choosing import FIRST_GROUPS, Scores
from vlm_merger.search.groups import TIMED_TO_CHOOSE, TIMED_TO_CONFIRM, Group, Split

T = TypeVar("T")
Goal = Literal["time", "tokens"]
BLIND_GROUPS = 16


@dataclass(eq=False)
class Item:
    """A question that the full model could read, with what an answer is held against."""

    row: Row
    question: Question
    labels: Sequence[str]  # without any, the full model's answer is the reference
    full_answer: str = ""
    full_score: float = 1.0  # against the labels, or else against itself after a harmless change

    @property
    def text(self) -> str:
        return self.question.sample.turns[-1].text


def title_of(candidate: Candidate) -> str:
    settings = in_words(candidate.changes)
    return f"{candidate.answerer.source.name}, {settings}" if candidate.model else settings


def by_group(ours: dict[Item, float], groups: Sequence[Sequence[Item]]) -> Scores:
    return Scores(
        ours=np.array([mean(ours[item] for item in group) for group in groups]),
        full=np.array([mean(item.full_score for item in group) for group in groups]),
        questions=np.array([len(group) for group in groups], float),
    )


@dataclass
class Trials:
    model: Answerer  # the full one
    split: Split
    asker: Asker
    metric: str | None = None  # unset, it is word F1 against labels, and `agreement` without them
    protocol: Protocol = Protocol()  # noqa: RUF009 (frozen)
    goal: Goal = "time"
    full: Candidate = field(init=False)
    unreadable: dict[str, str] = field(default_factory=dict)  # rows, with the cause
    answers: dict[Candidate, dict[Item, str]] = field(default_factory=lambda: defaultdict(dict))
    times: dict[Answerer, dict[Item, float]] = field(default_factory=lambda: defaultdict(dict))
    self_agreement: list[float] = field(default_factory=list)  # of the questions that have no labels
    full_questions: float = 0  # those to the full model, and what the check without pictures cost in such

    def score(self, item: Item, answer: str | None) -> float:
        if item.labels or self.metric:
            return scores_of(item.text, answer, item.labels or [item.full_answer])[self.metric or "word_f1"]
        return 0.0 if answer is None else agreement(item.text, answer, item.full_answer)

    def items_of(self, row: Row) -> list[Item]:
        """Where a later question follows an answer that is lacking, the full model writes that one."""
        sample, items = deepcopy(row.sample), []
        for position in sample.answers:
            turn = sample.turns[position]
            labels: Sequence[str] = ()
            limit = self.protocol.max_new_tokens or ANSWER_LIMIT
            if position not in sample.open_answers:
                labels = turn.references or [turn.text]
                limit = length_limit(self.model, sample, position, self.protocol)
            items.append(Item(row, Question(sample.first(position), row.roots, limit), labels))
            if not labels and position != sample.answers[-1]:
                ((outcome,),) = self.asker.answers(self.model, [[items[-1].question]], "The full model")
                turn.parts = [outcome.text]
        return items

    def time_some(self, groups: Sequence[Group], count: int) -> list[Item]:
        """The first question of each of the first groups, which the full model is timed on."""
        timed: list[Item] = []
        for group in groups:
            item = next((item for item in self.items_of(group.rows[0]) if item.question.sample.media), None)
            if item:
                with suppress(BadRow):  # it is reported when it is answered
                    self.time(self.model, [item])
                    timed.append(item)
            if len(timed) == count:
                break
        return timed

    def time(self, answerer: Answerer, items: Sequence[Item]) -> float:
        own = self.times[answerer]
        for item in items:
            if item not in own:
                own[item] = self.asker.seconds(answerer, item.question)
        return sum(own[item] for item in items)

    @cached_property
    def timed(self) -> list[Item]:
        timed = self.time_some(self.split.choosing, TIMED_TO_CHOOSE)
        if not timed:
            _ = self.choosing  # which names the cause
            raise UserError("No row begins with a question about a picture or video that can be read.")
        return timed

    @cached_property
    def timed_to_confirm(self) -> list[Item]:
        return self.time_some(self.split.confirming, TIMED_TO_CONFIRM)

    def answered(self, groups: Sequence[Group], with_margin: bool) -> list[list[Item]]:
        """With the full model's answers and scores, and without what it cannot read."""
        found = [[item for row in group.rows for item in self.items_of(row)] for group in groups]
        for item, outcome in self.outcomes(self.model, found, "The full model").items():
            if outcome.fault:
                self.unreadable[item.row.name] = str(outcome.fault)
            self.full_questions += 1
            item.full_answer = outcome.text
            item.full_score = self.score(item, outcome.text) if item.labels else 1.0
        found = [[item for item in group if item.row.name not in self.unreadable] for group in found]
        if with_margin:
            unlabelled = [[item for item in group if not item.labels] for group in found]
            title = "The full model, after a harmless change"
            for item, outcome in self.outcomes(self.model, unlabelled, title, margin=True).items():
                item.full_score = 1.0 if outcome.fault else self.score(item, outcome.text)
                self.self_agreement.append(item.full_score)
                self.full_questions += 1
        return [group for group in found if group]

    def outcomes(
        self, answerer: Answerer, groups: Sequence[Sequence[Item]], title: str, margin: bool = False
    ) -> dict[Item, Outcome]:
        questions = [[replace(item.question, margin=margin) for item in group] for group in groups]
        answers = self.asker.answers(answerer, questions, title)
        return dict(zip(flat(groups), flat(answers), strict=True))

    @cached_property
    def choosing(self) -> list[list[Item]]:
        found = self.answered(self.split.choosing, with_margin=True)
        if not found:
            row, cause = next(iter(self.unreadable.items()))
            raise UserError(f"None of the rows to choose on can be read. {row}: {cause}")
        return found

    @cached_property
    def confirming(self) -> list[list[Item]]:
        """A model that never wavered is taken to score 1 against itself, which saves a pass and is only stricter."""
        _ = self.timed_to_confirm
        wavers = any(item.full_score < 1 for item in flat(self.choosing) if not item.labels)
        return self.answered(self.split.confirming, with_margin=wavers)

    def scores(self, candidate: Candidate, groups: Sequence[Sequence[Item]]) -> Scores:
        outcomes = self.outcomes(candidate.answerer, groups, title_of(candidate))
        self.answers[candidate] |= {item: outcome.text for item, outcome in outcomes.items()}
        ours = self.scores_of(outcomes)
        for item in ours:
            # Such a row agrees more than after a harmless change, which would make up for other rows' losses.
            if not item.labels and self.is_unchanged(item, candidate):
                ours[item] = min(ours[item], item.full_score)
        return by_group(ours, groups)

    def scores_of(self, outcomes: dict[Item, Outcome]) -> dict[Item, float]:
        return {item: self.score(item, None if outcome.fault else outcome.text) for item, outcome in outcomes.items()}

    def is_unchanged(self, item: Item, candidate: Candidate) -> bool:
        """Whether the candidate's caps leave its media as they are."""
        if candidate.model or "boldness" in candidate.changes:
            return False
        sample = item.question.sample
        return candidate.answerer.encoder.layout(sample).grids == self.model.encoder.layout(sample).grids

    def choosing_scores(self, candidate: Candidate, groups: int) -> Scores:
        return self.scores(candidate, self.choosing[:groups])

    def confirming_scores(self, candidate: Candidate) -> Scores:
        groups = self.confirming
        self.time(candidate.answerer, self.timed_to_confirm)
        return self.scores(candidate, groups)

    def least_cost(self, candidate: Candidate) -> float:
        return candidate.flops / self.full.flops if self.goal == "time" else candidate.tokens / self.full.tokens

    def cost(self, candidate: Candidate) -> float:
        share = self.time(candidate.answerer, self.timed) / self.time(self.model, self.timed)
        return share if self.goal == "time" else self.least_cost(candidate)

    def share_of_time(self, candidate: Candidate) -> float:
        """On every question that it has been timed on."""
        own = self.times[candidate.answerer]
        return sum(own.values()) / self.time(self.model, list(own))

    def blind_share(self, stand_in: Candidate) -> float | None:
        """What is kept with other rows' media. With one prompt for all, the full model's answers are known already.

        Otherwise `stand_in`, a cheap candidate, answers.
        """
        items = flat(self.choosing[:BLIND_GROUPS])
        rows = with_others_media([replace(item.row, sample=item.question.sample) for item in items])
        swapped = {
            item: replace(item.question, sample=row.sample, roots=row.roots)
            for item, row in zip(items, rows, strict=True)
            if row
        }
        if len(swapped) < FIRST_GROUPS:
            return None
        answerer = self.model
        if not self.asker.knows(answerer, list(swapped.values())):
            answerer = stand_in.answerer
            self.full_questions += len(swapped) * stand_in.flops / self.full.flops
        answers = self.asker.answers(answerer, [[question] for question in swapped.values()], "With other pictures")
        return by_group(self.scores_of(dict(zip(swapped, flat(answers), strict=True))), [list(swapped)]).share


def flat(groups: Sequence[Sequence[T]]) -> list[T]:
    return [member for group in groups for member in group]
