"""From a step's rows to a rank's packs: samples laid end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vlm_merger.data.encoding import TEXT, Encoded, Grid, Layout
from vlm_merger.data.media import Reader
from vlm_merger.data.plan import spread_step
from vlm_merger.data.sample import TOO_LONG, BadRow, Media, Sample, Turn
from vlm_merger.data.store import Row, Store
from vlm_merger.engine.job import RankBatch
from vlm_merger.families.encoder import Encoder
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.plan import joined
from vlm_merger.model.sizing import spread
from vlm_merger.training.config import StageConfig

SURVEYED_ROWS = 1000


@dataclass
class Pack:
    input_ids: Tensor  # [L]
    positions: Tensor  # [axes,L]; each sample counts from 0
    visual: Tensor  # [L], bool
    patches: Tensor  # [N,P] uint8: pictures and videos alike, in the order of their tokens
    predicting: Tensor  # [S]: the positions before a supervised token
    targets: Tensor  # [S]
    lengths: list[int]
    grids: list[Grid]
    size: int  # of the blocks
    seeing: Tensor  # the positions from each sample's first visual token on
    seeing_targets: int  # no target after this many is predicted from one of those
    shared: list[bool]  # for each media item: whether its patches are only in the student's pack
    offsets: Tensor | None = None  # [N] and
    kept: Tensor | None = None  # [B]: the plan, where repeats are skipped
    teacher: "Pack | None" = None  # the same samples, as the teacher sees them

    def counts(self) -> dict[str, int]:
        visual = int(self.visual.sum())
        return {"tokens": len(self.input_ids), "visual_tokens": visual, "supervised_tokens": len(self.targets)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pack":
        tensors = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, teacher=self.teacher and self.teacher.map(change))  # type: ignore[arg-type]


def filler(encoder: Encoder) -> Encoded:
    """One blank block with nothing supervised."""
    blank = torch.zeros(encoder.size**2, 3 * encoder.frames_per_patch * encoder.patch**2, dtype=torch.uint8)
    sample = Sample([Turn("user", [None])], [Media("image", [])])
    return encoder.assemble(sample, [(blank, (1, encoder.size, encoder.size), [])], prompt=False)


def pack(samples: Sequence[Encoded], encoder: Encoder) -> Pack:
    """Every pack has media, since ZeRO needs every rank to run the tower and the mergers once for each."""
    if not any(sample.grids for sample in samples):
        samples = [*samples, filler(encoder)]
    input_ids = torch.cat([sample.input_ids for sample in samples])
    supervised = torch.cat([sample.supervised for sample in samples]).nonzero().flatten()
    seeing = torch.cat([(sample.types != TEXT).cumsum(0) > 0 for sample in samples])
    plans = [plan for sample in samples for plan in sample.plans]
    offsets, kept = joined(plans) if plans else (None, None)
    return Pack(
        input_ids=input_ids,
        positions=torch.cat([sample.positions for sample in samples], dim=1),
        visual=torch.cat([sample.types for sample in samples]) != TEXT,
        patches=torch.cat([patches for sample in samples for patches in sample.patches]),
        predicting=supervised - 1,  # never another sample's position: none begins with a supervised token
        targets=input_ids[supervised],
        lengths=[len(sample.input_ids) for sample in samples],
        grids=[grid for sample in samples for grid in sample.grids],
        size=encoder.size,
        seeing=seeing.nonzero().flatten(),
        seeing_targets=max(seeing[supervised - 1].nonzero().flatten().tolist(), default=-1) + 1,
        shared=[not len(patches) for sample in samples for patches in sample.patches],
        offsets=offsets,
        kept=kept,
    )


@dataclass(eq=False)
class Packer:
    """A stage's rows at one block size. An elastic model has several, and its steps take them in turn."""

    config: StageConfig
    store: Store  # of the training rows
    encoder: Encoder
    shapes: Shapes
    pack_tokens: int
    teacher: "Packer | None" = None

    def batch(self, rows: Sequence[Row], rank: int, ranks: int) -> RankBatch:
        """Every rank lays out all the rows, which needs no decoding, and then decodes its own."""
        batch = RankBatch([row.name for row in rows])
        usable = []
        for row in rows:
            try:
                usable.append((row, self.layout(row.sample)))
            except BadRow as fault:
                if fault.reason == TOO_LONG:
                    batch.too_long.append(f"{row.name}: {fault}")
                elif rank == 0:  # the ranks' lists of these are joined
                    batch.skipped.append(f"{row.name}: {fault}")
        costs = [self.flops(layout) for _, layout in usable]
        tokens = [layout.tokens for _, layout in usable]
        by_rank = spread_step(costs, tokens, ranks, self.pack_tokens)
        batch.shortened.update(loss for _, layout in usable for loss in layout.shortened)
        batch.largest_pack = max(sum(tokens[item] for item in items) for packs in by_rank for items in packs)

        for items in by_rank[rank]:
            samples = []
            for item in items:
                row, layout = usable[item]
                try:
                    reader = Reader(row.roots, self.config.video.backend, self.config.video.timeout)
                    samples.append(self.encode(layout, reader))
                except BadRow as fault:
                    batch.skipped.append(f"{row.name}: {fault}")
            batch.packs.append(self.pack(samples))
        return batch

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
        layout = self.encoder.layout(sample, self.config.max_length)
        most = self.shapes.text.max_position_embeddings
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
        return int(self.encoder.with_every_token(layout.sample, undecoded, False, layout.views).positions.max()) + 1

    def encode(self, layout: Layout, reader: Reader) -> list[Encoded]:
        """For the model, and then for its teacher, which gets no patches of what both see alike."""
        decoded = self.encoder.decode_all(layout, reader)
        encoded = [self.encoder.assemble(layout.sample, decoded, False, layout.views)]
        if self.teacher and layout.teacher:
            seen = layout.teacher
            # Under ZeRO-3, all ranks must run the ViT equally often. Under a plan, its features are not the stock ones.
            planned = self.encoder.resolution.boldness or self.teacher.encoder.resolution.boldness
            may_share = self.config.zero < 3 and not planned
            theirs = []
            for media, view, own_view, own in zip(seen.sample.media, seen.views, layout.views, decoded, strict=True):
                if view == own_view and may_share:
                    patches, grid, times = own
                    theirs.append((patches[:0], grid, times))
                else:
                    theirs.append(self.teacher.encoder.decode(media, view, reader))
            encoded.append(self.teacher.encoder.assemble(seen.sample, theirs, False, seen.views))
        return encoded

    def pack(self, encoded: Sequence[list[Encoded]]) -> Pack:
        """Samples without media come last, where a frozen head takes no gradient for them."""
        encoded = sorted(encoded, key=lambda views: not views[0].grids)
        whole = pack([views[0] for views in encoded], self.encoder)
        if self.teacher:
            whole.teacher = self.teacher.pack([views[1:] for views in encoded])
            assert whole.targets.equal(whole.teacher.targets)
        return whole

    def flops(self, layout: Layout) -> float:
        """Of training on the sample, as far as that is known before it is packed."""
        flops = self.shapes.flops(layout.grids, layout.tokens, layout.supervised)
        total = flops.training(self.config.llm_trains, self.config.vision_trains)
        if self.teacher and layout.teacher:
            seen = layout.teacher
            total += self.teacher.shapes.flops(seen.grids, seen.tokens, seen.supervised).forward
        return total

    @cached_property
    def survey(self) -> list[tuple[Row, Layout | BadRow]]:
        """Rows from all over the set, each with its layout, or with why it has none."""
        found: list[tuple[Row, Layout | BadRow]] = []
        for position in spread(len(self.store), min(len(self.store), SURVEYED_ROWS)):
            row = self.store[position]
            try:
                found.append((row, self.layout(row.sample)))
            except BadRow as fault:
                found.append((row, fault))
        return found

    @property
    def surveyed_layouts(self) -> list[Layout]:
        return [layout for _, layout in self.survey if isinstance(layout, Layout)]
