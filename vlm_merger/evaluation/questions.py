"""Questions and their outcomes, and the groups in which one process answers them."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from vlm_merger.data.encoding import Encoded, View
from vlm_merger.data.media import Reader
from vlm_merger.data.media_files import Roots, blaming
from vlm_merger.data.sample import BadRow, Media, Place, Sample
from vlm_merger.families.encoder import Decoded, Encoder
from vlm_merger.support.reuse import key_of

GROUP_BATCHES = 4  # a group's prompts are sorted by length, so more of them mean less padding
GROUP_PATCHES = 2**19  # a group holds its decoded media: this many patches are 0.8 GB


@dataclass(frozen=True)
class Question:
    sample: Sample  # it ends with the user's turn
    roots: Roots
    limit: int  # of the answer, in tokens
    margin: bool = False  # whether its media are read with one

    @property
    def inputs(self) -> list[Any]:
        """Its media count as they are now, wherever they lie. A file that is gone raises `BadRow`."""
        return [self.sample.turns, [self.media_key(media) for media in self.sample.media], self.limit]

    def media_key(self, media: Media) -> str:
        contents = [self.content_at(place) for place in media.places]
        # The hash is of the content when the row was prepared. If that has changed, the row has no answer.
        key = key_of(replace(media, places=[]), contents, media.content_hash)
        return key_of(key, "margin") if self.margin else key

    def content_at(self, place: Place) -> str:
        with blaming(place):
            file = self.roots.open(place)
            return key_of(Path(file) if isinstance(file, str) else file.read())


class Outcome(NamedTuple):
    text: str = ""
    cut: bool = False  # whether the limit ended it
    tokens: int = 0  # the visual ones; a server counts the whole prompt's
    fault: BadRow | None = None  # why there is no answer


def groups_of(questions: Sequence[Question], encoder: Encoder, batch_size: int) -> list[list[int]]:
    """Questions with the same first picture stay together. The longest come first, so memory runs out early if at all.

    The number of processes plays no part, so it cannot change a batch, and with that a result.
    """
    tokens = [0] * len(questions)
    patches: list[dict[object, int]] = [{} for _ in questions]  # of each question's media
    by_picture: dict[object, list[int]] = defaultdict(list)
    for number, question in enumerate(questions):
        pictures = [media.content_hash or question.media_key(media) for media in question.sample.media]
        by_picture[pictures[0] if pictures else (number,)].append(number)
        with suppress(BadRow):  # it is reported when it is answered
            layout = encoder.layout(question.sample)
            tokens[number] = layout.tokens
            patches[number] = {picture: t * h * w for picture, (t, h, w) in zip(pictures, layout.grids, strict=True)}

    groups: list[list[int]] = []
    held: dict[object, int] = {}
    for numbers in sorted(by_picture.values(), key=lambda numbers: -max(tokens[number] for number in numbers)):
        for number in numbers:
            is_full = not groups or (number == numbers[0] and len(groups[-1]) >= GROUP_BATCHES * batch_size)
            has_new_media = patches[number].keys() - held
            if is_full or (has_new_media and sum((held | patches[number]).values()) > GROUP_PATCHES):
                groups.append([])
                held = {}
            groups[-1].append(number)
            held |= patches[number]
    return groups


class SharedMedia:
    """Encodes questions so that the same pixels are one tensor, also where they come from copies of a file."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.by_file: dict[tuple[str, View], Decoded] = {}
        self.by_pixels: dict[object, Tensor] = {}

    def decode(self, question: Question, media: Media, view: View) -> Decoded:
        file = question.media_key(media), view
        if file not in self.by_file:
            reader = Reader(question.roots, show=self.encoder.show, margin=question.margin)
            patches, grid, times = self.encoder.decode(media, view, reader)
            pixels = hashlib.sha256(patches.contiguous().numpy().data).digest(), grid, media.kind
            self.by_file[file] = self.by_pixels.setdefault(pixels, patches), grid, times
        return self.by_file[file]

    def encode(self, question: Question) -> Encoded:
        sample = question.sample
        views = self.encoder.layout(sample).views
        decoded = [self.decode(question, media, view) for media, view in zip(sample.media, views, strict=True)]
        return self.encoder.assemble(sample, decoded, True, views)
