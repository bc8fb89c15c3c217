"""Answers that are not one text: several right ones, or a box."""

import ast
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vlm_merger.data.reading.keys import ROLES, Fields
from vlm_merger.data.sample import VOTERS, BadRow


@dataclass
class Right:
    """The answer that is trained, and all that are right."""

    text: str
    references: list[str]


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


def answer_of(values: list[Any], several: bool = False) -> str | Right:
    """Texts are several right answers. Numbers are one, such as a box, unless they are known to be `several`."""
    if values and is_numbers(values) and not several and (len(values) > 1 or isinstance(values[0], list)):
        return json.dumps(values)
    texts = [text for value in values if (text := text_of(value)).strip()]
    if len(texts) < 2:
        return "".join(texts)
    return Right(Counter(texts).most_common(1)[0][0] if len(texts) == VOTERS else texts[0], texts)


def table_answer(row: Fields) -> str | Right | None:
    votes = listed(row.take("answers"))
    if isinstance(votes, list):  # VQA's are objects
        votes = [vote.get("answer", vote) if isinstance(vote, dict) else vote for vote in votes]
        votes = answer_of(votes, several=len(votes) != 4)
    if votes is not None and not row.keys() & ROLES["answer"][:4]:
        return votes if isinstance(votes, Right) else text_of(votes)
    if (value := row.take(*ROLES["answer"])) is None:
        return votes
    if isinstance(value, str) and value.startswith("['"):  # a list, as pandas writes it
        value = listed(value)
    answer = answer_of(value) if isinstance(value, list) else structured(value)
    if votes is None or isinstance(answer, Right):
        return answer
    others = votes.references if isinstance(votes, Right) else [text_of(votes)]
    return Right(answer, others if answer in others else [answer, *others])


def structured(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else text_of(value)
    except TypeError:
        raise BadRow("unsupported content", "media in an answer") from None
