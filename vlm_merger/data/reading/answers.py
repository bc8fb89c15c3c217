"""Answers that are not one text: several right ones, a box, or the chosen one of some options."""

import ast
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from vlm_merger.data.reading.keys import ROLES, Fields
from vlm_merger.data.sample import VOTERS, BadRow, Turn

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


def with_references(text: str, references: list[str]) -> Turn:
    """`text` is trained, and is right too."""
    return Turn("assistant", [text], references=references if text in references else [text, *references])


def text_of(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise BadRow("malformed turn", f"expected text, found {value!r:.60}")
    return str(value)


def listed(value: Any) -> Any:
    """A list, also where a table holds it as text."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def is_numbers(value: Any) -> bool:
    return all(is_numbers(item) if isinstance(item, list) else type(item) in (int, float) for item in value)


def answer_of(values: list[Any], several: bool = False) -> str | Turn:
    """Texts are several right answers. Numbers are one, such as a box, unless they are known to be `several`."""
    if values and is_numbers(values) and not several and (len(values) > 1 or isinstance(values[0], list)):
        return json.dumps(values)
    texts = [text for text in map(text_of, values) if text.strip()]
    if len(texts) < 2:
        return "".join(texts)
    return with_references(Counter(texts).most_common(1)[0][0] if len(texts) == VOTERS else texts[0], texts)


def table_answer(row: Fields) -> str | Turn | None:
    votes = listed(row.take("answers"))
    if isinstance(votes, list):  # VQA's are objects
        votes = [vote.get("answer", vote) if isinstance(vote, dict) else vote for vote in votes]
        votes = answer_of(votes, several=len(votes) != 4)
    if votes is not None and not row.keys() & ROLES["answer"][:4]:
        return votes if isinstance(votes, Turn) else text_of(votes)
    value = row.take(*ROLES["answer"])
    if value is None:
        return votes
    if isinstance(value, str) and value.startswith("['"):  # a list, as pandas writes it
        value = listed(value)
    answer = answer_of(value) if isinstance(value, list) else structured(value)
    if votes is None or isinstance(answer, Turn):
        return answer
    return with_references(answer, list(votes.references) if isinstance(votes, Turn) else [text_of(votes)])


def structured(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else text_of(value)
    except TypeError:
        raise BadRow("unsupported content", "media in an answer") from None


@dataclass
class Choices:
    """The options of a multiple-choice question."""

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
        spellings = (answer, text) if type(answer) is str else (answer,)
        meant = {letter for letter, value in self.texts.items() if value in spellings}
        bare = BARE_LABEL.fullmatch(text)
        if bare:
            meant |= self.labelled(bare[1].upper())
        meant = meant or self.reading_as(text)
        parts = None if meant else split_label(text)
        return self.labelled(parts[0]) & self.reading_as(parts[1]) if parts else meant

    def labelled(self, label: str) -> set[str]:
        return {label, self.labels.get(label, "")} & self.texts.keys()

    def reading_as(self, text: str) -> set[str]:
        """Case, spacing and a full stop do not count. A whole number is not compared, since it may be a position."""
        if text.isdecimal():
            return set()
        return {letter for letter, value in self.texts.items() if loosely(value) == loosely(text)}


def loosely(value: Any) -> str:
    return " ".join(str(value).casefold().split()).rstrip(".。")


def split_label(value: Any) -> tuple[str, str] | None:
    match = LABELLED.fullmatch(value) if isinstance(value, str) else None
    return ((match[1] or match[2] or match[3]).upper(), match[4].strip()) if match else None


def options_of(row: Fields) -> Choices | None:
    options = listed(row.take(*ROLES["options"]))
    if options is None and "a" in row and "b" in row:
        options = {letter: row.take(letter) for letter in ascii_lowercase[:10]}
    if isinstance(options, str):  # one cell, with a line for each
        lines = [line for line in options.splitlines() if line.strip()]
        options = lines if len(lines) > 1 and all(map(split_label, lines)) else options
    if isinstance(options, list) and len(options) <= len(ascii_lowercase):
        options = dict(zip(ascii_lowercase, options, strict=False))
    if not isinstance(options, dict | None) or any(len(str(letter)) != 1 for letter in options or ()):
        raise BadRow("bad options", f"expected a list of up to 26, found {options!r:.60}")
    texts = {str(letter).upper(): value for letter, value in (options or {}).items() if value is not None}
    return without_labels(texts) if texts else None


def without_labels(texts: dict[str, Any]) -> Choices:
    """Only where every option begins with its own letter or number, so that one like "B. B. King" keeps its words."""
    parts = [split for split in map(split_label, texts.values()) if split]
    labels = [label for label, _ in parts]
    if labels in (list(texts), [str(number + 1) for number in range(len(texts))]):
        words = [text for _, text in parts]
        return Choices(dict(zip(texts, words, strict=True)), dict(zip(labels, texts, strict=True)))
    if sorted(labels) == list(ascii_uppercase[: len(texts)]):  # shuffled, or initials: a letter can mean two options
        return Choices(texts, dict(zip(labels, texts, strict=True)))
    return Choices(texts)


def number_in(answer: Any) -> int | None:
    text = text_of(answer).strip()
    return int(text) if len(text) < 3 and text.isdecimal() else None


def chosen(row: Fields, options: Choices) -> Turn | None:
    """The answer may be a letter, an option, or a position. One that could mean two options is not guessed."""
    answer = row.take(*ROLES["answer"])
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if answer is None:
        return None
    meant = options.meant_by(answer)
    number = number_in(answer)
    letters = list(options.texts)
    if number is not None and number < len(letters) and str(number) not in options.labels:
        if not meant:
            row.notes["the answer is read as an option's position, from 0"] = answer
        meant.add(letters[number])
    if not meant:
        raise BadRow("bad options", f"the answer {answer!r:.60} is no option's letter, text or position from 0")
    if len(meant) > 1:
        raise BadRow("bad options", f"the answer {answer!r:.60} could mean {' or '.join(sorted(meant))}")
    letter = meant.pop()
    return with_references(letter, [letter, f"{letter}. {options.texts[letter]}", text_of(options.texts[letter])])
