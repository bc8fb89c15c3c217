"""Trains a language model from scratch, or resumes that. A row is `length` tokens of the corpus."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from random import Random
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vlm_merger.checkpoints.record import LanguageRecord
from vlm_merger.checkpoints.runs import Checkpoint, checkpoint_folders
from vlm_merger.data.plan import Plan, spread_step
from vlm_merger.engine.job import BaseJob, RankBatch
from vlm_merger.engine.loss import HeadLoss, recompute
from vlm_merger.engine.optimizer import adamw
from vlm_merger.engine.ranks import Ranks
from vlm_merger.engine.trainer import Trainer, run_job
from vlm_merger.families.shapes import Layers, Shapes, TextShapes
from vlm_merger.language import corpus
from vlm_merger.language.needles import Needles
from vlm_merger.language.recipe import LMConfig, LMRecipe
from vlm_merger.language.texts import vocabulary_fingerprint
from vlm_merger.model.errors import UserError
from vlm_merger.model.lm_modeling import SparseLMConfig, SparseLMForCausalLM

MEMORY_ADVICE = "Lower pack_tokens, or set checkpoint_layers=all or a higher zero."
WAITABLE_BYTES = 2**28  # of text, which one rank tokenises well before the others' collective times out


def train(config: LMConfig) -> None:
    """Every rank calls this."""
    run_job(config, LMJob, LMTrainer)


class TextSample(NamedTuple):
    tokens: list[int]  # one more than the model reads
    supervised: list[int]  # places in them


class TextPack(NamedTuple):
    input_ids: Tensor  # [B,L]
    predicting: Tensor  # [S], among the B·L positions
    targets: Tensor  # [S]

    @classmethod
    def of(cls, samples: list[TextSample], length: int) -> "TextPack":
        """A rank without work still runs a sequence, since ZeRO moves in lockstep."""
        samples = samples or [TextSample([0] * (length + 1), [])]
        tokens = torch.tensor([sample.tokens for sample in samples])
        places = [row * length + at - 1 for row, sample in enumerate(samples) for at in sample.supervised]
        predicting = torch.tensor(places, dtype=torch.long)
        return cls(tokens[:, :-1].contiguous(), predicting, tokens[:, 1:].flatten()[predicting])

    def counts(self) -> dict[str, int]:
        return {"tokens": self.input_ids.numel() if len(self.targets) else 0, "supervised_tokens": len(self.targets)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "TextPack":
        return TextPack(*map(change, self))


class LMCosts:
    """Of an architecture, with no weights."""

    def __init__(self, architecture: SparseLMConfig) -> None:
        with torch.device("meta"):
            model = SparseLMForCausalLM(architecture)
        self.spec = architecture.attention_spec()
        self.parameters = model.num_parameters()
        text = TextShapes(**{key: getattr(architecture, key) for key in vars(TextShapes())})
        weights = sum(weight.numel() for name, weight in model.model.named_parameters() if "embed_tokens" not in name)
        self.shapes = Shapes(text=text, unusual_layers=Layers(weights, text.num_hidden_layers))

    def flops_a_token(self, length: int) -> float:
        """Of training on sequences of that length, without the blocks' summaries."""
        spec = self.spec
        most = length if spec.kind == "full" else spec.window + spec.block * (0.5 + spec.top_k * spec.retrieves)
        unread = 1 - min(most, length) / length  # of the keys before the last token
        dense = self.shapes.flops([], length, logits=length)
        sparse = replace(dense, attention=dense.attention * (1 - unread**2))
        return sparse.training(llm_trains=True, vision_trains=False) / length


