"""A chat template as markup around a conversation's parts. It never sees users' text, which therefore stays text."""

import re
from dataclasses import dataclass
from functools import lru_cache

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from vlm_merger.data.sample import BadRow, Kind, Role, Sample, Turn

SLOT = "\ue000"  # a private-use character stands in for each text
Shape = tuple[tuple[Role, tuple[str, ...]], ...]  # each turn's role, and the kinds of its parts


@dataclass(frozen=True)
class ChatFormat:
    template: str  # for a model that has none
    turn_end: str
    placeholders: dict[Kind, str]  # the tokens whose embeddings the visual ones replace
    media_marks: str  # a pattern for what a template writes for a media item
    renders: tuple[Kind, ...] = ("image", "video")  # another kind takes the place of a text


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, source: str, chat: ChatFormat) -> None:
        self.tokenizer, self.source, self.chat = tokenizer, source, chat
        self.markup = lru_cache(maxsize=1024)(self._markup)
        self.trims = f"{SLOT} " not in self._text((("user", ("text",)),), prompt=True, text=f"{SLOT} ")

    def render(self, sample: Sample, prompt: bool) -> tuple[str, list[tuple[Turn, str | None, str]]]:
        """The opening markup; then each part, with its turn and the markup after it. None stands for a media item.

        An answer is one part. It takes a space that precedes it, and its markup lacks the end of its turn.
        """
        kinds, turns = (media.kind for media in sample.media), [self._parts(turn) for turn in sample.turns]
        shape = tuple(
            (turn.role, tuple(next(kinds) if part is None else "text" for part in parts))
            for turn, parts in zip(sample.turns, turns, strict=True)
        )
        markup = list(self.markup(shape, prompt))
        rendered: list[tuple[Turn, str | None]] = []
        for turn, parts in zip(sample.turns, turns, strict=True):
            for part in parts:
                place = len(rendered)
                if turn.role == "assistant":
                    if markup[place].endswith(" "):
                        markup[place], part = markup[place][:-1], f" {part}"
                    markup[place + 1] = markup[place + 1].removeprefix(self.chat.turn_end)
                rendered.append((turn, part))
        return markup[0], [(turn, part, after) for (turn, part), after in zip(rendered, markup[1:], strict=True)]

    def _parts(self, turn: Turn) -> list[str | None]:
        parts: list[str | None] = (
            [turn.text] if turn.role == "assistant" else [p for p in turn.parts if p != ""] or [""]
        )
        if self.trims:
            parts[0] = parts[0] and parts[0].lstrip()
            parts[-1] = parts[-1] and parts[-1].rstrip()
        return parts

    def _markup(self, shape: Shape, prompt: bool) -> list[str]:
        markup = re.split(f"{SLOT}|{self.chat.media_marks}", self._text(shape, prompt))
        roles = [role for role, kinds in shape for _ in kinds]
        if len(markup) != len(roles) + 1:
            raise BadRow("refused by the chat template", "it leaves out or repeats a part of the conversation")
        for role, after in zip(roles, markup[1:], strict=True):
            if role == "assistant" and not after.startswith(self.chat.turn_end):
                raise BadRow("refused by the chat template", f"it does not end an answer with {self.chat.turn_end}")
        return markup

    def _text(self, shape: Shape, prompt: bool, text: str = SLOT) -> str:
        def part(kind: str) -> dict[str, str]:
            return {"type": kind} if kind in self.chat.renders else {"type": "text", "text": text}

        messages = [{"role": role, "content": list(map(part, kinds))} for role, kinds in shape]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.source, tokenize=False, add_generation_prompt=prompt, enable_thinking=False
            )
        except TemplateError as error:
            raise BadRow("refused by the chat template", error) from None
