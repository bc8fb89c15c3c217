"""The one way from a conversation to tensors, for training, evaluation and `ask`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from vlm_merger.costs import Grid
from vlm_merger.data import chat
from vlm_merger.data.grids import View, smaller, view_of
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow, Kind, Media, Sample
from vlm_merger.model.processing import resize
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution

TEXT, IMAGE, VIDEO = 0, 1, 2  # transformers' mm_token_type_ids


@dataclass
class Layout:
    """A sample's share of a step, known without decoding. `tokens` may exceed the final count by a few digits."""

    sample: Sample
    views: list[View]
    grids: list[Grid]
    tokens: int
    visual: int
    supervised: int
    shortened: tuple[str, ...] = ()  # what it lost to the length limit: "resolution", "frames", "rounds"
    teacher: "Layout | None" = None  # the same rounds, as a teacher sees them


@dataclass
class Encoded:
    input_ids: Tensor  # [L]
    supervised: Tensor  # [L], bool
    types: Tensor  # [L]
    positions: Tensor  # [3,L], for M-RoPE
    patches: list[Tensor]  # for each media item, [N, 3·2·p²] uint8
    grids: list[Grid]
    kinds: list[str]
    timestamps: list[list[float]]  # for each video, the time of each pair of frames


@dataclass
class Span:
    """A run of tokens of one type. Visual ones are `rows` × `columns` blocks."""

    ids: Sequence[int]
    supervised: bool = False
    type: int = TEXT
    columns: int = 0


def pair_times(times: list[float]) -> list[float]:
    times = times + times[-1:] * (len(times) % FRAMES_PER_PATCH)
    return [(first + second) / 2 for first, second in zip(times[::2], times[1::2], strict=True)]


