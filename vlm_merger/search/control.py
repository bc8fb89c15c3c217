"""The best setting without training at a given cost, which a trained model has to beat."""

from vlm_merger.data.store import Store
from vlm_merger.estimates.equal_tokens import Changes
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.scoring import Protocol
from vlm_merger.search.asking import Asker
from vlm_merger.search.candidates import Candidate, candidates_of
from vlm_merger.search.choosing import rounds
from vlm_merger.search.groups import Split, split_of
from vlm_merger.search.trials import Goal, Trials
from vlm_merger.support.reuse import Kept

ROWS = 32
SLACK = 1.02  # of the cost, since the two are counted on other rows


def best_within(
    share: float, goal: Goal, stock: Answerer, store: Store, metric: str, protocol: Protocol, kept: Kept
) -> Changes | None:
    """`share` is of the stock model's FLOPs or tokens. The worse half of the candidates leaves after each round."""
    split = split_of([store], [stock.source], ROWS, "picture", kept)
    asker = Asker(kept, protocol.batch_size)
    trials = Trials(stock, Split(split.groups, [], split.unit, []), asker, metric, protocol, goal)
    workload = Workload.of(row.sample.media for row in split.rows)
    trials.full, *others = candidates_of(0, stock, workload, [item.question for item in trials.timed], kept)
    fitting = [candidate for candidate in others if trials.least_cost(candidate) <= SLACK * share]
    left = [own for own in fitting if not any(own.sees_no_more_than(other) for other in fitting if other is not own)]

    def score(candidate: Candidate, groups: int) -> float:
        scores = trials.choosing_scores(candidate, groups)
        return scores.ours @ scores.questions

    for groups in rounds(len(split.groups)):
        if len(left) > 1:
            scores = {candidate: (score(candidate, groups), trials.least_cost(candidate)) for candidate in left}
            left = sorted(left, key=scores.__getitem__, reverse=True)[: (len(left) + 1) // 2]
    asker.hold(None)
    return left[0].changes if left else None
