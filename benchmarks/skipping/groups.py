"""What should stand for a run of flat blocks in the LM: its first member, its mean, TTR, or nothing?

Each way gets the same healing: LoRA on the LM, and a linear of its own on the run's token. All see the same features
of a planned ViT, and learn from the LM that gets every token. So the KL is that of leaving tokens out, and no more.
"""

import argparse
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.stats import bootstrap
from torch import Tensor, nn

from benchmarks.common import table
from benchmarks.skipping.sets import Item, charts, drawn
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.data.encoding import TEXT
from vlm_merger.data.media import Reader
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.model.plan import Plan
from vlm_merger.model.ridge import ridge_compress
from vlm_merger.model.vlm import VLM

QUESTION, ANSWER_TOKENS = "List the labels in this chart with their values.", 32
WAYS = "first member", "mean", "TTR", "dropped", "boldness 3"


@dataclass
class Example:
    embeddings: Tensor  # [L,h] of the prompt with every visual token, and of the answer
    runs: list[Tensor]  # the places of each run of several blocks
    bold: Tensor  # the places that boldness 3 leaves out
    visual: int
    teacher: Tensor  # [S,vocabulary] log-probabilities


@torch.no_grad()
def example_of(item: Item, stock: Answerer) -> Example:
    layout = stock.encoder.layout(question_about(QUESTION, [item.file]))
    whole = stock.encoder.encode(layout, Reader(), prompt=True)
    (usual,), (bold,) = (stock.at(boldness=level).encoder.planned(whole).plans for level in (2, 3))
    whole.plans = [Plan(usual.offsets, torch.ones_like(usual.kept))]
    decoder, logits = stock.decoder(), []

    def recorded(own: Tensor) -> Tensor:
        logits.append(own)
        return own.argmax(-1)

    *_, (answer,) = decoder.steps([whole], [ANSWER_TOKENS], recorded)
    places = (whole.types != TEXT).nonzero().flatten()
    embeddings = stock.model.lm.embed_tokens(torch.tensor([*whole.input_ids, *answer[:-1]], device=stock.model.device))
    embeddings[places] = decoder.visual_tokens([whole])[0]
    runs = [run for run in places.tensor_split(usual.kept.nonzero().flatten()) if len(run) > 1]
    return Example(embeddings, runs, places[~bold.kept], len(places), torch.cat(logits).log_softmax(-1))


class Student(nn.Module):
    def __init__(self, model: VLM, way: str) -> None:
        super().__init__()
        self.way = way
        self.model = deepcopy(model).requires_grad_(False)
        add_lora(self.model, rank=8, alpha=16)
        width = model.lm_head.in_features
        self.change = nn.Parameter(torch.zeros(width, width))
        self.values = nn.Parameter(torch.zeros(width))
        self.log_ridge = nn.Parameter(torch.zeros(width))

    def token_of(self, members: Tensor) -> Tensor:
        """[n,h] → [h]. With targets of one, the ridge points along the members, and counts their repeats for less."""
        token = members[0] if self.way == "first member" else members.mean(0)
        if self.way == "TTR":
            targets = 1 + nn.functional.normalize(members, dim=1) @ self.values
            ridge = ridge_compress(members[None], targets[None], self.log_ridge.exp())[0]
            token = nn.functional.normalize(ridge, dim=0) * token.norm()
        return token + token @ self.change

    def forward(self, example: Example) -> tuple[Tensor, float]:
        """The KL from the teacher, and the share of the visual tokens that stay."""
        embeddings = example.embeddings.clone()
        stays = torch.ones(len(embeddings), dtype=torch.bool)
        if self.way == "boldness 3":
            stays[example.bold] = False
        else:
            for run in example.runs:
                embeddings[run[0]] = self.token_of(example.embeddings[run])
                stays[run if self.way == "dropped" else run[1:]] = False
        inputs = {"position_ids": stays.nonzero().T, "attention_mask": stays[None, stays], "use_cache": False}
        hidden = self.model.lm(inputs_embeds=embeddings[None, stays], **inputs).last_hidden_state[0]
        own = self.model.lm_head(hidden[-len(example.teacher) :]).log_softmax(-1)
        kl = (example.teacher.exp() * (example.teacher - own)).sum(-1).mean()
        return kl, 1 - int((~stays).sum()) / example.visual


def heal(student: Student, examples: list[Example], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW([weight for weight in student.parameters() if weight.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(steps):
        student(examples[step % len(examples)])[0].backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def scores(student: Student, examples: list[Example]) -> np.ndarray:
    """[2,examples]: the KL, and the share of tokens."""
    return np.array([[float(value) for value in student(example)] for example in examples]).T


def with_interval(values: np.ndarray) -> str:
    if not values.any():
        return ""
    low, high = bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    return f"{values.mean():+.4f} ({low:+.4f} to {high:+.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="ChartQA's test set")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--train", type=int, default=14)
    parser.add_argument("--held-out", type=int, default=10)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--rate", type=float, default=2e-4)
    options = parser.parse_args()

    stock = Answerer(ModelSource(options.model), torch.float32, "cpu")
    items = drawn(charts(options.folder, "test_human.json"))[: options.train + options.held_out]
    examples = [example_of(item, stock) for item in items]
    train, held_out = examples[: options.train], examples[options.train :]
    rows, first = [], None
    for way in WAYS:
        torch.manual_seed(0)
        student = Student(stock.model, way)
        before, share = scores(student, held_out)
        heal(student, train, options.steps, options.rate)
        after, _ = scores(student, held_out)
        first = after if first is None else first
        rows.append(
            {
                "way": way,
                "tokens": f"{share.mean():.0%}",
                "KL untrained": f"{before.mean():.4f}",
                "KL healed": f"{after.mean():.4f}",
                "change by healing": with_interval(after - before),
                "healed, against the first member": with_interval(after - first),
            }
        )
    table(rows)


if __name__ == "__main__":
    main()
