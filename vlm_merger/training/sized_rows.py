"""What a stage's rows cost at one block size. An elastic model has several, and its steps take them in turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from vlm_merger.data.encoding import Encoded, Layout
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import TOO_LONG, BadRow, Sample
from vlm_merger.data.store import Row, Store
from vlm_merger.families.encoder import Encoder
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.sizing import spread
from vlm_merger.training.config import StageConfig
from vlm_merger.training.memory import Memory
from vlm_merger.training.packs import Pack, pack

SURVEYED_ROWS = 1000


@dataclass(eq=False)
class SizedRows:
    store: Store
    encoder: Encoder
    memory: Memory
    teacher: "SizedRows | None" = None
    packs: bool = True  # whether samples may share a forward pass

    @property
    def pack_tokens(self) -> int:
        return self.config.pack_tokens if self.packs else 1

    @property
    def config(self) -> StageConfig:
        return self.memory.config

    @property
    def shapes(self) -> Shapes:
        return self.memory.shapes

    def layout(self, sample: Sample) -> Layout:
        """It keeps only the rounds that fit for the teacher too."""
        if not self.teacher:
            return self.fitted(sample)
        seen = self.teacher.layout(sample)
        layout = self.fitted(seen.sample)
        if "rounds" in layout.shortened:
            seen = self.teacher.layout(layout.sample)
        elif "rounds" in seen.shortened:
            layout.shortened += ("rounds",)
        return replace(layout, teacher=seen)

    def fitted(self, sample: Sample) -> Layout:
        """Within `max_length`, and within the LM's positions."""
        layout, most = self.encoder.layout(sample, self.config.max_length), self.shapes.text.max_position_embeddings
        if layout.tokens <= most or self.positions_of(layout) <= most:
            return layout
        try:
            return self.encoder.layout(sample, most)
        except BadRow as fault:
            if fault.reason != TOO_LONG:
                raise
            raise BadRow(TOO_LONG, f"its first round alone needs more than the LM's {most:,} positions") from None

    def positions_of(self, layout: Layout) -> int:
        """With M-RoPE they are fewer than the tokens, since a picture takes only as many as its longer side."""
        undecoded = [
            (torch.empty(0), grid, [media.ends_at] * grid[0] if media.kind == "video" else [])
            for media, grid in zip(layout.sample.media, layout.grids, strict=True)
        ]
        return int(self.encoder.assemble(layout.sample, undecoded, False, layout.views).positions.max()) + 1

    def encode(self, layout: Layout, reader: Reader) -> list[Encoded]:
        """For the model, and then for its teacher, which gets no patches of what both see alike."""
        decoded = self.encoder.decode_all(layout, reader)
        encoded = [self.encoder.assemble(layout.sample, decoded, False, layout.views)]
        if self.teacher and (seen := layout.teacher):
            items = zip(seen.sample.media, seen.views, self.alike(layout), decoded, strict=True)
            theirs = [
                (patches[:0], grid, times) if alike else self.teacher.encoder.decode(media, view, reader)
                for media, view, alike, (patches, grid, times) in items
            ]
            encoded.append(self.teacher.encoder.assemble(seen.sample, theirs, False, seen.views))
        return encoded

    def alike(self, layout: Layout) -> list[bool]:
        """Which media the teacher takes from the student. Under ZeRO-3, all ranks must run the ViT equally often."""
        assert layout.teacher
        views = zip(layout.views, layout.teacher.views, strict=True)
        return [self.config.zero < 3 and ours == theirs for ours, theirs in views]

    def pack(self, encoded: Sequence[list[Encoded]]) -> Pack:
        """Samples without media come last, where a frozen head takes no gradient for them."""
        encoded = sorted(encoded, key=lambda views: not views[0].grids)
        whole = pack([views[0] for views in encoded], self.encoder)
        if self.teacher:
            whole.teacher = self.teacher.pack([views[1:] for views in encoded])
            assert whole.targets.equal(whole.teacher.targets)
        return whole

    def flops(self, layout: Layout) -> float:
        flops = self.shapes.flops(layout.grids, layout.tokens, layout.supervised)
        total = flops.training("llm" in self.config.train and not self.config.lora, "vision" in self.config.train)
        if self.teacher and (seen := layout.teacher):
            total += self.teacher.shapes.flops(seen.grids, seen.tokens, seen.supervised).forward
        return total

    @cached_property
    def survey(self) -> list[tuple[Row, Layout | None]]:
        """Rows from all over the set, each with its layout, or None where it is too long."""

        def layout(row: Row) -> Layout | None:
            try:
                return self.layout(row.sample)
            except BadRow:
                return None

        rows = [self.store[position] for position in spread(len(self.store), min(len(self.store), SURVEYED_ROWS))]
        return [(row, layout(row)) for row in rows]

    @property
    def largest_pack(self) -> int:
        """In tokens: the limit, unless a rank's share of the longest samples stays below it."""
        longest = max(layout.tokens for _, layout in self.survey if layout)
        share = longest * math.ceil(min(self.config.batch_size, len(self.store)) / self.memory.ranks)
        return max(longest, min(self.pack_tokens, share))

    def needs(self, capacity: float) -> tuple[float, int]:
        """A rank's peak bytes, and the layers that it recomputes to stay within `capacity`."""
        recomputed = self.memory.layers_to_recompute(self.largest_pack, capacity)
        return self.memory.peak(self.largest_pack, recomputed), recomputed