class LMJob(BaseJob):
    config: LMConfig
    memory_advice = MEMORY_ADVICE

    @staticmethod
    def prepare(config: LMConfig, ranks: int) -> None:
        corpus.prepare(config, WAITABLE_BYTES if ranks > 1 else None)

    def __init__(self, config: LMConfig, ranks: int) -> None:
        super().__init__(config, ranks)
        self.corpus = corpus.Corpus(corpus.corpus_folder(config))
        rows = (len(self.corpus) - 1) // config.length
        if rows <= config.held_out:
            raise UserError(
                f"{', '.join(config.data)} has {len(self.corpus):,} tokens: too few for one row of {config.length:,} "
                f"to train on and {config.held_out} to hold out."
            )
        self.held_out = range(rows - config.held_out, rows)
        self.plan = Plan(self.held_out.start, config.batch_size, config.seed)
        self.steps = config.step_count(self.plan.steps_per_epoch)
        self.architecture = config.architecture(self.corpus.vocabulary, self.corpus.tokenizer.eos_token_id)
        self.needles = Needles(self.corpus.tokenizer)
        self.costs = LMCosts(self.architecture)

    def length_at(self, step: int) -> int:
        return self.config.length_at(step / self.steps)

    def text(self, row: int) -> list[int]:
        return self.corpus.read(row * self.config.length, self.config.length + 1)

    def samples(self, step: int, row: int) -> Iterator[TextSample]:
        """The row, cut to the step's length, with needle problems in the place of some pieces."""
        text, length, mixing = self.text(row), self.length_at(step), self.config.needles
        rng = Random(f"{self.config.seed} {step} {row}")
        for start in range(0, len(text) - length, length):
            tokens = text[start : start + length + 1]
            supervised = list(range(1, length + 1))
            if rng.random() < mixing.share:
                tokens, questions = self.needles.training_problem(tokens, rng)
                if mixing.answers_only:
                    supervised = [at for asked in questions for at in range(asked.answer.start, asked.answer.stop)]
            yield TextSample(tokens, supervised)

    def packed(
        self, rows: Sequence[int], rank: int, length: int, samples_of: Callable[[int], Iterable[TextSample]]
    ) -> RankBatch:
        batch = RankBatch([f"row {row}" for row in rows])
        sizes = [self.config.length] * len(rows)
        for items in spread_step(sizes, sizes, self.ranks, self.config.pack_tokens)[rank]:
            batch.packs.append(TextPack.of([sample for item in items for sample in samples_of(rows[item])], length))
        return batch

    def batch(self, step: int, rank: int) -> RankBatch:
        return self.packed(self.plan.rows_of(step), rank, self.length_at(step), lambda row: self.samples(step, row))

    def held_out_batch(self, rows: Sequence[int], rank: int) -> RankBatch:
        """Whole rows of plain text."""
        length = self.config.length
        return self.packed(rows, rank, length, lambda row: [TextSample(self.text(row), list(range(1, length + 1)))])

    def idle_pack(self) -> TextPack:
        return TextPack.of([], self.config.length)

    def check(self) -> None:
        for row in self.plan.rows_of(0):  # the first step's sequences are the shortest
            list(self.samples(0, row))
        super().check()

    @property
    def disk_needed(self) -> float:
        return self.config.checkpoint_disk(self.steps, self.costs.parameters)

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"data": self.corpus.fingerprint, **self.recipe_identity(LMRecipe)}

    def keep_inputs(self) -> None:
        if not checkpoint_folders(self.out):
            self.corpus.tokenizer.save_pretrained(self.out / "tokenizer")

    def record(self, step: int, folder: Path) -> LanguageRecord:
        return LanguageRecord(
            step=step,
            steps=self.steps,
            dtype=self.identity["dtype"],
            history=[self.history_entry(step)],
            language_model=self.architecture.to_diff_dict(),
            vocabulary=vocabulary_fingerprint(self.corpus.tokenizer),
        )


class TextLoss(nn.Module):
    def __init__(self, lm: SparseLMForCausalLM, recomputed_layers: int) -> None:
        super().__init__()
        self.lm = lm
        self.head_loss = HeadLoss(lm.lm_head)
        for layer in lm.model.layers[:recomputed_layers]:
            recompute(layer, lambda: True)

    def forward(self, pack: TextPack, scale: float) -> Tensor:
        hidden = self.lm.model(pack.input_ids, use_cache=False).last_hidden_state
        return self.head_loss(hidden.flatten(0, 1).index_select(0, pack.predicting), pack.targets, scale)


class LMTrainer(Trainer):
    job: LMJob

    def __init__(self, job: LMJob, ranks: Ranks, resumed: Checkpoint | None, stop: Event) -> None:
        super().__init__(job, ranks, resumed, stop)
        config = job.config
        torch.manual_seed(config.seed)
        lm = SparseLMForCausalLM(job.architecture).to(getattr(torch, config.dtype))
        self.load_saved(dict(lm.named_parameters()))
        self.model = TextLoss(
            lm, config.model.layers if config.checkpoint_layers == "all" else config.checkpoint_layers
        )

    def new_optimizer(self) -> torch.optim.AdamW:
        return adamw(self.model.lm, self.job.config, undecayed=("norm", "embed_tokens"))

    def begin_step(self, batch: RankBatch) -> dict[str, Any]:
        return {"length": self.job.length_at(self.step)}

    def flops(self, batch: RankBatch) -> float:
        tokens = sum(pack.counts()["tokens"] for pack in batch.packs)
        return tokens * self.job.costs.flops_a_token(self.job.length_at(self.step))

    def validation_losses(self) -> dict[str, float | None]:
        return {"text": self.mean_loss(self.job.held_out, lambda rows: self.job.held_out_batch(rows, self.ranks.rank))}

    def summary(self) -> str:
        job = self.job
        epochs = job.steps / job.plan.steps_per_epoch
        trained = f"{job.costs.parameters:,} parameters on {len(job.corpus):,} tokens ({epochs:.3g} epochs)"
        return f"{job.config.attention.kind}: training {trained}"
