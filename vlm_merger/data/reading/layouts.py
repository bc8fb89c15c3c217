"""The messages of a row, whose layout is recognised by its keys."""

from dataclasses import replace
from typing import Any

from vlm_merger.data.reading.answers import chosen, listed, options_of, table_answer, text_of, with_references
from vlm_merger.data.reading.keys import ROLES, Fields
from vlm_merger.data.reading.media_entries import as_list, number_of
from vlm_merger.data.sample import BadRow, Turn

Message = tuple[Any, Any, bool]  # role, content, and whether it may be supervised
LOSS_KEYS = ("loss", "loss_weight", "loss_scale", "weight", "train")
SWITCH_WORDS = {"false": "0", "true": "1"}


def messages_of(row: Fields) -> list[Message]:
    keys = list(row)
    turns = row.take(*ROLES["messages"])
    if turns is not None:
        messages = turns_of(listed(turns), next(key for key in ROLES["messages"] if key in keys), row)
    elif isinstance(row.get("prompt"), list) or isinstance(row.get("completion"), list):
        prompt, completion = row.take("prompt"), row.take("completion")
        asked = turns_of(prompt, "prompt", row) if isinstance(prompt, list) else [("user", prompt, False)]
        said = turns_of(completion, "completion", row) if isinstance(completion, list) else [("gpt", completion, True)]
        messages = [(role, content, False) for role, content, _ in asked] + said
    else:
        messages = rounds_of(row, keys)
    if row and is_on(row, *LOSS_KEYS, "label", "kto_tag") is False:  # the last two are KTO's
        raise BadRow("nothing to supervise", "its label, weight or loss marks it as one not to learn")
    system = row.take(*ROLES["system"])
    if system is None:
        return messages
    if not messages or messages[0][0] != "system":
        return [("system", system, False), *messages]
    if messages[0][1] != system:
        raise BadRow("two system prompts", "one is a key and one a turn. --ignore system leaves out the key")
    return messages


def question_of(row: Fields, keys: list[str]) -> list[Any]:
    """Its pieces, some of which may be None. `keys` are all that the row had."""
    question = row.take(*ROLES["question"])
    asked = [question] if question is not None else [row.take("instruction"), row.take("input")]
    prompt = row.reading.prompt
    if any(text is not None for text in asked):
        if prompt is not None:
            row.notes["the row has a question of its own, so the prompt is not used"] = asked[0]
        return asked
    if prompt is None and not {"query", "instruction"}.isdisjoint(keys):  # a picture alone, in ms-swift's layouts
        prompt = row.notes["the question is empty"] = ""
    if prompt is None and not set(ROLES["question"]).isdisjoint(keys):
        raise BadRow("empty question", "--prompt TEXT gives such rows one")
    if prompt is None:
        raise BadRow(
            "unknown layout",
            f"it has the keys {', '.join(keys):.150}. It needs messages or conversations, or a question (query, "
            "prompt, instruction) and an answer (answers, response, output, label). "
            "Give --column question=KEY --column answer=KEY, or --prompt TEXT",
        )
    if "text" in row and not row.keys() & ROLES["answer"]:  # an imagefolder's caption
        row["answer"] = row.pop("text")
    return [prompt]


def rounds_of(row: Fields, keys: list[str]) -> list[Message]:
    """A table's question and answer, after any history."""
    pieces = question_of(row, keys)
    lines = [text_of(text) for text in (row.take(*ROLES["hint"]), *pieces) if text is not None]
    answered = not row.keys().isdisjoint(ROLES["answer"])
    options = options_of(row)
    if options:
        lines += options.lines("\n".join(lines))
    answer = chosen(row, options) if options else table_answer(row)
    if not answered and not row.reading.unanswered:
        raise BadRow(
            "nothing to supervise",
            f"no answer among the keys {', '.join(keys):.150}. Give --column answer=KEY, or --unanswered",
        )
    rounds = [*as_list(listed(row.take("history"))), ["\n".join(lines), answer]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise BadRow("malformed turn", "history must list [question, answer] pairs")
    return [message for asked, said in rounds for message in (("user", asked, False), ("gpt", said, True))]


def turns_of(turns: Any, key: str, row: Fields) -> list[Message]:
    messages: list[Message] = []
    for turn in turns if isinstance(turns, list) else [None]:
        if not isinstance(turn, dict):
            raise BadRow("malformed turn", f"{key} must be a list of objects")
        if turn.keys() == {"from", "value"}:  # these two are nearly all turns, and are spared the rest
            messages.append((turn["from"], turn["value"], True))
        elif turn.keys() == {"role", "content"}:
            messages.append((turn["role"], turn["content"], True))
        else:
            messages += unusual_turn(turn, row)
    return messages


def unusual_turn(turn: dict[str, Any], row: Fields) -> list[Message]:
    fields = row.within(turn)
    if fields.take("tool_calls", "function_call"):
        raise BadRow("tool calls are not supported")
    loss = is_on(fields, *LOSS_KEYS)
    if "assistant" in turn:  # a whole round
        return [("user", fields.take("user", "human"), False), ("gpt", fields.take("assistant"), loss is not False)]
    role = fields.take("role", "from")
    content = fields.pop("content" if "content" in fields else "value", None)
    if loss and str(role).strip().lower() in ("user", "human", "system"):
        key = next(key for key in turn if key.lower() in LOSS_KEYS)
        raise BadRow("unread key", f"{key!r} asks to learn a turn of the {role}. --ignore {key} leaves it out")
    if row.is_exported and role == "assistant" and isinstance(content, str) and content:
        content = exported_answer(content, fields)
    return [(role, content, loss is not False)]


def exported_answer(text: str, fields: Fields) -> Turn:
    """With what `data export` says of it: the other right answers, who wrote it, and where it was cut."""
    references = [text_of(reference) for reference in as_list(fields.take("references"))]
    answer = with_references(text, references) if references else Turn("assistant", [text])
    cut_at = fields.take("cut_at")
    if cut_at is not None:
        tokens = number_of(cut_at)  # pandas writes 4.0 in a column that has a gap
        if not tokens.is_integer() or tokens < 1:
            raise BadRow("malformed turn", f"cut_at must be a number of tokens, and not {cut_at!r:.60}")
        cut_at = None if is_on(fields, "cut") is False else int(tokens)
    return replace(answer, by_model=bool(is_on(fields, "model_written")), cut_at=cut_at)


def is_on(fields: Fields, *keys: str) -> bool | None:
    """None if none of the keys says. A value between on and off stays unread, and so is reported or rejects the row."""
    found = []
    for key in keys:
        if key in fields:
            word = str(fields[key]).strip().lower()
            number = number_of(SWITCH_WORDS.get(word, word))
            if number in (0, 1):
                del fields[key]
                found.append(number == 1)
    return all(found) if found else None
