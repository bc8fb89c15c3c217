"""The messages of a row, whose layout is recognised by its keys."""

from typing import Any

from vlm_merger.data.reading.answers import listed, table_answer, text_of
from vlm_merger.data.reading.choices import chosen, options_of
from vlm_merger.data.reading.keys import ROLES, Fields
from vlm_merger.data.reading.media_entries import as_list, number_of
from vlm_merger.data.sample import BadRow

Message = tuple[Any, Any, bool]  # role, content, and whether it may be supervised
LOSS_KEYS = ("loss", "loss_weight", "loss_scale", "weight", "train")
USUAL_TURNS = ({"from", "value"}, {"role", "content"})


def messages_of(row: dict[str, Any], unanswered: bool) -> list[Message]:
    row, keys = Fields.of(row), list(row)
    if (turns := row.take(*ROLES["messages"])) is not None:
        messages = turns_of(listed(turns), next(key for key in ROLES["messages"] if key in keys), row)
    elif isinstance(row.get("prompt"), list) or isinstance(row.get("completion"), list):
        prompt, completion = row.take("prompt"), row.take("completion")
        asked = turns_of(prompt, "prompt", row) if isinstance(prompt, list) else [("user", prompt, False)]
        said = turns_of(completion, "completion", row) if isinstance(completion, list) else [("gpt", completion, True)]
        messages = [(role, content, False) for role, content, _ in asked] + said
    else:
        messages = rounds_of(row, keys, unanswered)
    if row and not (is_on(row, *LOSS_KEYS) is not False and is_desirable(row)):
        raise BadRow("nothing to supervise", "its label, weight or loss marks it as one not to learn")
    if (system := row.take(*ROLES["system"])) is None:
        return messages
    if not messages or messages[0][0] != "system":
        return [("system", system, False), *messages]
    if messages[0][1] != system:
        raise BadRow("two system prompts", "one is a key and one a turn. --ignore system leaves out the key")
    return messages


def rounds_of(row: Fields, keys: list[str], unanswered: bool) -> list[Message]:
    """A table's question and answer, after any history."""
    question, prompt = row.take(*ROLES["question"]), row.reading.prompt
    asked = [question] if question is not None else [row.take("instruction"), row.take("input")]
    if all(text is None for text in asked):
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
        asked = [prompt]
        if "text" in row and not row.keys() & ROLES["answer"]:  # an imagefolder's caption
            row["answer"] = row.pop("text")
    elif prompt is not None:
        row.notes["the row has a question of its own, so the prompt is not used"] = asked[0]
    lines = [text_of(text) for text in (row.take(*ROLES["hint"]), *asked) if text is not None]
    answered = not row.keys().isdisjoint(ROLES["answer"])
    if options := options_of(row):
        lines += options.lines("\n".join(lines))
    answer = chosen(row, options) if options else table_answer(row)
    if not answered and not unanswered:
        raise BadRow(
            "nothing to supervise",
            f"no answer among the keys {', '.join(keys):.150}. Give --column answer=KEY, or --unanswered",
        )
    rounds = [*as_list(listed(row.take("history"))), ["\n".join(lines), answer]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise BadRow("malformed turn", "history must list [question, answer] pairs")
    return [message for asked, said in rounds for message in (("user", asked, False), ("gpt", said, True))]


def turns_of(turns: Any, key: str, row: Fields | None = None) -> list[Message]:
    if not isinstance(turns, list):
        raise BadRow("malformed turn", f"{key} must be a list of objects")
    messages: list[Message] = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise BadRow("malformed turn", f"{key} must be a list of objects")
        if turn.keys() in USUAL_TURNS:
            role, content = ("from", "value") if "from" in turn else ("role", "content")
            messages.append((turn[role], turn[content], True))
            continue
        fields = Fields.of(row).within(turn)
        if fields.take("tool_calls", "function_call"):
            raise BadRow("tool calls are not supported")
        loss = is_on(fields, *LOSS_KEYS)
        if "assistant" in turn:  # a whole round
            asked, said = fields.take("user", "human"), fields.take("assistant")
            messages += [("user", asked, False), ("gpt", said, loss is not False)]
            continue
        role, content = fields.take("role", "from"), fields.pop("content" if "content" in fields else "value", None)
        if loss and str(role).strip().lower() in ("user", "human", "system"):
            key = next(key for key in turn if key.lower() in LOSS_KEYS)
            raise BadRow("unread key", f"{key!r} asks to learn a turn of the {role}. --ignore {key} leaves it out")
        messages.append((role, content, loss is not False))
    return messages


def switch(value: Any) -> bool | None:
    word = str(value).strip().lower()
    return {0: False, 1: True}.get(number_of(word), {"false": False, "true": True}.get(word))  # type: ignore[call-overload]


def is_on(fields: Fields, *keys: str) -> bool | None:
    """A value between on and off stays unread, and so rejects the row."""
    found = [switch(fields.pop(key)) for key in keys if key in fields and switch(fields[key]) is not None]
    return all(found) if found else None


def is_desirable(row: Fields) -> bool:
    """KTO's label. Other labels beside an answer are only reported."""
    return is_on(row, "label", "kto_tag") is not False
