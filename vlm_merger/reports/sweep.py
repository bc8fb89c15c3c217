"""A sweep as tables, as advice and as a chart."""

from pathlib import Path

from vlm_merger.estimates.equal_tokens import in_words
from vlm_merger.reports.curves import SweepResult
from vlm_merger.reports.drawing import colour, figure, marker, save, short
from vlm_merger.reports.summary import Curve
from vlm_merger.reports.tables import shown, span
from vlm_merger.support.tables import Table


def table(curve: Curve, result: SweepResult) -> Table:
    points = curve["points"]
    table = Table(curve["model"], advice(curve, result["keep"]))
    table.add("pictures", (in_words(point["settings"]) for point in points))
    table.add("tokens", (shown(point["visual_tokens"], ",.0f") for point in points))
    table.add("first token, ms", (shown(point["prefill_ms"], ",.0f") for point in points))
    table.add(score_name(result), (shown(point["score"]) for point in points))
    if result["agreement"]:
        table.add("KL", (shown(point["kl"], ".3f") for point in points))
    table.add("kept", (shown(point["share"], ".0%") for point in points))
    table.add("95% interval", (span(point["share_interval"], ".0%") for point in points))
    return table


def score_name(result: SweepResult) -> str:
    return "agreement" if result["agreement"] else "score"


def advice(curve: Curve, keep: float) -> str:
    points, smallest = curve["points"], curve["smallest"]
    if "too_few" in curve:
        return f"Too few to tell: {curve['too_few']}"
    if smallest is None:
        return "It scores 0 at the full size, so the sweep shows nothing. Look at its answers, or try another --metric."
    if len(points) == 1:
        return "No setting gives these pictures fewer tokens within the budgets tried."
    kept = f"{100 * keep:g}% of the score"
    sentences = []
    if smallest:
        sentences.append(
            f"The smallest budget that is shown to keep {kept} is {points[smallest]['visual_tokens']:,.0f} of "
            f"{points[0]['visual_tokens']:,.0f} tokens: {in_words(points[smallest]['settings'])}."
        )
    if smallest + 1 < len(points):
        below = points[smallest + 1]
        if below["share_interval"] and below["share_interval"][1] >= keep:
            sentences.append(
                f"Whether {below['visual_tokens']:,.0f} tokens keep {kept} is open: more pictures may tell."
            )
    return " ".join(sentences) or f"The first step down keeps less than {kept}. Keep the full size."


def draw(result: SweepResult, path: Path) -> None:
    with figure(9.6, 4.2) as drawn:
        by_tokens, by_time = drawn.subplots(1, 2, sharey=True)
        for number, curve in enumerate(result["curves"]):
            points, color = curve["points"], colour(number)
            ys = [point["score"] for point in points]
            tokens = [point["visual_tokens"] for point in points]
            times = [point["prefill_ms"] or 0 for point in points]
            for axes, xs in [(by_tokens, tokens), (by_time, times)]:
                axes.plot(xs, ys, marker=marker(number), ms=5, label=short(curve["model"]), color=color)
                for x, point in zip(xs, points, strict=True):
                    if point["share_interval"]:
                        low, high = point["share_interval"]
                        axes.vlines(x, ys[0] * low, min(100, ys[0] * high), alpha=0.4, color=color)
                axes.axhline(result["keep"] * ys[0], linestyle=":", linewidth=1, color=color)
                if curve["smallest"] is not None:
                    axes.plot(xs[curve["smallest"]], ys[curve["smallest"]], "o", ms=14, mfc="none", color=color)
                axes.grid(True)
        by_tokens.set(xlabel="visual tokens a question", ylabel=f"{score_name(result)} ({result['metric']})")
        by_tokens.set(xlim=(0, None), ylim=(0, None))
        by_time.set(xlabel="time to the first token, ViT included, ms", xlim=(0, None))
        kept = f"{100 * result['keep']:g}% of the score"
        title = f"A ring marks the smallest pictures that are shown to keep {kept} (the dotted line)"
        if all("too_few" in curve for curve in result["curves"]):
            title = "Too few pictures to tell how small they can be"
        drawn.suptitle(title, size=10)
        drawn.legend(*by_tokens.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    save(drawn, path)
