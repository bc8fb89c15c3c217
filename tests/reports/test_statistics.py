import numpy as np
import pytest

from tests.reports.simulation import DESIGNS, arm, rate
from vlm_merger.evaluation.statistics import pictures_of
from vlm_merger.reports import statistics
from vlm_merger.reports.statistics import difference, pareto_front
from vlm_merger.reports.summary import NO_DIFFERENCE, TOO_FEW


def test_pairing_shows_what_the_totals_cannot():
    baseline = np.arange(1000) < 500
    found = difference(arm(np.arange(1000) < 520), arm(baseline), ["task"])
    assert found["points"] == pytest.approx(2) and found["verdict"] == "better"
    assert found["over_questions"] == pytest.approx([1.1, 3.1], abs=0.15)
    assert difference(arm(baseline), arm(np.arange(1000) < 520), ["task"])["verdict"] == "worse"
    assert difference(arm(np.arange(1000) >= 480), arm(baseline), ["task"])["verdict"] == NO_DIFFERENCE


@pytest.mark.parametrize(
    "ours, theirs, verdict",
    [
        (arm([1, 0] * 20), arm([1, 0] * 20), NO_DIFFERENCE),
        (arm([1] * 5), arm([0] * 5), TOO_FEW),
        (arm([1] * 6), arm([0] * 6), "better"),
        (arm([1] * 40, sizes=[10] * 4), arm([0] * 40, sizes=[10] * 4), TOO_FEW),
        (arm([1] * 60, sizes=[50] + [1] * 10), arm([0] * 60, sizes=[50] + [1] * 10), TOO_FEW),
        (arm(*(np.arange(500) < n for n in (200, 300, 400))), arm(*[np.arange(500) < 250] * 3), NO_DIFFERENCE),
    ],
    ids=["equal", "five rows", "six rows", "four pictures", "one picture outweighs ten", "seeds that disagree"],
)
def test_a_verdict_needs_evidence_and_no_interval_is_empty(ours, theirs, verdict):
    found = difference(ours, theirs, ["task"])
    assert found["verdict"] == verdict and found["over_questions"][1] - found["over_questions"][0] > 4


def test_rows_are_linked_through_any_picture_that_they_share():
    assert pictures_of([["a", "b"], ["c"], ["d", "b"], ["d"], ["e"]]).tolist() == [0, 1, 0, 0, 2]


@pytest.mark.parametrize("design", DESIGNS)
def test_equal_arms_are_called_different_in_at_most_5_percent(design, monkeypatch):
    monkeypatch.setattr(statistics, "DRAWS", 500)
    assert rate(DESIGNS[design], gain=0, trials=120) <= 0.05


@pytest.mark.parametrize("design", ["200 pictures", "100 pictures, continuous scores", "retrofit against two rivals"])
def test_a_true_difference_is_found(design, monkeypatch):
    monkeypatch.setattr(statistics, "DRAWS", 500)
    assert rate(DESIGNS[design], gain=0.2, trials=30) >= 0.7


def test_the_pareto_front():
    points = {"cheap": (1, 10), "twin": (1, 10), "beaten": (1, 9), "dear": (3, 20), "no better": (4, 20)}
    assert pareto_front(points) == ["cheap", "twin", "dear"]
