"""A retrofit beside the stock model and beside smaller pictures, and which of them to use."""

import math
import shlex
from statistics import mean

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.estimates.equal_tokens import Changes, Smaller, in_words
from vlm_merger.reports.arms import Arm, by_arms, caveats_of
from vlm_merger.reports.compare import summarise, unreadable_note
from vlm_merger.reports.results import leave_out_unreadable
from vlm_merger.reports.statistics import difference
from vlm_merger.reports.summary import TOO_FEW, Comparison
from vlm_merger.reports.tables import shown, span

ENOUGH = 0.9  # of the stock score; below it, the verdict also names the loss
RIVALS = 3  # the most ways of saving without training. A verdict allows for the choice of the best
SEARCHED = "best setting without training"
UNHEALED = "skipping, not healed"


def rivals(smaller: Smaller, student: ModelSource, tokens: float) -> dict[str, Changes]:
    """Shrunk pictures have exactly the retrofit's tokens. A cap, which any server can set, has at most as many."""
    ratio = student.config.block_size / smaller.source.config.block_size
    found = {"smaller pictures, capped": smaller.capped(tokens)}
    if not (smaller.source.shapes.tiled and smaller.source.preprocessing.elastic_sizes):
        found["smaller pictures, shrunk"] = {"shrink": student.pixels.resolution.shrink * ratio}
    return {name: changes for name, changes in found.items() if changes}


def rivals_in_flops(smaller: Smaller, share: float) -> dict[str, Changes]:
    """Skipping saves more patches than tokens. So its rivals get its `share` of the stock FLOPs, and not its tokens."""
    share = min(share, 1)
    found = {"smaller pictures, capped": smaller.capped(share * smaller.tokens())}
    if not (smaller.source.shapes.tiled and smaller.source.preprocessing.elastic_sizes):
        found["smaller pictures, shrunk"] = {"shrink": min(8, round(smaller.resolution.shrink / math.sqrt(share), 2))}
    return {name: changes for name, changes in found.items() if changes}


def judge(arms: list[Arm], ways: dict[str, Changes], student: ModelSource, metric: str) -> Comparison:
    """`arms` are the stock model, the retrofit, those of `ways`, and perhaps UNHEALED."""
    left_out = leave_out_unreadable([arm.results[0] for arm in arms])
    summary = summarise(arms, metric, "stock")
    # That the arms differ in pixels and in training is the point here, and no warning.
    summary["warnings"] = by_arms({arm.name: caveats_of(arm.facts) for arm in arms}) + unreadable_note(left_out)
    if not student.history[-1]["settings"]["teacher"]:
        summary["warnings"].append(
            "The retrofit learned your answers, and the other arms did not. Part of its score is that tuning."
        )
    summary["verdict"] = verdict([arm for arm in arms if arm.name != UNHEALED], summary["tasks"], ways, student.name)
    if arms[-1].name == UNHEALED:
        summary["verdict"] += worth_healing(arms[1], arms[-1], summary["tasks"])
    return summary


def worth_healing(healed: Arm, unhealed: Arm, tasks: list[str]) -> list[str]:
    gain = difference(healed, unhealed, tasks, 1)
    if not gain or gain["verdict"] == TOO_FEW:
        return []
    figures = f"Healing changed the score by {shown(gain['points'], '+.1f')} points ({span(gain['over_questions'])})"
    if gain["verdict"] == "better":
        return [f"{figures}, so it paid."]
    model, resolution = shlex.quote(unhealed.facts["model"]), unhealed.facts["resolution"]
    return [
        f"{figures}, so it is not shown to help. To skip repeats with the stock weights: vlm-merger assemble --vision "
        f"{model} --skip-repeats --boldness {resolution['boldness']} --max-pixels {resolution['max_pixels']} --out DIR"
    ]


def verdict(arms: list[Arm], tasks: list[str], ways: dict[str, Changes], export: str) -> list[str]:
    """The conclusion, and then its reasons. `arms` are the stock model, the retrofit, and then those of `ways`."""

    def score(arm: Arm) -> float:
        return mean(arm.scores(tasks))

    def account(subject: str, arm: Arm) -> str:
        share = (arm.prefill_ms or 0) / (full.prefill_ms or math.inf)
        time = f", in {share:.0%} of its time to the first token" if share else ""
        return (
            f"{subject} {score(arm) / score(full):.0%} of the stock model's score from {arm.visual_tokens:,.0f} of "
            f"its {full.visual_tokens:,.0f} tokens{time}."
        )

    full, ours, *others = arms
    place = f"The retrofit is in {export}."
    against_stock = difference(ours, full, tasks, RIVALS)
    if against_stock and against_stock["verdict"] == TOO_FEW:
        return ["Too few to tell.", f"Nothing is recommended, since {against_stock['reason']}", place]
    if not score(full):
        return ["This shows nothing.", "The stock model scores 0. Look at its answers, or try another --metric."]
    reasons = [account("The retrofit keeps", ours)]
    leads = []
    for rival in sorted(others, key=score, reverse=True):
        lead = difference(ours, rival, tasks, max(RIVALS, len(others)))
        if lead:
            leads.append((rival, lead))
    if not leads:
        return ["No smaller picture has as few tokens, so there is no rival.", *reasons, place]
    # A rival that is shown to lead decides. Otherwise the retrofit must be shown to lead every one.
    rival, lead = min(leads, key=lambda found: {"worse": 0, "better": 2}.get(found[1]["verdict"], 1))
    shown_to_be = {"better": "", "worse": ", so it is behind"}.get(lead["verdict"], ", which shows no difference")
    reasons += [
        account(f"{in_words(ways[SEARCHED])} keeps" if rival.name == SEARCHED else "Smaller pictures keep", rival),
        f"Against that the retrofit has {shown(lead['points'], '+.1f')} points (95% interval, allowing for the choice "
        f"of rival: {span(lead['over_questions'])}){shown_to_be}.",
    ]
    kept = max(score(ours), score(rival)) / score(full)
    if kept < ENOUGH:
        reasons.append(f"This budget costs {1 - kept:.0%} of the score. If that is too much, keep more tokens.")
    if lead["verdict"] == "better":
        return ["The retrofit beats smaller pictures.", *reasons, f"The model is in {export}."]
    if lead["verdict"] == "worse" and rival.name == SEARCHED:
        return ["A setting that needs no training is better.", *reasons, "`vlm-merger sweep` exports such settings."]
    if lead["verdict"] == "worse":
        return ["Just make your pictures smaller.", *reasons, how_to(ways[rival.name], rival)]
    return ["No difference shown.", *reasons, "Either may be ahead. More held-out pictures narrow the interval.", place]


def how_to(way: Changes, arm: Arm) -> str:
    if "shrink" not in way:
        return f"Set {in_words(way)}."
    model, resolution = shlex.quote(arm.facts["model"]), arm.facts["resolution"]
    return (
        f"To have that model: vlm-merger assemble --vision {model} --merger mlp --size {arm.facts['size']} --inherit "
        f"--max-pixels {resolution['max_pixels']} --shrink {resolution['shrink']:g} --out DIR"
    )
