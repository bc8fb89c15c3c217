"""A chat template as markup around a conversation's parts. It never sees users' text, which therefore stays text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from vlm_merger.data.sample import BadRow, Kind, Role, Sample, Turn

SLOT = "\ue000"  # a private-use character stands in for each text
Structure = tuple[tuple[Role, tuple[str, ...]], ...]  # each turn's role, and the kinds of its parts


@dataclass(frozen=True)
class ChatFormat:
    template: str  # for a model that has none
    turn_end: str
    control_tokens: Sequence[str]  # added to a tokenizer that lacks them
    token_keys: dict[str, str]  # the config's keys that hold a token's id
    placeholders: dict[Kind, str]  # the tokens whose embeddings the visual ones replace
    media_pattern: str  # for what a template writes for a media item
    renders: tuple[Kind, ...] = ("image", "video")  # another kind takes the place of a text
    other_tokens: Sequence[str] = ()  # that the makers' own tokenizers have too


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, chat: ChatFormat) -> None:
        self.tokenizer = tokenizer
        self.chat = chat
        self.source: str = tokenizer.chat_template or chat.template
        self.markup = lru_cache(maxsize=1024)(self._markup)
        self.trims = f"{SLOT} " not in self._text((("user", ("text",)),), prompt=True, text=f"{SLOT} ")

    def render(self, sample: Sample, prompt: bool) -> tuple[str, list[tuple[Turn, str | None, str]]]:
        """The opening markup; then each part, with its turn and the markup after it. None stands for a media item.

        An answer is one part. It takes a space that precedes it, and its markup lacks the end of its turn.
        """
        kinds = (media.kind for media in sample.media)
        turns = [self._parts(turn) for turn in sample.turns]
        structure = tuple(
            (turn.role, tuple(next(kinds) if part is None else "text" for part in parts))
            for turn, parts in zip(sample.turns, turns, strict=True)
        )
        markup = list(self.markup(structure, prompt))
        rendered: list[tuple[Turn, str | None]] = []
        for turn, parts in zip(sample.turns, turns, strict=True):
            for part in parts:
                place = len(rendered)
                if turn.role == "assistant":
                    if markup[place].endswith(" "):
                        markup[place] = markup[place][:-1]
                        part = f" {part}"
                    markup[place + 1] = markup[place + 1].removeprefix(self.chat.turn_end)
                rendered.append((turn, part))
        return markup[0], [(turn, part, after) for (turn, part), after in zip(rendered, markup[1:], strict=True)]

    def _parts(self, turn: Turn) -> list[str | None]:
        parts: list[str | None] = [turn.text]
        if turn.role != "assistant":
            parts = [part for part in turn.parts if part != ""] or [""]
        if self.trims:
            parts[0] = parts[0] and parts[0].lstrip()
            parts[-1] = parts[-1] and parts[-1].rstrip()
        return parts

    def _markup(self, structure: Structure, prompt: bool) -> list[str]:
        markup = re.split(f"{SLOT}|{self.chat.media_pattern}", self._text(structure, prompt))
        roles = [role for role, kinds in structure for _ in kinds]
        if len(markup) != len(roles) + 1:
            raise BadRow("refused by the chat template", "it leaves out or repeats a part of the conversation")
        for role, after in zip(roles, markup[1:], strict=True):
            if role == "assistant" and not after.startswith(self.chat.turn_end):
                raise BadRow("refused by the chat template", f"it does not end an answer with {self.chat.turn_end}")
        return markup

    def _text(self, structure: Structure, prompt: bool, text: str = SLOT) -> str:
        def part(kind: str) -> dict[str, str]:
            return {"type": kind} if kind in self.chat.renders else {"type": "text", "text": text}

        messages = [{"role": role, "content": list(map(part, kinds))} for role, kinds in structure]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.source, tokenize=False, add_generation_prompt=prompt, enable_thinking=False
            )
        except TemplateError as error:
            raise BadRow("refused by the chat template", error) from None
