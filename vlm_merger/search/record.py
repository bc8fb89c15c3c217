"""What a search has found so far, as the record that is stored and shown. Nothing here asks a model."""

from statistics import mean
from typing import Any

from vlm_merger.reports.sweep import Changed, Full, Kept, Tried
from vlm_merger.search.candidates import Candidate
from vlm_merger.search.choosing import Finding, Scores, Search
from vlm_merger.search.trials import Item, Trials

CHANGED_ROWS = 8


def kept_of(scores: Scores | None) -> Kept | None:
    if not scores or not len(scores.questions):
        return None
    weights = 100 * scores.questions / scores.questions.sum()
    return Kept(
        groups=len(weights),
        score=float(scores.ours @ weights),
        full_score=float(scores.full @ weights),
        share=scores.share,
        interval=None if scores.share is None else scores.bounds(),
    )


def tried_of(candidate: Candidate, finding: Finding, trials: Trials, caps: dict[str, Any]) -> Tried:
    return Tried(
        model=candidate.answerer.source.name,
        settings=caps | candidate.changes,
        stock=candidate.is_stock,
        fate=str(finding.fate),
        speed_up=1 / trials.share_of_time(candidate),
        flops=candidate.flops / trials.full.flops,
        tokens=candidate.tokens / trials.full.tokens,
        choosing=kept_of(finding.choosing),
        confirming=kept_of(finding.confirming),
    )


def full_of(trials: Trials, blind: float | None) -> Full:
    full = trials.full
    lm = full.answerer.source.shapes.flops([], round(full.tokens), logits=1).forward
    return Full(
        seconds=mean(trials.times[trials.model].values()),
        flops=full.flops,
        visual_tokens=full.tokens,
        lm_share=lm / full.flops,
        self_agreement=100 * mean(trials.self_agreement) if trials.self_agreement else None,
        blind=blind,
    )


def final_cost(candidate: Candidate, trials: Trials) -> float:
    return trials.share_of_time(candidate) if trials.goal == "time" else trials.least_cost(candidate)


def winners(search: Search, trials: Trials) -> list[Candidate]:
    """The confirmed ones, cheapest first, unless the further timing has taken their gain away."""
    costs = {candidate: final_cost(candidate, trials) for candidate in search.confirmed}
    return sorted((candidate for candidate, cost in costs.items() if cost < 1), key=costs.__getitem__)


def nearest(search: Search) -> Candidate | None:
    """Of those that were put to the confirmation, the one with the highest lower bound."""
    scored = {candidate: kept_of(finding.confirming) for candidate, finding in search.findings.items()}
    bounds = {candidate: kept["interval"][0] for candidate, kept in scored.items() if kept and kept["interval"]}
    return max(bounds, key=bounds.__getitem__, default=None)


def most_changed(candidate: Candidate, trials: Trials) -> list[Item]:
    """By what they lost against the full model's own answer."""

    def loss(item: Item) -> float:
        return trials.score(item, item.full_answer) - trials.score(item, trials.answers[candidate][item])

    worse = [item for item in trials.answers[candidate] if loss(item) > 0]
    return sorted(worse, key=loss, reverse=True)[:CHANGED_ROWS]


def changed_of(item: Item, answer: str) -> Changed:
    label = item.labels[0] if item.labels else None
    return Changed(row=item.row.name, question=item.text, label=label, full_answer=item.full_answer, answer=answer)


def passes_of(search: Search, trials: Trials) -> float:
    """Each question counts at the time to its first token."""
    questions = trials.full_questions
    for candidate in search.findings:
        asked = max(len(trials.answers[candidate]), len(trials.times[candidate.answerer]))
        questions += asked * trials.share_of_time(candidate)
    return questions / sum(group.questions for group in trials.split.groups)
