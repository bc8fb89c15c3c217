"""Scores of one answer against its reference, each from 0 to 1."""

import math

from rapidfuzz.distance import Levenshtein


def normalised(text: str) -> str:
    """Case, spacing and a closing full stop do not count."""
    return " ".join(text.casefold().split()).removesuffix(".").removesuffix("。").rstrip()


def exact_match(answer: str, reference: str) -> float:
    return float(normalised(answer) == normalised(reference))


def anls(answer: str, reference: str) -> float:
    """DocVQA's score: the normalised Levenshtein similarity, or 0 where half or more of the text differs."""
    distance = Levenshtein.normalized_distance(normalised(answer), normalised(reference))
    return 1 - distance if distance < 0.5 else 0.0


def number(text: str) -> float | None:
    text = normalised(text)
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def relaxed_accuracy(answer: str, reference: str) -> float:
    """ChartQA's score: a number may be 5% off, and anything else must match."""
    given, wanted = number(answer), number(reference)
    if given is None or wanted is None:
        return exact_match(answer, reference)
    return float(abs(given - wanted) <= 0.05 * abs(wanted))


METRICS = {"exact_match": exact_match, "anls": anls, "relaxed_accuracy": relaxed_accuracy}
