"""A language model's score on the needle tasks, by length."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, product
from random import Random
from statistics import mean
from typing import Any

import torch
from rich.table import Table
from transformers import PreTrainedTokenizerFast

from vlm_merger.engine.ranks import fast_dtype, usable_gpus
from vlm_merger.language.needles import TASKS, Needles, Problem, essays
from vlm_merger.language.source import LanguageSource
from vlm_merger.language.texts import leading, read_texts, text_files
from vlm_merger.model.errors import UserError
from vlm_merger.model.lm_modeling import SparseLMConfig, SparseLMForCausalLM
from vlm_merger.support.files import digest
from vlm_merger.support.terminal import progress_bar

FORMAT_VERSION = 1
LONGEST = 2**20
BATCH_TOKENS = 2**15
SLACK = 8  # tokens that a model may write besides its answer
HAYSTACK_ESSAYS = 200
HAYSTACK_CHARACTERS = 2**23


@dataclass(frozen=True)
class NeedleProtocol:
    lengths: tuple[int, ...] = ()  # by default 1, 2 and 4 times the training length
    samples: int = 100
    seed: int = 0
    gap: int = 0
    essays: str | None = None


def haystack_text(needles: Needles, source: str | None) -> list[int]:
    if source is None:
        return needles.encode(" ".join(essays(HAYSTACK_ESSAYS, "haystack")))
    texts = chain.from_iterable(read_texts(file, "text") for file in text_files([source]))
    text = "\n".join(leading(texts, HAYSTACK_CHARACTERS))
    if not text.strip():
        raise UserError(f"{source} holds no text.")
    return needles.tokenizer.encode(text, split_special_tokens=True)


def problems(needles: Needles, text: list[int], task: str, length: int, protocol: NeedleProtocol) -> Iterator[Problem]:
    """Each follows from its own seed, so more samples or lengths leave the others as they were."""
    for number in range(protocol.samples):
        rng = Random(f"needles {protocol.seed} {task} {length} {number}")
        start = rng.randrange(len(text))
        yield needles.problem(TASKS[task], (text[start:] + text[:start])[:length], length, rng, gap=protocol.gap)


def answer_all(model: SparseLMForCausalLM, tokenizer: PreTrainedTokenizerFast, asked: list[Problem]) -> list[str]:
    """Greedily. Prompts of one length go together, since padding is slow."""
    answers: dict[int, str] = {}
    by_length = defaultdict(list)
    for number, problem in enumerate(asked):
        by_length[problem.questions[0].answer.start].append(number)
    length = len(asked[0].tokens)
    for start, numbers in by_length.items():
        for batch in torch.tensor(numbers).split(max(1, BATCH_TOKENS // length)):
            prompts = torch.tensor([asked[number].tokens[:start] for number in batch], device=model.device)
            written = model.generate(
                prompts, attention_mask=torch.ones_like(prompts), max_length=length + SLACK, do_sample=False
            )
            texts = tokenizer.batch_decode(written[:, start:], skip_special_tokens=True)
            answers |= dict(zip(batch.tolist(), texts, strict=True))
    return [answers[number] for number in range(len(asked))]


def evaluate(source: LanguageSource, protocol: NeedleProtocol, dtype: torch.dtype | None = None) -> dict[str, Any]:
    spec = source.config.attention_spec()
    needles = Needles(source.tokenizer)
    lengths = protocol.lengths or [times * spec.train_length for times in (1, 2, 4)]
    protocol = replace(protocol, lengths=tuple(sorted(set(lengths))))
    if protocol.lengths[-1] > LONGEST:
        raise UserError(f"A length may be at most {LONGEST:,}.")
    text = haystack_text(needles, protocol.essays)
    for task in TASKS:  # a length that is too short fails before the long work
        list(problems(needles, text, task, protocol.lengths[0], protocol))
    if source.checkpoint:
        source.checkpoint.warn_if_unfinished("Evaluating")
    device = "cuda" if usable_gpus() else "cpu"
    if dtype is None and fast_dtype() == "float32":
        dtype = torch.float32
    model = source.load(dtype).to(device)

    rows = []
    with progress_bar() as progress:
        for task, length in progress.track(list(product(TASKS, protocol.lengths)), description="Answering"):
            asked = list(problems(needles, text, task, length, protocol))
            for number, answer in enumerate(answer_all(model, source.tokenizer, asked)):
                question = asked[number].questions[0]
                rows.append(
                    {"source": f"{task} {length}", "task": task, "length": length, "position": number, "turn": 0}
                    | {"question": question.text, "reference": question.reference, "distance": question.distance}
                    | {"answer": answer, "found": float(question.reference in answer.lower())}
                )
    return {
        "format_version": FORMAT_VERSION,
        "model": source.name,
        "attention": spec.kind,
        "parameters": model.num_parameters(),
        "training": source.history,
        "dtype": str(model.dtype).removeprefix("torch."),
        "data_fingerprint": digest(text),
        "settings": asdict(protocol),
        **summarise(rows, reach_of(source.config)),
        "rows": rows,
    }


def reach_of(config: SparseLMConfig) -> int:
    """How far back the windows of all layers together can see. A window starts where a block does."""
    spec = config.attention_spec()
    further = math.ceil((spec.window - 1) / spec.block) * spec.block
    return spec.window + spec.block - 2 + (config.num_hidden_layers - 1) * further


def summarise(rows: list[dict[str, Any]], reach: int) -> dict[str, Any]:
    cells: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        cells[row["task"]][str(row["length"])].append(row["found"])
    far = [row["found"] for row in rows if row["distance"] > reach]
    return {
        "accuracy": mean(row["found"] for row in rows),
        "scores": {task: {length: mean(found) for length, found in cell.items()} for task, cell in cells.items()},
        "beyond_reach": {"tokens": reach, "questions": len(far), "accuracy": mean(far) if far else None},
    }


def render(result: dict[str, Any]) -> Table:
    table = Table("task", box=None, pad_edge=False)
    for length in result["settings"]["lengths"]:
        table.add_column(f"{length:,}", justify="right")
    for task, scores in result["scores"].items():
        table.add_row(task, *(f"{100 * score:.1f}" for score in scores.values()))
    return table


def verdict(result: dict[str, Any]) -> str:
    far = result["beyond_reach"]
    line = f"Mean {100 * result['accuracy']:.1f}"
    if far["questions"]:
        line += f"; {100 * far['accuracy']:.1f} on the {far['questions']:,} needles"
        line += f" that lie beyond the windows' reach of {far['tokens']:,} tokens"
    return line + "."
