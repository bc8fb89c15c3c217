"""Multiple choice: a row's options, each with its letter once, and the one that its answer means."""

import re
from dataclasses import dataclass, field
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from vlm_merger.data.reading.answers import Right, listed, text_of
from vlm_merger.data.reading.keys import ROLES, Fields, plain
from vlm_merger.data.sample import BadRow

CHOOSE = "Answer with the option's letter from the given choices directly."  # as LLaVA and lmms-eval ask
# A letter or a number with the marks that set it off. "A cat", "A-frame", "A.D. 79" and "1.5" have none.
LABELLED = re.compile(
    r"""\s*(?:option\s+)?
    (?: [(\[（【]([a-z]|\d\d?)[)\]）】][.:]?
      | ([a-z]|\d\d?)(?: \s?[)）、] | \s?[.:．：]\)?(?=\s) | \s+[-–—](?=\s) )
      | ([a-z])[.:．：](?![a-z]\.)
    )\s*(\S.*)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
BARE_LABEL = re.compile(r"(?:option\s+)?[(\[（【]?([a-z]|\d\d?)[)\]）】]?[.:．：、]?", re.IGNORECASE)
OPTION_KEYS = {*ROLES["options"], "a"}


@dataclass
class Options:
    texts: dict[str, Any]  # by letter
    labels: dict[str, str] = field(default_factory=dict)  # the letter for each label that the options came with

    def lines(self, question: str) -> list[str]:
        """What follows the question, which may list the options already."""
        lines = [f"{letter}. {text_of(value)}" for letter, value in self.texts.items()]
        if set(lines) <= set(question.splitlines()):
            return [] if CHOOSE in question else [CHOOSE]
        return [*lines, CHOOSE]

    def meant_by(self, answer: Any) -> set[str]:
        """The letters of the options that it names by letter, by label or by text."""
        text = text_of(answer).strip()
        meant = {
            letter for letter, value in self.texts.items() if value in (answer, text if type(answer) is str else answer)
        }
        if bare := BARE_LABEL.fullmatch(text):
            meant |= self.labelled(bare[1].upper())
        if meant:
            return meant
        meant = self.reading_as(text)
        if not meant and (parts := split_label(text)):
            return self.labelled(parts[0]) & self.reading_as(parts[1])
        return meant

    def labelled(self, label: str) -> set[str]:
        return {label, self.labels.get(label, "")} & self.texts.keys()

    def reading_as(self, text: str) -> set[str]:
        """Case, spacing and a full stop do not count. A whole number is not compared, since it may be a position."""
        if text.isdecimal():
            return set()
        return {letter for letter, value in self.texts.items() if loosely(value) == loosely(text)}


class Position(NamedTuple):
    answer: Any  # as the row has it
    number: int
    letters: list[str]


def loosely(value: Any) -> str:
    return " ".join(str(value).casefold().split()).rstrip(".。")


def split_label(value: Any) -> tuple[str, str] | None:
    match = LABELLED.fullmatch(value) if isinstance(value, str) else None
    return ((match[1] or match[2] or match[3]).upper(), match[4].strip()) if match else None


def options_of(row: Fields) -> Options | None:
    options = listed(row.take(*ROLES["options"]))
    if options is None and "a" in row and "b" in row:
        options = {letter: value for letter in ascii_lowercase[:10] if (value := row.take(letter)) is not None}
    if isinstance(options, str):  # one cell, with a line for each
        lines = [line for line in options.splitlines() if line.strip()]
        options = lines if len(lines) > 1 and all(map(split_label, lines)) else options
    if isinstance(options, list) and len(options) <= len(ascii_lowercase):
        options = dict(zip(ascii_lowercase, options, strict=False))
    if not isinstance(options, dict | None) or any(len(str(letter)) != 1 for letter in options or ()):
        raise BadRow("bad options", f"expected a list of up to 26, found {options!r:.60}")
    texts = {str(letter).upper(): value for letter, value in (options or {}).items() if value is not None}
    return without_labels(texts) if texts else None


def without_labels(texts: dict[str, Any]) -> Options:
    """Only where every option begins with its own letter or number, so that one like "B. B. King" keeps its words."""
    parts = [split for split in map(split_label, texts.values()) if split]
    labels = [label for label, _ in parts]
    if labels in (list(texts), [str(number + 1) for number in range(len(texts))]):
        words = [text for _, text in parts]
        return Options(dict(zip(texts, words, strict=True)), dict(zip(labels, texts, strict=True)))
    if sorted(labels) == list(ascii_uppercase[: len(texts)]):  # shuffled, or initials: a letter can mean two options
        return Options(texts, dict(zip(labels, texts, strict=True)))
    return Options(texts)


def answer_in(row: Fields) -> Any:
    answer = row.take(*ROLES["answer"])
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer


def number_in(answer: Any) -> int | None:
    text = text_of(answer).strip()
    return int(text) if len(text) < 3 and text.isdecimal() else None


def position_in(content: dict[str, Any]) -> Position | None:
    """Of a row whose answer can only be an option's position."""
    if OPTION_KEYS.isdisjoint(map(plain, content)):
        return None
    row = Fields.of(content)
    try:
        options, answer = options_of(row), row.take(*ROLES["answer"])
        number = number_in(answer)
    except BadRow:  # which reading the row will report
        return None
    if options is None or number is None or options.meant_by(answer):
        return None
    return Position(answer, number, list(options.texts))


def chosen(row: Fields, options: Options) -> Right | None:
    """The answer may be a letter, an option, or a position. One that could mean two options is not guessed."""
    if (answer := answer_in(row)) is None:
        return None
    meant, number, letters = options.meant_by(answer), number_in(answer), list(options.texts)
    if number is not None and number < len(letters) and str(number) not in options.labels:
        if not meant:
            row.notes["the answer is read as an option's position, from 0"] = answer
        meant.add(letters[number])
    if not meant:
        raise BadRow("bad options", f"the answer {answer!r:.60} is no option's letter, text or position from 0")
    if len(meant) > 1:
        raise BadRow("bad options", f"the answer {answer!r:.60} could mean {' or '.join(sorted(meant))}")
    letter = meant.pop()
    return Right(letter, [letter, f"{letter}. {options.texts[letter]}", text_of(options.texts[letter])])
