"""A language model's run as far as it is known without weights: its sequences, steps and identity."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from vlm_merger.checkpoints.record import LanguageRecord
from vlm_merger.data.plan import Plan, spread_step
from vlm_merger.engine.job import BaseJob, require_extra
from vlm_merger.engine.trainer import Packed, RankBatch
from vlm_merger.language.corpus import Corpus, corpus_folder
from vlm_merger.language.needles import TASKS, Needles, Problem, TooShort
from vlm_merger.language.recipe import LMConfig, LMRecipe
from vlm_merger.language.texts import vocabulary_fingerprint
from vlm_merger.model.errors import UserError
from vlm_merger.model.lm_modeling import SparseLMConfig, SparseLMForCausalLM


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


def flops_of(recipe: LMRecipe, architecture: SparseLMConfig, parameters: int, length: int) -> float:
    """Of training on one sequence: its weights' products, and its attention without the summaries."""
    shape, spec = recipe.model, architecture.attention_spec()
    weights = parameters - (not shape.tied) * shape.width * architecture.vocab_size
    most = length if spec.kind == "full" else spec.window + spec.block * (0.5 + spec.top_k * spec.retrieves)
    read = min(most, length)
    pairs = read * (length - read / 2)
    return 6 * weights * length + 12 * shape.layers * shape.heads * shape.head_width * pairs


def parameters_of(architecture: SparseLMConfig) -> int:
    with torch.device("meta"):
        return SparseLMForCausalLM(architecture).num_parameters()


class LMJob(BaseJob):
    """A row is `length` tokens of the corpus. The last rows are held out."""

    config: LMConfig

    def __init__(self, config: LMConfig) -> None:
        self.config, self.out, self.corpus = config, Path(config.out), Corpus(corpus_folder(config))
        rows, tokenizer = (len(self.corpus) - 1) // config.length, self.corpus.tokenizer
        if rows <= config.held_out:
            raise UserError(
                f"{', '.join(config.data)} has {len(self.corpus):,} tokens: too few for one row of {config.length:,} "
                f"to train on and {config.held_out} to hold out."
            )
        self.held_out = range(rows - config.held_out, rows)
        self.plan = Plan(self.held_out.start, config.batch_size, config.seed)
        self.steps = config.step_count(self.plan.steps_per_epoch)
        self.architecture = config.architecture(max(tokenizer.get_vocab().values()) + 1, tokenizer.eos_token_id)
        self.needles = Needles(tokenizer)
        self.parameters = parameters_of(self.architecture)

    def check(self) -> None:
        TextSteps(self, self.plan.rows_of, range(1))[0]  # its sequences are the shortest
        for extra in self.config.report_to:
            require_extra(extra)

    def length_at(self, step: int) -> int:
        return self.config.length_at(step / self.steps)

    def flops(self, length: int) -> float:
        return flops_of(self.config, self.architecture, self.parameters, length)

    @cached_property
    def identity(self) -> dict[str, Any]:
        recipe = self.config.model_dump(mode="json", include=set(LMRecipe.model_fields) - {"epochs"})
        return {"data": self.corpus.fingerprint, **recipe | {"steps": self.steps}}

    def record(self, step: int, folder: Path) -> LanguageRecord:
        return LanguageRecord(
            step=step,
            steps=self.steps,
            dtype=self.config.dtype,
            history=[self.history_entry(step)],
            language_model=self.architecture.to_diff_dict(),
            vocabulary=vocabulary_fingerprint(self.corpus.tokenizer),
        )
