"""Whether two arms differ. docs/comparing.md states the method."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from vlm_merger.evaluation.statistics import DRAWS, TAIL, interval, mean_draws, pictures_of, too_few, weights_of
from vlm_merger.reports.arms import Arm, scored_unalike
from vlm_merger.reports.summary import NO_DIFFERENCE, NOT_COMPARABLE, TOO_FEW, Difference


@dataclass(frozen=True)
class Paired:
    """The questions that two arms have both answered."""

    tasks: list[str]
    pictures: np.ndarray  # [Q], numbered from 0
    weights: np.ndarray  # [Q], which add up to 1
    ours: np.ndarray  # [seeds,Q], from 0 to 1
    theirs: np.ndarray


def can_pair(arms: Sequence[Arm], task: str) -> bool:
    """Whether all answered the same questions, each with a score of its own."""
    every = [result.tasks[task].answers for arm in arms for result in arm.results]
    references = [{key: answer.reference for key, answer in answers.items()} for answers in every]
    is_scored = all(answer.score is not None for answers in every for answer in answers.values())
    return bool(every[0]) and is_scored and all(own == references[0] for own in references)


def paired(arm: Arm, baseline: Arm, tasks: Sequence[str]) -> Paired | None:
    tasks = [task for task in tasks if can_pair([arm, baseline], task)]
    if not tasks:
        return None
    keys = [(task, key) for task in tasks for key in sorted(arm.results[0].tasks[task].answers)]
    answers = [[result.tasks[task].answers[key] for task, key in keys] for result in [*arm.results, *baseline.results]]
    # A row's turns stay together, and so do rows that any of the results knows to share a picture.
    links: list[list[Hashable]] = [[(task, row)] for task, (row, _) in keys]
    for own in answers:
        for link, answer in zip(links, own, strict=True):
            link.extend(answer.hashes)
    scores = np.array([[answer.score for answer in own] for own in answers], float)
    ours, theirs = np.split(scores, [len(arm.results)])
    return Paired(tasks, pictures_of(links), weights_of([task for task, _ in keys]), ours, theirs)


def seed_noise(samples: Sequence[np.ndarray]) -> np.ndarray:
    """Each arm's score by seed → [DRAWS] errors of the difference of their means, by Welch's t."""
    variances = np.array([scores.var(ddof=1) / len(scores) for scores in samples])
    if variances.sum() < 1e-12:
        return np.zeros(DRAWS)
    freedom = variances.sum() ** 2 / (variances**2 / [len(scores) - 1 for scores in samples]).sum()
    return np.random.default_rng(1).standard_t(freedom, DRAWS) * variances.sum() ** 0.5


def difference(arm: Arm, baseline: Arm, tasks: Sequence[str], rivals: int = 1) -> Difference | None:
    """In points, as the mean over the tasks that can be paired. The intervals of `rivals` such calls hold together."""
    pair = paired(arm, baseline, tasks)
    if not pair:
        return None
    tail = TAIL / rivals
    gains = 100 * (pair.ours.mean(0) - pair.theirs.mean(0))
    draws = mean_draws(pair.pictures, pair.weights, gains, (-100, 100), DRAWS)
    by_seed = [100 * scores @ pair.weights for scores in (pair.ours, pair.theirs)]
    with_seeds = None
    if min(map(len, by_seed)) > 1:
        with_seeds = interval((draws + seed_noise(by_seed)).clip(-100, 100), tail)
    low, high = with_seeds or interval(draws, tail)
    found: Difference = {
        "points": round(float(gains @ pair.weights), 10),
        "over_questions": interval(draws, tail),
        "with_seeds": with_seeds,
        "verdict": "better" if low > 0 else "worse" if high < 0 else NO_DIFFERENCE,
        "tasks": pair.tasks,
        "pictures": int(pair.pictures.max()) + 1,
    }
    unalike = scored_unalike([*arm.results, *baseline.results])
    reason = unalike or too_few(pair.pictures, pair.weights, rivals=rivals)
    if reason:
        found["verdict"] = NOT_COMPARABLE if unalike else TOO_FEW
        found["reason"] = reason
    return found


def pareto_front(points: dict[str, tuple[float, float]]) -> list[str]:
    """Of (cost, score) by name: those that no other matches in both and beats in one."""
    return [
        name
        for name, (cost, score) in points.items()
        if not any(other != (cost, score) and other[0] <= cost and other[1] >= score for other in points.values())
    ]
