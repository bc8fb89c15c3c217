"""The search and the confirmation. It sees only scores and costs, so a simulation can stand in for the models.

A candidate is confirmed on groups that played no part in choosing it, by a bound that errs 2.5% of the time. Whichever
candidates are good, only two of those that `run` confirms can be the first false promise. So at most 5% of sweeps err.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np

from vlm_merger.evaluation.statistics import DRAWS, TAIL, interval, ratio_draws
from vlm_merger.search.candidates import Candidate

FIRST_GROUPS = 4  # and twice as many in each further round
HOPELESS_TAIL = 0.2  # a wrong drop costs some speed and never a false promise, so the evidence may be thin
QUICK_DRAWS = 1000
WORTH_CHANGING = 0.9  # of the cost of the best so far. Less of a gain may be noise
SAFER = 1.5  # a second try costs at least this many times the first


class Scores(NamedTuple):
    """For each group, [G]: the mean score of a candidate, that of the full model, and the number of questions."""

    ours: np.ndarray
    full: np.ndarray
    questions: np.ndarray

    @property
    def share(self) -> float | None:
        whole = self.full @ self.questions
        return float(self.ours @ self.questions / whole) if whole else None

    def bounds(self, tail: float = TAIL, draws: int = DRAWS) -> list[float]:
        """Of the share, which must be known."""
        return interval(ratio_draws(np.arange(len(self.ours)), self.questions, self.ours, self.full, draws), tail)

    def repeated(self, groups: int) -> "Scores":
        return Scores(*(np.resize(values, max(groups, len(values))) for values in self))


class Measures(Protocol):
    """Costs are shares of the full model's."""

    def least_cost(self, candidate: Candidate) -> float:
        """What can be hoped for, without running it."""

    def cost(self, candidate: Candidate) -> float: ...

    def choosing_scores(self, candidate: Candidate, groups: int) -> Scores: ...

    def confirming_scores(self, candidate: Candidate) -> Scores: ...


class Fate(StrEnum):
    BEGUN = "unfinished"
    SLOW = "saves too little"
    DROPPED = "dropped early"
    DOUBTFUL = "doubtful"
    PROMISING = "promising"
    CONFIRMED = "confirmed"
    UNCONFIRMED = "not confirmed"


@dataclass
class Finding:
    fate: Fate = Fate.BEGUN
    choosing: Scores | None = None
    confirming: Scores | None = None


def rounds(groups: int) -> Iterator[int]:
    """The number of groups that have been asked after each."""
    asked = FIRST_GROUPS
    while asked < groups:
        yield asked
        asked *= 2
    yield groups


@dataclass
class Search:
    measures: Measures
    choosing: int  # these two count groups
    confirming: int
    keep: float
    can_promise: bool = True  # with too few groups, one candidate is still scored on the others
    notice: Callable[[Candidate], None] = lambda candidate: None  # called when one's fate has changed
    findings: dict[Candidate, Finding] = field(default_factory=dict)
    raced: dict[Candidate, Fate] = field(default_factory=dict)  # by the choosing groups alone

    def run(self, candidates: Sequence[Candidate]) -> None:
        """The first model's stock settings go first, so that anything else has to beat them."""
        stock = [candidate for candidate in candidates if candidate.is_stock and not candidate.model]
        first = self.cheapest(stock)
        for model in sorted({candidate.model for candidate in candidates}):  # one is in memory at a time
            others = [candidate for candidate in candidates if candidate.model == model and candidate not in stock]
            first = self.cheapest(others, first)
        first = first or self.least_doubtful()
        if not first or not self.confirming:
            return

        winner = first if self.confirm(first) else None
        if not winner and self.can_promise:
            floor = SAFER * self.measures.least_cost(first)
            second = self.cheapest([own for own in candidates if self.measures.least_cost(own) >= floor])
            winner = second if second and self.confirm(second) else None
        if winner and winner not in stock:
            beside = self.cheapest([candidate for candidate in stock if candidate is not first])
            if beside:
                self.confirm(beside)

    def cheapest(self, pool: Sequence[Candidate], best: Candidate | None = None) -> Candidate | None:
        """The cheapest that is promising, by bisection: success rules out the dearer, and failure what sees less."""
        measures = self.measures
        waiting = sorted(pool, key=measures.least_cost)
        while True:
            to_beat = measures.cost(best) if best else 1
            failed = [candidate for candidate, fate in self.raced.items() if fate != Fate.PROMISING]
            waiting = [
                candidate
                for candidate in waiting
                if measures.least_cost(candidate) < to_beat
                and not any(candidate.sees_no_more_than(other) for other in failed)
            ]
            if not waiting:
                return best
            candidate = waiting.pop((len(waiting) - 1) // 2)
            saves = measures.cost(candidate) < WORTH_CHANGING * to_beat
            if not saves and candidate not in self.findings:
                self.settle(candidate, Fate.SLOW)
            elif saves and self.is_promising(candidate):
                best = candidate

    def is_promising(self, candidate: Candidate) -> bool:
        if candidate not in self.raced:
            self.raced[candidate] = self.race(candidate)
            self.settle(candidate, self.raced[candidate])
        return self.raced[candidate] == Fate.PROMISING

    def race(self, candidate: Candidate) -> Fate:
        """Promising is what would be confirmed if the other groups were like these, or what loses nothing on them."""
        finding = self.findings[candidate] = Finding()
        for groups in rounds(self.choosing):
            scores = finding.choosing = self.measures.choosing_scores(candidate, groups)
            if scores.share is not None and scores.bounds(HOPELESS_TAIL, QUICK_DRAWS)[1] < self.keep:
                return Fate.DROPPED
        if scores.share is None:
            return Fate.DOUBTFUL
        projected, _ = scores.repeated(self.confirming).bounds(draws=QUICK_DRAWS)
        return Fate.PROMISING if scores.share >= 1 or projected >= self.keep else Fate.DOUBTFUL

    def least_doubtful(self) -> Candidate | None:
        """Where nothing is promising, it is still worth knowing what the best of the rest keeps."""
        shares = {own: found.choosing.share or 0 for own, found in self.findings.items() if found.choosing}
        enough = [own for own, share in shares.items() if self.raced[own] == Fate.DOUBTFUL and share >= self.keep]
        return max(enough, key=lambda candidate: shares[candidate], default=None)

    def confirm(self, candidate: Candidate) -> bool:
        finding = self.findings[candidate]
        if not finding.confirming:
            scores = finding.confirming = self.measures.confirming_scores(candidate)
            is_kept = self.can_promise and scores.share is not None and scores.bounds()[0] >= self.keep
            self.settle(candidate, Fate.CONFIRMED if is_kept else Fate.UNCONFIRMED)
        return finding.fate == Fate.CONFIRMED

    def settle(self, candidate: Candidate, fate: Fate) -> None:
        self.findings.setdefault(candidate, Finding()).fate = fate
        self.notice(candidate)

    @property
    def confirmed(self) -> list[Candidate]:
        return [candidate for candidate, finding in self.findings.items() if finding.fate == Fate.CONFIRMED]
