"""What sweep.json holds, and the same in words and in a table. Shares are of the full model's figure."""

from typing import Any, TypedDict

from vlm_merger.estimates.equal_tokens import in_words
from vlm_merger.reports.summary import Curve
from vlm_merger.reports.tables import shown, span
from vlm_merger.support.tables import Table

LM_MATTERS = 0.4  # of the FLOPs. Larger blocks save only in the LM
WORTH_STATING = 0.5  # the least lower bound that says something


class Kept(TypedDict):
    groups: int  # the pictures or sources that it was asked about
    score: float  # these two are from 0 to 100
    full_score: float
    share: float | None  # unless the full model scores 0
    interval: list[float] | None


class Tried(TypedDict):
    model: str
    settings: dict[str, Any]  # the fields of Resolution that differ from that model's own
    stock: bool  # whether it runs without code of ours
    fate: str
    speed_up: float  # to the first token
    flops: float  # a share
    tokens: float  # likewise
    choosing: Kept | None
    confirming: Kept | None


class Full(TypedDict):
    seconds: float  # to the first token
    flops: float
    visual_tokens: float
    lm_share: float  # of its FLOPs
    self_agreement: float | None  # from 0 to 100, after a harmless change
    blind: float | None  # the share that is kept with other rows' media


class Usage(TypedDict):
    """How to give a stock setting to the user's own model."""

    transformers: str
    vllm: str | None


class Changed(TypedDict):
    row: str
    question: str
    label: str | None
    full_answer: str
    answer: str


class SweepResult(TypedDict):
    format_version: int
    inputs: str
    finished: bool
    verdict: list[str]  # the conclusion, and then the rest
    settings: dict[str, Any] | None  # these two are the winner's
    speed_up: float | None
    model: str
    keep: float
    minimise: str
    metric: str
    machine: str
    unit: str  # by which the rows were split
    too_few: str | None
    full: Full | None
    tried: list[Tried]  # from the slowest
    winner: int | None  # these three are places in `tried`
    best_stock: int | None
    finalist: int | None  # the winner, or else the one that came nearest
    usage: Usage | None
    changed: list[Changed]  # by the finalist
    passes: float  # the search's cost, in passes of the full model over the rows
    warnings: list[str]
    curves: list[Curve]


def name_of(tried: Tried, result: SweepResult) -> str:
    settings = in_words(tried["settings"])
    return settings if tried["model"] == result["model"] else f"{tried['model']}, {settings}"


def seconds(value: float) -> str:
    return f"{value:.1f} s" if value >= 1 else f"{1000 * value:.0f} ms"


def percent_below(share: float) -> str:
    """A bound is never rounded up."""
    return f"{int(1000 * share) / 10:g}%"


def measure_of(result: SweepResult) -> str:
    return "agreement" if result["metric"] == "agreement" else "score"


def account(tried: Tried, result: SweepResult) -> str:
    kept = tried["confirming"]
    assert kept and kept["interval"]
    tokens = f", from {tried['tokens']:.0%} of the visual tokens" if result["minimise"] == "tokens" else ""
    return (
        f"{name_of(tried, result)} gives the first token {tried['speed_up']:.1f}× sooner{tokens}, and keeps "
        f"{kept['share']:.0%} of the {measure_of(result)} (at least {percent_below(kept['interval'][0])}, at 95% "
        f"confidence, on {kept['groups']:,} {result['unit']}s that the search never saw)"
    )


