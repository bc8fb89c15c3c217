"""Many questions, dealt into units: what one process answers at a time, and what a stopped evaluation keeps."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vlm_merger.data.encoding import Encoded, View
from vlm_merger.data.media import Reader
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import BadRow, Media, Sample
from vlm_merger.families.encoder import Decoded, Encoder
from vlm_merger.support.files import digest, stamp

UNIT_BATCHES = 4  # a unit's prompts are sorted by length, so more of them mean less padding
UNIT_PATCHES = 2**19  # it holds its decoded media: this many patches are 0.8 GB


class Question(NamedTuple):
    sample: Sample  # it ends with the user's turn
    roots: Roots
    limit: int  # of the answer, in tokens

    @property
    def identity(self) -> str:
        return digest(
            [turn.stored() for turn in self.sample.turns], list(map(self.key_of, self.sample.media)), self.limit
        )

    def key_of(self, media: Media) -> str:
        """Equal only for the same bytes, read in the same way."""
        places = [
            hashlib.sha256(place["data"]).hexdigest()
            if "data" in place
            else (place, file := self.roots.file_of(place), file and stamp(file))
            for place in media.places
        ]
        return digest(media.stored() | {"places": places}, media.content_hash)


class Outcome(NamedTuple):
    text: str = ""
    cut: bool = False  # whether the limit ended it
    visual_tokens: int = 0
    fault: BadRow | None = None  # why there is no answer


def units_of(questions: Sequence[Question], encoder: Encoder, batch_size: int) -> list[list[int]]:
    """Questions with the same first picture stay together. The longest come first, so memory runs out early if at all.

    The number of processes plays no part, so it cannot change a batch, and with that a result.
    """
    tokens, groups = [0] * len(questions), defaultdict(list)
    patches: list[dict[object, int]] = [{} for _ in questions]  # of each question's media
    for number, question in enumerate(questions):
        hashes = [
            question.key_of(media) if media.content_hash is None else media.content_hash
            for media in question.sample.media
        ]
        groups[hashes[0] if hashes else (number,)].append(number)
        with suppress(BadRow):  # it is reported when it is answered
            layout = encoder.layout(question.sample)
            tokens[number] = layout.tokens
            patches[number] = {
                content_hash: t * h * w for content_hash, (t, h, w) in zip(hashes, layout.grids, strict=True)
            }
    units: list[list[int]] = []
    held: dict[object, int] = {}
    for group in sorted(groups.values(), key=lambda group: -max(tokens[number] for number in group)):
        for number in group:
            is_full = not units or (number == group[0] and len(units[-1]) >= UNIT_BATCHES * batch_size)
            if is_full or (patches[number].keys() - held and sum((held | patches[number]).values()) > UNIT_PATCHES):
                units.append([])
                held = {}
            units[-1].append(number)
            held |= patches[number]
    return units


@dataclass
class SharedMedia:
    """Encodes questions so that the same pixels are one tensor, also where they come from copies of a file."""

    encoder: Encoder

    def __post_init__(self) -> None:
        self.by_place: dict[tuple[str, View], Decoded] = {}
        self.by_content: dict[object, Tensor] = {}

    def decode(self, question: Question, media: Media, view: View) -> Decoded:
        if (place := (question.key_of(media), view)) not in self.by_place:
            reader = Reader(question.roots, show=self.encoder.show)
            patches, grid, times = self.encoder.decode(media, view, reader)
            content = hashlib.sha256(patches.contiguous().numpy().data).digest(), grid, media.kind
            self.by_place[place] = self.by_content.setdefault(content, patches), grid, times
        return self.by_place[place]

    def encode(self, question: Question) -> Encoded:
        sample, views = question.sample, self.encoder.layout(question.sample).views
        decoded = [self.decode(question, media, view) for media, view in zip(sample.media, views, strict=True)]
        return self.encoder.assemble(sample, decoded, True, views)
