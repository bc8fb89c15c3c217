"""Whether two answers to a question say the same, whatever their wording. The lists of words are English."""

import re

from vlm_merger.evaluation.choices import SENTENCE_END, bare, chosen_option, options_in
from vlm_merger.evaluation.metrics import DIGITS, exact_match

# A number with its sign and separators, a character of a script that has no spaces, or a word.
WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,:/]\d+)*|[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]+")
NEGATION = re.compile(r"\b(?:not|no|never|neither|nobody|nothing|cannot|false)\b|n['’]t\b", re.I)
FILLER = """
    a an the is are was were be been being has have had do does s it its this that these those there here which who
    of to in for with and also as i we you can see seen appear seem show shown depict feature capture contain display
    image picture photo photograph video clip scene answer
"""
FILLER_WORDS = frozenset(FILLER.split())


def plain_form(word: str) -> str:
    if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", word):
        word = word.replace(",", "")
    if re.fullmatch(r"-?\d+\.\d+", word):
        return word.rstrip("0").removesuffix(".")
    if word in FILLER_WORDS or len(word) < 4:
        return DIGITS.get(word, word)
    return DIGITS.get(word, word.removesuffix("s"))


def content_of(text: str) -> set[str]:
    return {plain_form(word) for word in WORD.findall(text.casefold())} - FILLER_WORDS


def numbers_in(text: str) -> set[str]:
    return {plain_form(word) for word in WORD.findall(text) if word[-1].isdigit()}


def denies(answer: str) -> bool:
    return bool(NEGATION.search(re.split(SENTENCE_END, answer)[0]))


def f1(ours: set[str], theirs: set[str]) -> float:
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def agreement(question: str, answer: str, reference: str) -> float:
    """From 0 to 1: the F1 of the words that carry content. A changed choice, denial or number outweighs the rest."""
    answer, reference = bare(answer), bare(reference)
    if exact_match(answer, reference):
        return 1.0
    options = options_in(question)
    chosen = options and chosen_option(reference, options)
    if chosen:
        return float(chosen_option(answer, options) == chosen)
    if denies(answer) != denies(reference):
        return 0.0

    ours, theirs, asked = content_of(answer), content_of(reference), content_of(question)
    # The question's own words say nothing, unless each answer picks others of them, as for "Is it red or blue?".
    picks_others = asked & (ours - theirs) and asked & (theirs - ours)
    echoed = asked & ours & theirs if picks_others else asked
    if ours - echoed or theirs - echoed:
        ours, theirs = ours - echoed, theirs - echoed
    if not ours or not theirs:
        return 0.0
    our_numbers, their_numbers = numbers_in(answer) - echoed, numbers_in(reference) - echoed
    if our_numbers and their_numbers:
        return min(f1(ours, theirs), f1(our_numbers, their_numbers))
    return f1(ours, theirs)
