"""How often a whole sweep makes a false promise, with simulated models in the place of real ones.

python -m tests.search.simulation
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from vlm_merger.search.candidates import Candidate
from vlm_merger.search.choosing import Scores, Search
from vlm_merger.search.groups import to_choose

KEEP = 0.95
SIZES, PLANS = (1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05), (1, 0.6, 0.45)  # shares of the cost
CANDIDATES = [
    Candidate(0, {"size": size, "plan": plan}, (size, plan), plan == 1, size * plan, size * plan, None)
    for size, plan in product(SIZES, PLANS)
][1:]


def just_short(cost):
    """The hardest case: every promise is false, by as little as can be."""
    return KEEP - 0.0005


def falling(cost):
    """Nothing is lost down to a third of the cost. The next settings fall just short."""
    return 1 if cost >= 0.3 else just_short(cost) if cost >= 0.15 else 0.8


def sloping(cost):
    return 1 + 0.03 * np.log(cost)


@dataclass(frozen=True)
class Design:
    groups: int
    share: object  # what a candidate of some cost truly keeps
    scores: str = "same"  # or "labels", or "free text"
    most_questions: int = 1


DESIGNS = {
    "100 pictures, all just short": Design(100, just_short),
    "500 pictures, all just short": Design(500, just_short),
    "500 pictures with labels, all just short": Design(500, just_short, "labels"),
    "500 pictures with free text, all just short": Design(500, just_short, "free text"),
    "300 sources of 1 to 10 rows, all just short": Design(300, just_short, most_questions=10),
    "100 pictures, no loss down to a third of the cost": Design(100, falling),
    "500 pictures with labels, no loss down to a third": Design(500, falling, "labels"),
    "500 pictures with free text, no loss down to a third": Design(500, falling, "free text"),
    "200 pictures, a gradual loss": Design(200, sloping),
    "500 pictures, a gradual loss": Design(500, sloping),
}


class Simulated:
    """Each candidate errs independently, which gives the search the most chances to be lucky."""

    def __init__(self, design, seed):
        self.design, self.random = design, np.random.default_rng(seed)
        self.choosing = to_choose(design.groups)
        self.questions = self.random.integers(design.most_questions, size=design.groups) + 1.0
        self.full = {
            "same": np.ones(design.groups),
            "labels": 1.0 * (self.random.random(design.groups) < 0.8),
            "free text": self.wording(0.7),
        }[design.scores]
        self.drawn, self.asked = {}, {}

    def wording(self, mean):
        return self.random.binomial(10, mean, self.design.groups) / 10

    def draw(self, share):
        luck = self.random.random(self.design.groups)
        if self.design.scores == "free text":
            return self.wording(0.7 * share)
        if self.design.scores == "labels":  # 2% of all answers turn right, and as many more turn wrong
            return 1.0 * np.where(self.full, luck < share - 0.025, luck < 0.1)
        return 1.0 * (luck < share)

    def scores(self, candidate, rows):
        if candidate not in self.drawn:
            self.drawn[candidate] = self.draw(self.design.share(candidate.flops))
        self.asked[candidate] = max(rows.stop, self.asked.get(candidate, 0))
        return Scores(self.drawn[candidate][rows], self.full[rows], self.questions[rows])

    def choosing_scores(self, candidate, groups):
        return self.scores(candidate, slice(0, groups))

    def confirming_scores(self, candidate):
        return self.scores(candidate, slice(self.choosing, self.design.groups))

    def cost(self, candidate):
        return candidate.flops

    least_cost = cost


def swept(design, seed):
    models = Simulated(design, seed)
    search = Search(models, models.choosing, design.groups - models.choosing, KEEP)
    search.run(CANDIDATES)
    return search


def outcomes(design, trials):
    """The shares of sweeps with a promise and with a false one, the median speed-up, and the passes of candidates."""
    searches = [swept(design, seed) for seed in range(trials)]
    costs = [[candidate.flops for candidate in search.confirmed] for search in searches]
    passes = [sum(own.flops * rows for own, rows in search.measures.asked.items()) for search in searches]
    return {
        "promises": np.mean([bool(own) for own in costs]),
        "false": np.mean([any(design.share(cost) < KEEP for cost in own) for own in costs]),
        "speed-up": np.median([1 / min(own, default=1) for own in costs]),
        "passes": np.mean(passes) / design.groups,
    }


if __name__ == "__main__":
    for name, design in DESIGNS.items():
        print("| {} | {:.1%} | {:.1%} | {:.1f}× | {:.1f} |".format(name, *outcomes(design, 500).values()), flush=True)
