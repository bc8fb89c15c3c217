import numpy as np
import pytest

from vlm_merger.comparison import statistics
from vlm_merger.comparison.arms import Arm
from vlm_merger.comparison.results import Answer, Result, Task
from vlm_merger.comparison.statistics import NO_DIFFERENCE, difference, pareto_front, resampled_means


def arm(*seeds, turns=1):
    tasks = [{divmod(n, turns): Answer(float(s), "", "", "") for n, s in enumerate(scores)} for scores in seeds]
    return Arm("", [Result(None, {}, {"task": Task(0, answers)}) for answers in tasks])


def test_the_bootstrap_is_that_of_drawing_rows():
    random = np.random.default_rng(0)
    rows, values = random.integers(0, 40, 100), random.choice([-100.0, 0, 50, 100], 100)
    groups = [values[rows == row] for row in np.unique(rows)]
    plain = [
        np.concatenate([groups[n] for n in random.integers(0, len(groups), len(groups))]).mean() for _ in range(5000)
    ]
    quantiles = (np.percentile(draws, [2.5, 50, 97.5]) for draws in (resampled_means(rows, values, random), plain))
    np.testing.assert_allclose(*quantiles, atol=0.8)


def test_pairing_shows_what_the_totals_cannot():
    baseline = np.arange(1000) < 500
    found = difference(arm(np.arange(1000) < 520), arm(baseline), ["task"])
    assert found["points"] == pytest.approx(2) and found["verdict"] == "better"
    assert found["over_questions"] == pytest.approx([2 - 0.87, 2 + 0.87], abs=0.15)
    assert difference(arm(baseline), arm(np.arange(1000) < 520), ["task"])["verdict"] == "worse"
    assert difference(arm(np.arange(1000) >= 480), arm(baseline), ["task"])["verdict"] == NO_DIFFERENCE


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (arm([1, 0, 1]), arm([1, 0, 1])),
        (arm([1] * 5), arm([0] * 5)),
        (arm([1] * 40, turns=10), arm([0] * 40, turns=10)),
        (arm(*(np.arange(500) < n for n in (200, 300, 400))), arm(*[np.arange(500) < 250] * 3)),
    ],
    ids=["equal", "five rows", "four pictures", "seeds that disagree"],
)
def test_too_little_evidence_shows_no_difference(ours, theirs):
    assert difference(ours, theirs, ["task"])["verdict"] == NO_DIFFERENCE


def test_equal_arms_are_seldom_called_different(monkeypatch):
    """Their seeds differ in skill, which an interval over the questions alone mistakes for a difference."""
    monkeypatch.setattr(statistics, "DRAWS", 1000)
    random = np.random.default_rng(0)

    def trained():
        return arm(*(random.random(200) < random.normal(0.5, 0.08) for _ in range(3)))

    found = [difference(trained(), trained(), ["task"]) for _ in range(200)]
    assert np.mean([one["verdict"] != NO_DIFFERENCE for one in found]) <= 0.05
    assert np.mean([np.prod(one["over_questions"]) > 0 for one in found]) > 0.2


def test_the_pareto_front():
    points = {"cheap": (1, 10), "twin": (1, 10), "beaten": (1, 9), "dear": (3, 20), "no better": (4, 20)}
    assert pareto_front(points) == ["cheap", "twin", "dear"]
