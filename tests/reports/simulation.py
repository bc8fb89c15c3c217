"""Made-up arms, to count false verdicts. `python -m tests.reports.simulation` prints docs/comparing.md's table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlm_merger.reports import statistics
from vlm_merger.reports.arms import Arm
from vlm_merger.reports.results import Answer, Result, Task
from vlm_merger.workflows.verdict import verdict


def arm(*seeds, sizes=None, name=""):
    """Each seed has a score for each row. `sizes` are the rows of each picture."""
    pictures = np.repeat(range(len(sizes)), sizes).tolist() if sizes else range(len(seeds[0]))
    results = []
    for scores in seeds:
        answers = {(row, 1): Answer(float(s), "", "", "", (str(pictures[row]),)) for row, s in enumerate(scores)}
        results.append(Result(Path(), {"visual_tokens": 1}, {"task": Task.of(answers)}))
    return Arm(name, results)


@dataclass
class Design:
    sizes: Sequence[int]
    mean: float = 0.6
    continuous: bool = False
    skewed: bool = False  # the first arm is a little better on most pictures, and fails on the rest
    seeds: int = 1
    rivals: int = 0

    def drawn(self, random, mean, name):
        """Each model finds its own pictures easy, so rows about one picture are far from independent."""
        seeds = []
        for skill in random.normal(mean, 0.05 if self.seeds > 1 else 0, self.seeds):
            ease = np.repeat(random.beta(3 * skill, 3 * (1 - skill), len(self.sizes)), self.sizes)
            if self.skewed:
                ease = (random.random(len(ease)) < 0.9) * skill / 0.9 if name == "ours" else np.full(len(ease), skill)
            seeds.append(ease if self.continuous else random.random(len(ease)) < ease)
        return arm(*seeds, sizes=self.sizes, name=name)

    def finds_a_difference(self, random, gain):
        ours = self.drawn(random, self.mean, "ours")
        others = [self.drawn(random, self.mean - gain, str(number)) for number in range(self.rivals or 1)]
        if not self.rivals:
            return statistics.difference(ours, others[0], ["task"])["verdict"] in ("better", "worse")
        ways = {other.name: {"max_pixels": 1} for other in others}
        return "smaller" in verdict([ours, ours, *others], ["task"], ways, "export")[0]


DESIGNS = {
    "8 pictures": Design([1] * 8),
    "200 pictures": Design([1] * 200),
    "20 pictures of 10 rows": Design([10] * 20),
    "60 pictures of 1 to 20 rows": Design([1] * 45 + [4] * 10 + [20] * 5),
    "200 pictures, one with 30 rows": Design([1] * 199 + [30]),
    "100 pictures, continuous scores": Design([1] * 100, continuous=True),
    "20 pictures, skewed scores": Design([1] * 20, continuous=True, skewed=True),
    "200 pictures, 97% right": Design([1] * 200, mean=0.97),
    "100 pictures, 3 seeds that differ": Design([1] * 100, seeds=3),
    "retrofit against two rivals": Design([1] * 100, continuous=True, rivals=2),
}


def rate(design, gain, trials):
    random = np.random.default_rng(0)
    return np.mean([design.finds_a_difference(random, gain) for _ in range(trials)])


if __name__ == "__main__":
    statistics.DRAWS = 2000
    for title, design in DESIGNS.items():
        print(f"| {title} | {rate(design, 0, 1000):.1%} | {rate(design, 0.2, 200):.0%} |", flush=True)
