"""Scores of one answer against its reference, each from 0 to 1."""

import math
from collections import Counter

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


def word_f1(answer: str, reference: str) -> float:
    """For transcriptions: the F1 of the words between spaces, in any order. A word counts as often as both have it."""
    given, wanted = (Counter(normalised(text).split()) for text in (answer, reference))
    words = given.total() + wanted.total()
    return 2 * (given & wanted).total() / words if words else 1.0


def character_accuracy(answer: str, reference: str) -> float:
    """1 − the character error rate, and at least 0: the edits that the answer needs, over the reference's length."""
    wanted = normalised(reference)
    return max(0.0, 1 - Levenshtein.distance(normalised(answer), wanted) / max(1, len(wanted)))


METRICS = {metric.__name__: metric for metric in (exact_match, anls, relaxed_accuracy, word_f1, character_accuracy)}
