"""The one way from a conversation to tensors, for training, evaluation and `ask`."""

import copy
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from vlm_merger.data.encoding import IMAGE, TEXT, VIDEO, Encoded, Grid, Layout, Span, View
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import TOO_LONG, BadRow, Kind, Media, Sample
from vlm_merger.families.template import ChatFormat, Template
from vlm_merger.model.pictures import Show, viewable
from vlm_merger.model.plan import joined, plan_of
from vlm_merger.model.sizing import Resolution, count_tokens

Decoded = tuple[Tensor, Grid, list[float]]  # a media item's patches and grid, and the times that its prompt states
# Qwen's tokens around boxes. They are a part of answers, and control nothing.
GROUNDING = re.compile(r"(<\|(?:box|quad|object_ref)_(?:start|end)\|>)")


class Encoder(ABC):
    """A family says how media become patches and text. The model's chat template says the rest."""

    chat: ClassVar[ChatFormat]
    frames_per_patch: ClassVar[int] = 1

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        resolution: Resolution,
        patch: int,
        size: int,
        video_size: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.resolution = resolution
        self.patch = patch
        self.size = size
        self.show: Show = viewable  # how the picture files of questions become RGB
        self.size_of: dict[Kind, int] = {"image": size, "video": video_size or size}
        self.template = Template(tokenizer, self.chat)
        self.ids = {token.content: n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.end = self.ids[self.chat.turn_end]
        self.prefix = tokenizer("")["input_ids"]  # a Llama tokenizer's start token
        # A copy that reads control tokens in users' text as plain text.
        plain = copy.deepcopy(tokenizer.backend_tokenizer)
        plain.encode_special_tokens = True
        plain.no_truncation()
        plain.no_padding()
        self.plain = plain
        self.text = lru_cache(maxsize=4096)(self._text)
        self.grounding = {token: n for token, n in self.ids.items() if GROUNDING.fullmatch(token)}
        control = re.compile(f"({'|'.join(map(re.escape, sorted(self.ids, key=len, reverse=True)))})")
        self.split_at_control_tokens = lru_cache(maxsize=4096)(control.split)

    @abstractmethod
    def view(self, media: Media, resolution: Resolution) -> View: ...

    @abstractmethod
    def smaller(self, resolution: Resolution, views: list[View]) -> Resolution | None:
        """The next try for a sample that is too long, if there is one."""

    @abstractmethod
    def decode(self, media: Media, view: View, reader: Reader) -> Decoded: ...

    @abstractmethod
    def media_text(self, media: Media, view: View, times: list[float]) -> str:
        """What stands for a media item in the prompt, with one placeholder for each run of visual tokens."""

    @abstractmethod
    def positions(self, spans: list[Span]) -> np.ndarray:
        """[axes,L]."""

    @abstractmethod
    def patch_order(self, kind: Kind) -> int:
        """The side of the blocks in whose order `decode` gives patches."""

    @abstractmethod
    def overview(self, patches: Tensor, grid: Grid) -> tuple[int, Tensor]:
        """Which of an item's t frames or tiles to show a person, and its pixels [H,W,3]."""

    def layout(self, sample: Sample, max_length: int | None = None) -> Layout:
        """Fits the sample to `max_length`; docs/data.md states the rule."""
        whole = self._layout(sample, self.resolution)
        if max_length is None or whole.tokens <= max_length:
            return whole
        answers = sample.answers

        @cache
        def fitted(last: int) -> Layout | None:
            """With the rounds up to that answer."""
            return self._fitted(sample.first(last + 1), max_length, one_round=last == answers[0])

        layout = fitted(answers[-1])
        if layout:
            return layout
        rounds = bisect_left(answers, True, key=lambda last: not fitted(last))
        layout = fitted(answers[rounds - 1]) if rounds else None
        if not layout:
            raise BadRow(TOO_LONG, f"its first round alone has over {max_length:,} tokens")
        return replace(layout, shortened=(*layout.shortened, "rounds"))

    def written(self, ids: list[int]) -> str:
        """A model's answer as text, without control tokens."""
        hidden = set(self.ids.values()) - set(self.grounding.values())
        return self.tokenizer.decode([n for n in ids if n not in hidden], clean_up_tokenization_spaces=False).strip()

    def _text(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in GROUNDING.split(text) if self.grounding else [text]:
            whole = self.grounding.get(piece)
            ids += self.plain.encode(piece, add_special_tokens=False).ids if whole is None else [whole]
        return ids

    def _fitted(self, sample: Sample, max_length: int, one_round: bool) -> Layout | None:
        """With all of its rounds, and smaller media where it needs them."""
        resolution = self.resolution
        layout = first_try = self._layout(sample, resolution)
        # Text may push the media down to half of the limit, and no further.
        if not one_round and layout.tokens - layout.visual + min(layout.visual, max_length // 2) > max_length:
            return None
        while layout.tokens > max_length:
            lower = self.smaller(resolution, layout.views) if layout.views else None
            if not lower:
                return None
            resolution = lower
            layout = self._layout(sample, resolution)
        views = list(zip(layout.views, first_try.views, strict=True))
        losses = {
            "resolution": any(new.height * new.width < old.height * old.width for new, old in views),
            "frames": any(new.frames < old.frames for new, old in views),
        }
        return replace(layout, shortened=tuple(name for name, lost in losses.items() if lost))

    def _layout(self, sample: Sample, resolution: Resolution) -> Layout:
        views = [self.view(media, resolution) for media in sample.media]
        grids = [view.grid(self.patch) for view in views]
        # No frame is later than the video's end, so no time marker is longer than this one.
        times = [
            [media.ends_at] * frames if media.kind == "video" else []
            for media, (frames, _, _) in zip(sample.media, grids, strict=True)
        ]
        spans = self._spans(sample, views, grids, times, prompt=False)
        supervised = sum(len(span.ids) for span in spans if span.supervised)
        visual = sum(len(span.ids) for span in spans if span.type != TEXT)
        return Layout(sample, views, grids, sum(len(span.ids) for span in spans), visual, supervised)

    def encode(self, layout: Layout, reader: Reader, prompt: bool = False) -> Encoded:
        """Decodes the media. A prompt ends with the start of an answer."""
        return self.assemble(layout.sample, self.decode_all(layout, reader), prompt, layout.views)

    def decode_all(self, layout: Layout, reader: Reader) -> list[Decoded]:
        return [self.decode(media, view, reader) for media, view in zip(layout.sample.media, layout.views, strict=True)]

    def assemble(
        self, sample: Sample, decoded: list[Decoded], prompt: bool, views: list[View] | None = None
    ) -> Encoded:
        """Without `views`, no picture is split into tiles."""
        whole = self.with_every_token(sample, decoded, prompt, views)
        return self.planned(whole) if self.resolution.boldness and decoded else whole

    def planned(self, whole: Encoded) -> Encoded:
        """With the plans of its media, and without the tokens that those leave out. The rest keep their positions."""
        boldness = self.resolution.boldness
        plans = [
            plan_of(patches, grid, self.patch, self.size_of[kind], boldness, kind == "video", self.patch_order(kind))
            for patches, grid, kind in zip(whole.patches, whole.grids, whole.kinds, strict=True)
        ]
        stays = whole.types == TEXT
        stays[whole.types != TEXT] = joined(plans).kept
        return replace(
            whole,
            input_ids=whole.input_ids[stays],
            supervised=whole.supervised[stays],
            types=whole.types[stays],
            positions=whole.positions[:, stays],
            plans=plans,
        )

    def with_every_token(
        self, sample: Sample, decoded: list[Decoded], prompt: bool, views: list[View] | None
    ) -> Encoded:
        grids = [grid for _, grid, _ in decoded]
        times = [times for _, _, times in decoded]
        views = views or [View(t, h * self.patch, w * self.patch) for t, h, w in grids]
        spans = self._spans(sample, views, grids, times, prompt)
        lengths = [len(span.ids) for span in spans]
        return Encoded(
            input_ids=torch.tensor([token for span in spans for token in span.ids]),
            supervised=torch.from_numpy(np.repeat([span.supervised for span in spans], lengths)),
            types=torch.from_numpy(np.repeat([span.type for span in spans], lengths)),
            positions=torch.from_numpy(self.positions(spans)),
            patches=[patches for patches, _, _ in decoded],
            grids=grids,
            kinds=[media.kind for media in sample.media],
            timestamps=[markers for markers in times if markers],
        )

    def _spans(
        self, sample: Sample, views: list[View], grids: list[Grid], times: list[list[float]], prompt: bool
    ) -> list[Span]:
        media = zip(sample.media, views, grids, times, strict=True)
        opening, parts = self.template.render(sample, prompt)
        started = self.tokenizer.bos_token and opening.startswith(self.tokenizer.bos_token)
        pieces: list[str | Span] = [Span([] if started else self.prefix), *self._markup(opening)]
        for turn, part, markup in parts:
            if turn.role == "assistant":  # on its own, as the model writes it after the prompt
                pieces.append(Span([*self.text(part or ""), self.end], turn.supervised))
            else:
                pieces += self._visual(*next(media)) if part is None else [part]
            pieces += self._markup(markup)
        spans: list[Span] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            alike: list[Any] = list(run)
            spans += [Span(self.text("".join(alike)))] if is_text else alike
        return spans

    def _markup(self, text: str, visual: Span | None = None) -> Iterator[str | Span]:
        """Text of the format's own, whose control tokens are tokens. `visual` takes the place of each placeholder."""
        for place, piece in enumerate(self.split_at_control_tokens(text)):
            if place % 2:
                yield visual if visual and self.ids[piece] == visual.ids[0] else Span([self.ids[piece]])
            elif piece:
                yield piece

    def _visual(self, media: Media, view: View, grid: Grid, times: list[float]) -> Iterator[str | Span]:
        size = self.size_of[media.kind]
        _, rows, columns = grid
        ids = [self.ids[self.chat.placeholders[media.kind]]] * count_tokens((1, rows, columns), size)
        frame = Span(ids, type=IMAGE if media.kind == "image" else VIDEO, columns=columns // size)
        return self._markup(self.media_text(media, view, times), frame)
