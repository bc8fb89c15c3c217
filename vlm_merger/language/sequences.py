"""Turns a step's rows of the corpus into one rank's packs, with needle problems mixed in."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from vlm_merger.data.plan import spread_step
from vlm_merger.engine.share import Packed, RankBatch
from vlm_merger.language.needles import TASKS, Needles, Problem, TooShort

if TYPE_CHECKING:
    from vlm_merger.language.job import LMJob


class Sequence(NamedTuple):
    tokens: list[int]  # one more than the model reads
    supervised: list[int]  # places in them


class TextPack(NamedTuple):
    input_ids: Tensor  # [B,L]
    predicting: Tensor  # [S], among the B·L positions
    targets: Tensor  # [S]

    @classmethod
    def of(cls, sequences: list[Sequence], length: int) -> "TextPack":
        """A rank without work still runs a sequence, since ZeRO moves in lockstep."""
        sequences = sequences or [Sequence([0] * (length + 1), [])]
        tokens = torch.tensor([sequence.tokens for sequence in sequences])
        places = [row * length + at - 1 for row, sequence in enumerate(sequences) for at in sequence.supervised]
        predicting = torch.tensor(places, dtype=torch.long)
        return cls(tokens[:, :-1].contiguous(), predicting, tokens[:, 1:].flatten()[predicting])

    def map(self, change: Callable[[Tensor], Tensor]) -> "TextPack":
        return TextPack(*map(change, self))


def training_problem(needles: Needles, text: list[int], rng: Random) -> Problem:
    """Of any task that fits in the place of `text`. It asks for every needle, if there is room."""
    for task in rng.sample(list(TASKS.values()), len(TASKS)):
        for asked in range(task.needles, 0, -1):
            with suppress(TooShort):
                return needles.problem(task, text, len(text), rng, asked)
    raise TooShort(f"No needle fits in {len(text) - 1} tokens. Raise length or ramp.start.")


@dataclass(eq=False)
class TextSteps(Dataset[RankBatch]):
    job: "LMJob"
    rows_of: Callable[[int], list[int]]
    numbers: range
    rank: int = 0
    ranks: int = 1
    training: bool = True  # or else whole rows of plain text

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, position: int) -> RankBatch:
        job, step = self.job, self.numbers[position]
        rows, length = self.rows_of(step), job.length_at(step) if self.training else job.config.length
        sizes = [job.config.length] * len(rows)
        packs: list[Packed] = [
            TextPack.of([found for item in items for found in self.sequences(step, rows[item], length)], length)
            for items in spread_step(sizes, sizes, self.ranks, job.config.pack_tokens)[self.rank]
        ]
        return RankBatch(packs, rows=[f"row {row}" for row in rows])

    def sequences(self, step: int, row: int, length: int) -> Iterator[Sequence]:
        config = self.job.config
        text = self.job.corpus.read(row * config.length, config.length + 1)
        rng = Random(f"{config.seed} {step} {row}")
        for start in range(0, len(text) - length, length):
            tokens, supervised = text[start : start + length + 1], list(range(1, length + 1))
            if self.training and rng.random() < config.needles.share:
                tokens, questions = training_problem(self.job.needles, tokens, rng)
                if config.needles.answers_only:
                    supervised = [at for asked in questions for at in range(asked.answer.start, asked.answer.stop)]
            yield Sequence(tokens, supervised)