class Encoder:
    def __init__(
        self, tokenizer: Any, resolution: Resolution, patch: int, size: int, video_size: int | None = None
    ) -> None:
        self.tokenizer, self.resolution, self.patch, self.size = tokenizer, resolution, patch, size
        self.size_of: dict[Kind, int] = {"image": size, "video": video_size or size}
        self.ids = {token: tokenizer.convert_tokens_to_ids(token) for token in chat.CONTROL_TOKENS}
        self.prefix = tokenizer("")["input_ids"]  # a Llama tokenizer's start token
        # A copy that reads control tokens in users' text as plain text.
        plain = copy.deepcopy(tokenizer.backend_tokenizer)
        plain.encode_special_tokens = True
        plain.no_truncation()
        plain.no_padding()
        self.text = lru_cache(maxsize=4096)(lambda text: plain.encode(text, add_special_tokens=False).ids)

    def layout(self, sample: Sample, max_length: int | None = None) -> Layout:
        """Fits the sample to `max_length`; docs/data.md states the rule."""
        whole = self._layout(sample, self.resolution)
        if max_length is None or whole.tokens <= max_length:
            return whole
        for last in reversed(sample.answers):
            first_try = self._layout(sample.first(last + 1), self.resolution)
            visual = first_try.visual
            # Text may push the media down to half of the limit, and no further.
            if last != sample.answers[0] and first_try.tokens - visual + min(visual, max_length // 2) > max_length:
                continue
            layout, resolution = first_try, self.resolution
            while layout.tokens > max_length and layout.views and (lower := smaller(resolution, layout.views)):
                layout, resolution = self._layout(layout.sample, lower), lower
            if layout.tokens <= max_length:
                views = list(zip(layout.views, first_try.views, strict=True))
                losses = {
                    "resolution": any(new.height * new.width < old.height * old.width for new, old in views),
                    "frames": any(new.frames < old.frames for new, old in views),
                    "rounds": last != sample.answers[-1],
                }
                return replace(layout, shortened=tuple(name for name, lost in losses.items() if lost))
        raise BadRow("too long", f"its first round alone has over {max_length:,} tokens")

    def _layout(self, sample: Sample, resolution: Resolution) -> Layout:
        views = [view_of(media, resolution, self.patch * self.size_of[media.kind]) for media in sample.media]
        grids = [view.grid(self.patch) for view in views]
        # No frame is later than the video's end, so no time marker is longer than this one.
        times = [
            [m.frames / m.fps] * g[0] if m.kind == "video" else [] for m, g in zip(sample.media, grids, strict=True)
        ]
        spans = self._spans(sample, grids, times, prompt=False)
        supervised = sum(len(span.ids) for span in spans if span.supervised)
        visual = sum(len(span.ids) for span in spans if span.type != TEXT)
        return Layout(sample, views, grids, sum(len(span.ids) for span in spans), visual, supervised)

    def encode(self, layout: Layout, reader: Reader, prompt: bool = False) -> Encoded:
        """Decodes the media. A prompt ends with the start of an answer."""
        decoded = [self._patches(m, view, reader) for m, view in zip(layout.sample.media, layout.views, strict=True)]
        return self.assemble(layout.sample, decoded, prompt)

    def assemble(self, sample: Sample, decoded: list[tuple[Tensor, Grid, list[float]]], prompt: bool) -> Encoded:
        """`decoded` holds each media item's patches, grid and time markers."""
        grids, times = [grid for _, grid, _ in decoded], [times for _, _, times in decoded]
        spans = self._spans(sample, grids, times, prompt)
        lengths = [len(span.ids) for span in spans]
        return Encoded(
            input_ids=torch.tensor([token for span in spans for token in span.ids]),
            supervised=torch.from_numpy(np.repeat([span.supervised for span in spans], lengths)),
            types=torch.from_numpy(np.repeat([span.type for span in spans], lengths)),
            positions=torch.from_numpy(rope_positions(spans)),
            patches=[patches for patches, _, _ in decoded],
            grids=grids,
            kinds=[media.kind for media in sample.media],
            timestamps=[markers for markers in times if markers],
        )

    def _patches(self, media: Media, view: View, reader: Reader) -> tuple[Tensor, Grid, list[float]]:
        def shrink(frame: np.ndarray) -> Tensor:
            return resize(torch.from_numpy(np.ascontiguousarray(frame)).permute(2, 0, 1), (view.height, view.width))

        frames, times = reader.decode(media, view.frames, shrink)
        frames += frames[-1:] * (len(frames) % FRAMES_PER_PATCH)
        size = self.size_of[media.kind]
        patches = rearrange(
            torch.stack(frames),
            "(t f) c (h i p) (w j q) -> (t h w i j) (c f p q)",
            f=FRAMES_PER_PATCH, i=size, j=size, p=self.patch, q=self.patch,
        )  # fmt: skip
        return patches, replace(view, frames=len(frames)).grid(self.patch), pair_times(times)

    def _spans(self, sample: Sample, grids: list[Grid], times: list[list[float]], prompt: bool) -> list[Span]:
        media = iter(zip(sample.media, grids, times, strict=True))
        start, end = Span([self.ids[chat.TURN_START]]), self.ids[chat.TURN_END]
        pieces: list[str | Span] = [Span(self.prefix)]
        for turn in sample.turns:
            pieces += [start, f"{turn.role}\n"]
            if turn.role == "assistant":  # on its own, as the model writes it after the prompt
                pieces.append(Span([*self.text(turn.text), end], turn.supervised))
            else:
                for part in turn.parts:
                    pieces += self._visual(*next(media)) if part is None else [part]
                pieces.append(Span([end]))
            pieces.append("\n")
        if prompt:
            pieces += [start, "assistant\n"]
        spans: list[Span] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            alike: list[Any] = list(run)
            spans += [Span(self.text("".join(alike)))] if is_text else alike
        return spans

    def _visual(self, media: Media, grid: Grid, times: list[float]) -> list[str | Span]:
        rows, columns = (side // self.size_of[media.kind] for side in grid[1:])
        token, kind = (chat.IMAGE, IMAGE) if media.kind == "image" else (chat.VIDEO, VIDEO)
        blocks = Span([self.ids[token]] * (rows * columns), type=kind, columns=columns)
        frame: list[str | Span] = [Span([self.ids[chat.VISION_START]]), blocks, Span([self.ids[chat.VISION_END]])]
        return frame if media.kind == "image" else [piece for t in times for piece in (f"<{t:.1f} seconds>", *frame)]


def rope_positions(spans: list[Span]) -> np.ndarray:
    """[3,L]: text counts on along all three axes; a frame keeps its time and counts its rows and columns."""
    positions, start = [], 0
    for span in spans:
        index = np.arange(len(span.ids))
        offsets = np.stack([index] * 3 if span.type == TEXT else [0 * index, *np.divmod(index, span.columns)])
        positions.append(start + offsets)
        start += offsets.max(initial=-1) + 1
    return np.concatenate(positions, axis=1)


def normalise(patches: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """uint8 [N, 3·2·p²] → float32, with the processor's arithmetic."""
    shift, scale = (torch.tensor(values, device=patches.device).view(3, 1) * 255 for values in (mean, std))
    return patches.unflatten(1, (3, -1)).float().sub_(shift).div_(scale).flatten(1)
