"""Draws receipts.png from the first table of results.md: python docs/figures/receipts.py"""

import re
from pathlib import Path

from vlm_merger.reports.drawing import COLOURS, figure, save

HERE = Path(__file__).parent
ROW = re.compile(r"^\| `?([a-z_ ]+)`? \| (\d+) \| \**([\d.]+)\** \| \d \| \d+% ", re.M)

scores = {}
for arm, tokens, score in ROW.findall((HERE.parent / "results.md").read_text(encoding="utf-8")):
    scores.setdefault(arm, []).append((int(tokens), float(score)))
stock = scores["stock"]
lines = {
    "MLP merger": (stock + scores["mlp"], "o-", COLOURS[0]),
    "TTR+conv merger": (scores["ttr_conv"], "D", COLOURS[1]),
    "smaller pictures": (stock + scores["smaller pictures"], "s-", "#888"),
    "the stock model": (stock, "o", "black"),
}
with figure(7.2, 3.1) as drawn:
    axes = drawn.subplots()
    for label, (points, style, colour) in lines.items():
        axes.plot(*zip(*points, strict=True), style, color=colour, ms=5, label=label)
    axes.set(title="SmolVLM-256M transcribes receipts; all are tuned alike", ylim=(0, 85))
    axes.set(xlabel="visual tokens a picture", ylabel="word F1", xticks=[16, 25, 36, 64])
    axes.grid()
    axes.legend(loc="lower right")
    save(drawn, HERE / "receipts.png")
