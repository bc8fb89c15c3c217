"""How busy the ranks are, by FLOPs at the 4B shapes. A simulation: the lengths are guesses at the second stage's."""

import random

from benchmarks.common import table
from vlm_merger.data.encoding import view_of
from vlm_merger.data.plan import Plan, deal
from vlm_merger.data.sample import Media, Sample, Turn
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.sizing import Resolution
from vlm_merger.training.flops import CHARACTERS_PER_TOKEN, blind_cost

STEPS, BATCH, LIMIT = 512, 64, 16_384


def guess(rng: random.Random) -> Sample:
    def picture() -> Media:
        side = min(3000, rng.lognormvariate(6.4, 0.45))  # the median is 600 pixels
        return Media("image", [], height=round(side * 0.85), width=round(side / 0.85))

    kind = rng.choices(["text", "image", "images", "video"], [40, 740, 200, 400])[0]
    media = [picture() for _ in range({"image": 1, "images": rng.randint(2, 8)}.get(kind, 0))]
    if kind == "video":
        height = rng.choice([240, 360, 480, 720])
        seconds = rng.uniform(5, 30) if rng.random() < 0.55 else rng.uniform(30, 180)
        media = [Media("video", [], height=height, width=height * 16 // 9, frames=round(30 * seconds), fps=30)]
    return Sample([Turn("user", ["x" * min(12_000, round(rng.lognormvariate(6.4, 0.9)))])], media)


def true_cost(sample: Sample, shapes: Shapes, rng: random.Random) -> float:
    """The tokenizer does not follow the plan's guess from characters, so the text's length gets noise."""
    grids = [view_of(media, Resolution(), 16 * shapes.vision.spatial_merge_size).grid(16) for media in sample.media]
    text = round(sample.characters / CHARACTERS_PER_TOKEN * rng.uniform(0.7, 1.5))
    return shapes.flops(grids, min(LIMIT, shapes.visual_tokens(grids) + text), text // 2).training(True, False)


def busy(plan: Plan, costs: list[float], ranks: int, largest_first: bool) -> float:
    slowest = 0.0
    for step in range(STEPS):
        found = [costs[row] for row in plan.rows_of(step)]
        hands = deal(found, ranks) if largest_first else [range(rank, BATCH, ranks) for rank in range(ranks)]
        slowest += max(sum(found[item] for item in hand) for hand in hands)
    return sum(costs) / ranks / slowest


def main() -> None:
    rng = random.Random(0)
    samples = [guess(rng) for _ in range(STEPS * BATCH)]
    blind = [blind_cost(sample, Resolution(), LIMIT) for sample in samples]
    mergers = {"mlp 2×2": Shapes(), "ttr_conv 3×3": Shapes().with_merger(MergerSpec("ttr_conv"), 3)}
    costs = {name: [true_cost(sample, shapes, rng) for sample in samples] for name, shapes in mergers.items()}
    ways = {"in order": (0, False), "largest first": (0, True), "window 8": (8, True), "window 32": (32, True)}
    rows = []
    for way, (window, largest_first) in ways.items():
        plan = Plan(len(samples), BATCH, 0, window, 16, blind.__getitem__)
        shares = {
            f"{name}, {n} ranks": f"{busy(plan, costs[name], n, largest_first):.1%}" for name in costs for n in (8, 16)
        }
        rows.append({"samples dealt": way} | shares)
    table(rows)


if __name__ == "__main__":
    main()
