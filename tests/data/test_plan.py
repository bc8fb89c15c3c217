import random

import pytest

from vlm_merger.data.plan import Plan, spread_step


@pytest.mark.parametrize("window", [0, 3])
@pytest.mark.parametrize("rows, batch_size", [(100, 8), (96, 32), (3, 8), (50, 7)])
def test_each_epoch_holds_each_row_once(rows, batch_size, window):
    plan = Plan(rows, batch_size, seed=1, window=window, group=4)
    steps = [plan.rows_of(step) for step in range(2 * plan.steps_per_epoch)]
    epochs = [[row for step in half for row in step] for half in (steps[: len(steps) // 2], steps[len(steps) // 2 :])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(rows)) and (rows < 10 or epochs[0] != epochs[1])
    assert [Plan(rows, batch_size, 1, window, 4).rows_of(step) for step in range(len(steps))] == steps  # from any start


def test_the_order_is_the_one_that_stored_runs_rely_on():
    assert Plan(10, 4, seed=0).rows_of(1) == [1, 0, 2, 8]


def test_a_step_is_spread_whole_and_within_the_limit():
    rng = random.Random(0)
    for _ in range(300):
        tokens, ranks = [rng.randint(1, 130) for _ in range(rng.randint(0, 40))], rng.randint(1, 9)
        spread = spread_step([n * rng.uniform(1, 3) for n in tokens], tokens, ranks, 100)
        packs = [pack for rank in spread for pack in rank]
        assert sorted(item for pack in packs for item in pack) == list(range(len(tokens)))
        assert len(spread) == ranks and len({len(rank) for rank in spread}) == 1 and spread[0]
        assert all(len(pack) == 1 or sum(tokens[item] for item in pack) <= 100 for pack in packs)


def test_a_window_keeps_sixteen_ranks_busy():
    rng = random.Random(0)
    costs = [rng.uniform(8, 14) if rng.random() < 0.1 else rng.lognormvariate(-0.5, 0.6) for _ in range(64 * 64)]

    def busy(window):
        plan, slowest = Plan(len(costs), 64, 0, window, 16, costs.__getitem__), 0
        for step in range(plan.steps_per_epoch):
            found = [costs[row] for row in plan.rows_of(step)]
            slowest += max(sum(found[item] for item in rank[0]) for rank in spread_step(found, [1] * 64, 16, 100))
        return sum(costs) / 16 / slowest

    assert busy(0) < 0.7 and busy(32) > 0.95
