"""A sweep's chart, and its report.html, which needs no other file."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from vlm_merger.data.media import data_url
from vlm_merger.reports import sweep
from vlm_merger.reports.drawing import colour, encoded, figure
from vlm_merger.reports.page import TEMPLATES, write_if_changed
from vlm_merger.reports.sweep import SweepResult
from vlm_merger.support.ownership import sealed

REPORT, CHART = "report.html", "sweep.png"
SAME_SPOT = 1.5  # percentage points, within which two numbers would overlap


def chart(result: SweepResult) -> Figure:
    """Each point has its number in the table."""
    by_time = result["minimise"] == "time"
    numbers: dict[tuple[float, float], list[str]] = {}
    with figure(8.4, 4.4) as drawn:
        axes = drawn.subplots()
        axes.plot(100, 100, "*", ms=12, color="#444", label="the full model")
        for place, tried in enumerate(result["tried"]):
            kept = tried["confirming"] or tried["choosing"]
            if not kept or kept["share"] is None:
                continue
            x, y = 100 / tried["speed_up"] if by_time else 100 * tried["tokens"], 100 * kept["share"]
            tint, label = (colour(0), "stock setting") if tried["stock"] else (colour(1), "with our code")
            if tried["confirming"] and kept["interval"]:
                axes.vlines(x, 100 * kept["interval"][0], y, color=tint, linewidth=1.2)
                axes.plot(x, 100 * kept["interval"][0], "_", ms=9, color=tint)
                axes.plot(x, y, "o", color=tint, label=f"{label}, on unseen rows,\nwith its lower bound")
            else:
                axes.plot(x, y, "o", color=tint, mfc="white", label=f"{label}, while choosing")
            if place == result["winner"]:
                axes.plot(x, y, "o", ms=16, mfc="none", color="#12692c", label="the winner")
            near = next((spot for spot in numbers if math.dist(spot, (x, y)) < SAME_SPOT), (x, y))
            numbers.setdefault(near, []).append(str(place + 1))
        for spot, own in numbers.items():
            axes.annotate(",".join(own), spot, xytext=(-6, 5), textcoords="offset points", size=8, ha="right")
        axes.axhline(100 * result["keep"], linestyle=":", color="#444", label=f"{100 * result['keep']:g}% kept")
        cost = "time to the first token" if by_time else "visual tokens"
        axes.set(xlabel=f"{cost}, % of the full model's", ylabel=f"{sweep.measure_of(result)}, % of the full model's")
        axes.set(xlim=(0, None), ymargin=0.08)
        axes.grid(True)
        legend = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        drawn.legend(legend.values(), legend.keys(), loc="outside right upper", fontsize="small")
    return drawn


def write_page(result: SweepResult, pictures: Sequence[Sequence[str]], out: Path) -> None:
    """`pictures` has the URLs for each changed row. The caller has claimed `out`."""
    drawn = chart(result)
    named = {
        key: sweep.name_of(result["tried"][place], result)
        for key, place in (("finalist", result["finalist"]), ("best_stock", result["best_stock"]))
        if place is not None
    }
    html = TEMPLATES.get_template("sweep.html.jinja").render(
        result=result,
        chart=data_url(encoded(drawn, ".svg"), "image/svg+xml"),
        table=sweep.table(result),
        changed=list(zip(result["changed"], pictures, strict=True)),
        **named,
    )
    write_if_changed(out / CHART, encoded(drawn, ".png"))
    write_if_changed(out / REPORT, sealed(html.encode(errors="backslashreplace")))
