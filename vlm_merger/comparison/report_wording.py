"""What the arms of a comparison differ in, and the report's words for it."""

from typing import NamedTuple

from vlm_merger.comparison.summary import Comparison

# RULER's needle tasks at 345M, averaged over 4K to 32K tokens (Yang et al., arXiv 2610.31574). Not our measurement.
PAPER_NEEDLES = {
    "full": 26.32, "window": 6.35, "mean": 29.71, "concat": 39.19, "attention": 39.20, "ttr": 50.92, "ttr_conv": 51.44,
}  # fmt: skip


class Subject(NamedTuple):
    title: str
    baseline: str
    seeded: str


MERGERS = Subject("Mergers compared", "MLP 2×2", "the mergers' first weights and the order of the samples")
ATTENTION = Subject("Attention compared", "attention pooling", "the first weights, the rows' order and the needles")


def subject_of(summary: Comparison) -> Subject:
    return ATTENTION if summary.get("lengths") else MERGERS
