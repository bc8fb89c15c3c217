"""The savings that need no training, in every combination that gives a model other input."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from statistics import mean

from vlm_merger.data.media import Reader
from vlm_merger.estimates.equal_tokens import Changes, Smaller
from vlm_merger.estimates.skipping import cost_of
from vlm_merger.estimates.workload import Workload
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.questions import Question
from vlm_merger.model.errors import UserError
from vlm_merger.model.plan import LEVELS
from vlm_merger.support.reuse import Kept, key_of

PICTURE_SHARES = (0.8, 0.55, 0.4, 0.25, 0.15, 0.1, 0.05, 0.025)  # of the full tokens
FRAME_SHARES = (0.5, 0.25)  # fewer, since each meets every number of frames
WORTH_SKIPPING = 0.95  # a bolder plan must leave less than this of the FLOPs or of the tokens


@dataclass(frozen=True, eq=False)
class Candidate:
    model: int  # its place among those that were given
    changes: Changes
    detail: tuple[float, ...]  # how much it sees: of pixels, of frames and so on
    is_stock: bool  # whether it runs without code of ours
    flops: float  # these two are means over the timed questions
    tokens: float
    answerer: Answerer = field(repr=False)

    def sees_no_more_than(self, other: "Candidate") -> bool:
        pairs = zip(self.detail, other.detail, strict=True)
        return self.model == other.model and all(ours <= theirs for ours, theirs in pairs)


def fewer_frames(answerer: Answerer, workload: Workload) -> Iterator[Changes]:
    """By halves: a cap, which cuts only long videos, and a rate, which thins all."""
    yield {}
    encoder = answerer.encoder
    most = max(encoder.view(item, encoder.resolution).frames for item in workload.media)
    step = encoder.frames_per_patch
    for halvings in range(1, math.ceil(math.log2(most / step)) + 1):
        yield {"max_frames": step * math.ceil(most / step / 2**halvings)}
        yield {"fps": encoder.resolution.fps / 2**halvings}


def sizes_of(answerer: Answerer, workload: Workload, budgets: Sequence[float] = ()) -> list[Changes]:
    """The model as it is, and then each size and number of frames that gives other patches. No file is read.

    `budgets` are tokens for the mean sample, in the place of the usual shares.
    """
    smaller = Smaller(answerer.source, workload, vars(answerer.encoder.resolution))
    media = workload.media
    shares = PICTURE_SHARES if any(item.kind == "image" for item in media) else FRAME_SHARES
    ladder = smaller.ladder(budgets or [share * smaller.tokens() for share in shares])
    found: dict[object, Changes] = {}
    for frames, size in product(fewer_frames(answerer, workload), ladder):
        changes = size | frames
        resolution = answerer.preprocessing.at(**changes).pixels.resolution
        grids = tuple(answerer.encoder.view(item, resolution).grid(answerer.encoder.patch) for item in media)
        found.setdefault(grids, changes)
    return list(found.values())


def boldness_levels(answerer: Answerer) -> list[int]:
    own = answerer.encoder.resolution.boldness
    with suppress(UserError):  # some mergers cannot follow a plan
        answerer.source.config.spec.require_plannable()
        return list(range(own, max(LEVELS) + 1))
    return [own]


def costs_by_boldness(answerer: Answerer, timed: Sequence[Question]) -> list[tuple[int, float, float]]:
    """Each level, with its mean FLOPs and visual tokens."""
    unplanned = answerer.at(boldness=0)
    wholes = [unplanned.encode(question.sample, Reader(question.roots)) for question in timed]
    found = []
    for level in boldness_levels(answerer):
        encoder = answerer.at(boldness=level).encoder
        costs = [cost_of([encoder.planned(whole) if level else whole], answerer.source.shapes) for whole in wholes]
        flops, tokens = mean(cost["prefill_flops"] for cost in costs), mean(cost["visual_tokens"] for cost in costs)
        found.append((level, flops, tokens))
    return found


def candidates_of(
    model: int,
    answerer: Answerer,
    workload: Workload,
    timed: Sequence[Question],
    kept: Kept,
    budgets: Sequence[float] = (),
) -> Iterator[Candidate]:
    """The first is the model as it is."""
    for size in sizes_of(answerer, workload, budgets):
        sized = answerer.at(**size)
        last = None
        costs = kept.made(key_of("costs", sized, timed), lambda: costs_by_boldness(sized, timed))  # noqa: B023
        for level, flops, tokens in costs:
            if last and flops >= WORTH_SKIPPING * last.flops and tokens >= WORTH_SKIPPING * last.tokens:
                continue
            changes = size | {"boldness": level} if last else size
            own = answerer.at(**changes) if last else sized
            resolution = own.encoder.resolution
            pixels = resolution.max_pixels, resolution.max_frame_pixels, -resolution.shrink
            detail = *pixels, resolution.max_frames, resolution.fps, -level
            is_stock = own.source.keeps_stock_processor(resolution)
            is_stock = is_stock and own.preprocessing.stock_settings(workload.media) is not None
            last = Candidate(model, changes, detail, is_stock, flops, tokens, own)
            yield last
