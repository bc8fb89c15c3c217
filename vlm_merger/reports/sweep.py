"""A sweep as tables, as advice and as a chart."""

from pathlib import Path

from vlm_merger.estimates.equal_tokens import in_words
from vlm_merger.reports.charts import COSTS, MARKERS, short, style
from vlm_merger.reports.curves import SweepResult
from vlm_merger.reports.drawing import figure, save
from vlm_merger.reports.summary import Curve
from vlm_merger.reports.tables import Table, shown


def table(curve: Curve, result: SweepResult) -> Table:
    rows = [
        [
            in_words(point["settings"]),
            shown(point["visual_tokens"], ",.0f"),
            shown(point["prefill_ms"], ",.0f"),
            shown(point["score"]),
            shown(point["kl"], ".3f"),
            shown(point["share"], ".0%"),
            " to ".join(shown(end, ".0%") for end in point["share_interval"] or []),
        ]
        for point in curve["points"]
    ]
    header = ["pictures", "tokens", "first token, ms", score_name(result), "KL", "kept", "95% interval"]
    whole = Table(curve["model"], advice(curve, result["keep"]), header, rows)
    return whole if result["agreement"] else whole.without("KL")


def score_name(result: SweepResult) -> str:
    return "agreement" if result["agreement"] else "score"


def advice(curve: Curve, keep: float) -> str:
    full, place = curve["points"][0], curve["smallest"]
    if "too_few" in curve:
        return f"Too few to tell: {curve['too_few']}"
    if place is None:
        return "It scores 0 at the full size, so the sweep shows nothing. Look at its answers, or try another --metric."
    if len(curve["points"]) == 1:
        return "No setting gives these pictures fewer tokens within the budgets tried."
    kept, undecided = f"{100 * keep:g}% of the score", ""
    for following in curve["points"][place + 1 : place + 2]:
        if (following["share_interval"] or [0, 0])[1] >= keep:
            undecided = f"Whether {following['visual_tokens']:,.0f} tokens keep {kept} is open: more pictures may tell."
    if not place:
        return undecided or f"The first step down keeps less than {kept}. Keep the full size."
    point = curve["points"][place]
    return (
        f"The smallest budget that is shown to keep {kept} is {point['visual_tokens']:,.0f} of "
        f"{full['visual_tokens']:,.0f} tokens: {in_words(point['settings'])}. {undecided}"
    ).strip()


def draw(result: SweepResult, path: Path) -> None:
    with figure(9.6, 4.2) as drawn:
        panels = drawn.subplots(1, 2, sharey=True)
        for axes, cost in zip(panels, COSTS, strict=True):
            for place, curve in enumerate(result["curves"]):
                points, full = curve["points"], curve["points"][0]["score"]
                xs, ys = [point[cost] or 0 for point in points], [point["score"] for point in points]
                marker = MARKERS[place % len(MARKERS)]
                axes.plot(xs, ys, marker + "-", ms=5, label=short(curve["model"]), **style(place))
                for x, point in zip(xs, points, strict=True):
                    if ends := point["share_interval"]:
                        axes.vlines(x, full * ends[0], min(100, full * ends[1]), alpha=0.4, **style(place))
                axes.axhline(result["keep"] * full, linestyle=":", linewidth=1, **style(place))
                if (best := curve["smallest"]) is not None:
                    axes.plot(xs[best], ys[best], "o", ms=14, mfc="none", **style(place))
            axes.set(xlabel=COSTS[cost], xlim=(0, None))
            axes.grid()
        panels[0].set(ylabel=f"{score_name(result)} ({result['metric']})", ylim=(0, None))
        panels[1].set_xlabel("time to the first token, ViT included, ms")
        title = f"A ring marks the smallest pictures that are shown to keep {100 * result['keep']:g}% of the score"
        is_open = all("too_few" in curve for curve in result["curves"])
        drawn.suptitle("Too few pictures to tell how small they can be" if is_open else title, size=10)
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        save(drawn, path)
