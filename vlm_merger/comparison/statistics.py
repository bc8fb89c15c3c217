"""Whether two arms differ. docs/comparing.md states the method."""

from collections.abc import Sequence

import numpy as np

from vlm_merger.comparison.arms import Arm
from vlm_merger.comparison.summary import Difference
from vlm_merger.evaluation.bootstrap import DRAWS, interval, resampled_means

NO_DIFFERENCE = "no difference shown"


def paired_scores(arms: Sequence[Arm], task: str) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """The row of each question [Q], and each arm's scores [seeds,Q]. None unless all answered the same questions."""
    tasks = [[result.tasks[task].answers for result in arm.results] for arm in arms]
    first = tasks[0][0]
    for answers in (answers for seeds in tasks for answers in seeds):
        if not answers or answers.keys() != first.keys():
            return None
        if any(a.score is None or a.reference != first[key].reference for key, a in answers.items()):
            return None
    keys = sorted(first)
    scores = [100 * np.array([[answers[key].score for key in keys] for answers in seeds], float) for seeds in tasks]
    return np.array([row for row, _ in keys]), scores


def seed_noise(samples: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Each arm's score by seed → [DRAWS] errors of the difference of their means, by Welch's t."""
    variances = np.array([scores.var(ddof=1) / len(scores) for scores in samples])
    if not variances.any():
        return np.zeros(DRAWS)
    freedom = variances.sum() ** 2 / (variances**2 / [len(scores) - 1 for scores in samples]).sum()
    return random.standard_t(freedom, DRAWS) * variances.sum() ** 0.5


def difference(arm: Arm, baseline: Arm, tasks: Sequence[str]) -> Difference | None:
    """In points, as the mean over the tasks that can be paired."""
    paired = {task: found for task in tasks if (found := paired_scores([arm, baseline], task))}
    if not paired:
        return None
    random = np.random.default_rng(0)
    draws = np.mean(
        [resampled_means(rows, a.mean(0) - b.mean(0), random, DRAWS) for rows, (a, b) in paired.values()], axis=0
    )
    by_seed = [np.mean([scores[side].mean(1) for _, scores in paired.values()], axis=0) for side in (0, 1)]
    with_seeds = interval(draws + seed_noise(by_seed, random)) if min(map(len, by_seed)) > 1 else None
    low, high = with_seeds or interval(draws)
    # Resampling a handful of rows that agree gives a narrow interval, where a coin would do as well.
    differing = sum(len(set(rows[a.mean(0) != b.mean(0)])) for rows, (a, b) in paired.values())
    verdict = NO_DIFFERENCE if low <= 0 <= high or 2 * 0.5**differing > 0.05 else "better" if low > 0 else "worse"
    return {
        "points": float(by_seed[0].mean() - by_seed[1].mean()),
        "over_questions": interval(draws),
        "with_seeds": with_seeds,
        "verdict": verdict,
        "tasks": list(paired),
    }


def pareto_front(points: dict[str, tuple[float, float]]) -> list[str]:
    """Of (cost, score) by name: those that no other matches in both and beats in one."""
    return [
        name
        for name, (cost, score) in points.items()
        if not any(other != (cost, score) and other[0] <= cost and other[1] >= score for other in points.values())
    ]
