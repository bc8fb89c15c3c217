"""Everything about a language model's run that is known without building its weights."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vlm_merger.checkpoints.record import LanguageRecord
from vlm_merger.data.plan import Plan
from vlm_merger.engine.job import BaseJob, require_extra
from vlm_merger.errors import UserError
from vlm_merger.language.configuration import SparseLMConfig
from vlm_merger.language.corpus import Corpus, corpus_folder
from vlm_merger.language.modeling import SparseLMForCausalLM
from vlm_merger.language.needles import Needles
from vlm_merger.language.recipe import LMConfig, LMRecipe
from vlm_merger.language.sequences import TextSteps
from vlm_merger.language.texts import vocabulary_fingerprint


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
