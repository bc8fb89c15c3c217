"""Scores of one answer against its reference, each from 0 to 1."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from rapidfuzz.distance import Levenshtein

from vlm_merger.data.sample import VOTERS
from vlm_merger.evaluation.choices import bare, chosen_option, normalised, options_in, right_letters

Metric = Literal["exact_match", "anls", "relaxed_accuracy", "word_f1", "character_accuracy"]
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
DIGITS = {word: str(value) for value, word in enumerate(NUMBERS)} | {"none": "0"}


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


def vqa_words(text: str) -> list[str]:
    """VQA also passes over punctuation and articles, and reads small numbers as digits."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|'", "", text.casefold())
    words = re.sub(r"[][;/\"{}()=+\\_><@`,?!-]", " ", text).split()
    return [DIGITS.get(word, word) for word in words if word not in ("a", "an", "the")]


def vqa_accuracy(answer: str, votes: Sequence[str]) -> float:
    """Three votes make an answer right. The score is the mean over each way to leave one voter out."""
    agrees = [vqa_words(vote) == vqa_words(answer) for vote in votes]
    return sum(min(3, sum(agrees) - left_out) for left_out in agrees) / (3 * len(votes))


def best_score(metric: str, answer: str, references: Sequence[str]) -> float:
    if metric == "exact_match" and len(references) == VOTERS:
        return vqa_accuracy(answer, references)
    return max(METRICS[metric](answer, reference) for reference in references)


def choice_score(letter: str | None, right: list[str], options: dict[str, str]) -> float:
    """An option with the same text as a right one is right too."""
    if not letter:
        return 0.0
    twins = [other for other in right if options[letter] and options[other] == options[letter]]
    return best_score("exact_match", twins[0] if twins else letter, right)


def scores_of(question: str, answer: str | None, references: Sequence[str]) -> dict[str, float]:
    """By every metric. A choice counts by the option that was chosen, and a free answer also without its lead-in."""
    if answer is None:
        return dict.fromkeys(METRICS, 0.0)
    options = options_in(question)
    right = right_letters(references, options)
    if right:
        return dict.fromkeys(METRICS, choice_score(chosen_option(answer, options), right, options))
    return {name: max(best_score(name, text, references) for text in {answer, bare(answer)}) for name in METRICS}


def is_choice(question: str, references: Sequence[str]) -> bool:
    return bool(right_letters(references, options_in(question)))