def conclusion(result: SweepResult) -> list[str]:
    aim = f"{100 * result['keep']:g}% of the {measure_of(result)}"
    machine = f"The machine: {result['machine']}."
    if not result["finished"]:
        return ["Stopped before the end, so nothing is exported. The same command goes on.", machine]
    if result["winner"] is not None:
        return [f"{account(result['tried'][result['winner']], result)}, on {result['machine']}."]

    choosing = [tried["choosing"] for tried in result["tried"] if tried["choosing"]]
    if result["too_few"]:
        sentences = ["Too few to tell, so nothing is exported.", result["too_few"]]
    elif choosing and not any(kept["full_score"] for kept in choosing):
        sentences = ["This shows nothing, as the full model scores 0.", "Look at its answers, or try another --metric."]
    else:
        sentences = [f"Nothing cheaper was shown to keep {aim}, so nothing is exported."]
    nearest = None if result["finalist"] is None else result["tried"][result["finalist"]]
    kept = nearest["confirming"] if nearest else None
    if nearest and kept and kept["interval"] and kept["interval"][0] >= WORTH_STATING:
        sentences.append(f"What is shown: {account(nearest, result)}.")
        if not result["too_few"] and kept["interval"][0] < result["keep"] <= (kept["share"] or 0):
            sentences.append(f"More {result['unit']}s may confirm it.")
    return [*sentences, machine]


def about_the_code(result: SweepResult) -> list[str]:
    """What the winner needs, and what that gains."""
    if result["winner"] is None:
        return []
    winner = result["tried"][result["winner"]]
    if winner["stock"]:
        return ["The export is a stock checkpoint, with no code of ours."]
    needs = "The export carries code of ours, and loads with trust_remote_code=True. vLLM needs our plugin for it."
    if result["best_stock"] is None:
        return [f"{needs} No stock setting was shown to keep enough."]
    stock = result["tried"][result["best_stock"]]
    gain = (
        winner["speed_up"] / stock["speed_up"] if result["minimise"] == "time" else stock["tokens"] / winner["tokens"]
    )
    return [needs, f"Without that code, {account(stock, result)}. So the code gains a further {gain:.1f}×."]


def about_a_retrofit(result: SweepResult, full: Full) -> str:
    if result["minimise"] == "tokens":
        return "A retrofit is worth trying for still fewer tokens. Give its export to this command as a second model."
    if full["lm_share"] >= LM_MATTERS:
        return (
            f"A retrofit with larger blocks is worth trying, since the LM has {full['lm_share']:.0%} of the FLOPs. "
            "Give its export to this command as a second model."
        )
    return f"A retrofit with larger blocks would save little time: the LM has {full['lm_share']:.0%} of the FLOPs."


def verdict(result: SweepResult) -> list[str]:
    sentences, full = conclusion(result) + about_the_code(result), result["full"]
    if full and full["self_agreement"] is not None:
        sentences.append(
            "After a harmless change to its pictures, the full model agrees with itself at "
            f"{full['self_agreement']:.0f} of 100. That counts as keeping it all."
        )
    if full and result["finished"]:
        sentences.append(about_a_retrofit(result, full))
    return sentences


def table(result: SweepResult) -> Table:
    note = (
        f"A finalist's figures are from the {result['unit']}s that the search never saw, and the others' from those "
        f"that chose. The search cost about {result['passes']:.1f} passes of the full model."
    )
    full, tried = result["full"], result["tried"]
    if full:
        note = (
            f"The full model takes {seconds(full['seconds'])}, {full['flops'] / 1e12:.3g} TFLOPs and "
            f"{full['visual_tokens']:,.0f} visual tokens. {note}"
        )
    kept = [own["confirming"] or own["choosing"] for own in tried]
    found = Table("Everything that was tried", note)
    found.add("setting", (f"{number}. {name_of(own, result)}" for number, own in enumerate(tried, 1)))
    found.add("sooner", (f"{own['speed_up']:.1f}×" for own in tried))
    found.add("FLOPs", (f"{own['flops']:.0%}" for own in tried))
    found.add("tokens", (f"{own['tokens']:.0%}" for own in tried))
    found.add("kept", (shown(own["share"], ".0%") if own else "" for own in kept))
    found.add("95% interval", (span(own["interval"], ".0%") if own else "" for own in kept))
    found.add(f"{result['unit']}s", (f"{own['groups']:,}" if own else "" for own in kept))
    found.add("", (own["fate"] + ("" if own["stock"] else ", with code") for own in tried))
    return found
