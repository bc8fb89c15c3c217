import numpy as np
import pytest

from tests.search.simulation import CANDIDATES, DESIGNS, KEEP, Design, Simulated, just_short, outcomes, swept
from vlm_merger.search.choosing import Fate, Scores, Search


@pytest.mark.parametrize("scores", ["same", "labels"])
def test_few_promises_are_false_where_all_would_be(scores):
    assert outcomes(Design(200, just_short, scores), trials=100)["false"] <= 0.05


def test_confirming_on_the_rows_that_chose_would_fail_that(monkeypatch):
    monkeypatch.setattr(Simulated, "confirming_scores", lambda self, own: self.choosing_scores(own, 20).repeated(80))
    assert outcomes(Design(100, just_short), trials=20)["false"] > 0.5


def test_it_finds_most_of_a_real_saving_in_about_one_pass():
    found = outcomes(DESIGNS["500 pictures with labels, no loss down to a third"], trials=20)
    assert found["promises"] >= 0.8 and found["speed-up"] > 2.5 and found["passes"] < 1.2


def test_a_clear_edge_is_found_without_trying_most_settings():
    search = swept(Design(100, lambda cost: float(cost >= 0.2)), seed=0)
    winner, stock = sorted(search.confirmed, key=lambda candidate: candidate.flops)
    assert (winner.flops, winner.is_stock, stock.flops, stock.is_stock) == (pytest.approx(0.21), False, 0.25, True)
    assert len(search.findings) < len(CANDIDATES) / 2
    dropped = [candidate for candidate, found in search.findings.items() if found.fate == Fate.DROPPED]
    assert dropped and {search.measures.asked[candidate] for candidate in dropped} == {4}


def test_a_setting_that_saves_flops_and_no_time_is_not_asked():
    models = Simulated(Design(100, lambda cost: 1.0), seed=0)
    models.cost = lambda candidate: candidate.flops if candidate.is_stock else 1.2
    search = Search(models, 20, 80, KEEP)
    search.run(CANDIDATES)
    assert [candidate.flops for candidate in search.confirmed] == [0.05]
    slow = [candidate for candidate, found in search.findings.items() if found.fate == Fate.SLOW]
    assert slow and all(candidate.is_stock for candidate in models.asked)


def test_a_lucky_choice_falls_back_on_a_safer_one():
    models = Simulated(Design(100, lambda cost: float(cost >= 0.3)), seed=0)
    lucky = next(candidate for candidate in CANDIDATES if candidate.flops == 0.25)
    models.drawn[lucky] = 1.0 * (np.arange(100) < 20)
    search = Search(models, 20, 80, KEEP)
    search.run(CANDIDATES)
    assert search.findings[lucky].fate == Fate.UNCONFIRMED
    assert search.confirmed and all(candidate.flops > 0.3 for candidate in search.confirmed)


def test_a_full_model_that_scores_nothing_confirms_nothing():
    models = Simulated(Design(100, lambda cost: 1.0), seed=0)
    models.full[:] = 0
    search = Search(models, 20, 80, KEEP)
    search.run(CANDIDATES)
    assert search.findings and not search.confirmed


def test_a_group_weighs_as_its_questions():
    assert Scores(np.array([1.0, 0]), np.ones(2), np.array([3.0, 1])).share == 0.75
