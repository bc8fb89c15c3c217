"""Each way of saving time, on each picture or clip in turn: its answers, and its time to the first token.

The time runs from the file to the first token. Rows are appended to OUT/SET.jsonl, and the same command goes on.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.skipping.pixel_prune import PruningDecoder, pruned
from benchmarks.skipping.sets import SCORES, SETS, Item, drawn, sample_of
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import Encoded
from vlm_merger.data.media import Reader
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.decoding import Decoder

ANSWER_TOKENS, DESCRIPTION_TOKENS = 48, 24


@dataclass(frozen=True)
class Way:
    resolution: dict[str, Any] = field(default_factory=dict)
    prune: int | None = None  # PixelPrune's threshold
    shuffled: bool = False


def edge(pixels: int, **more: int) -> Way:
    return Way({"max_pixels": pixels**2, **more})


def frames(count: int, **more: int) -> dict[str, int]:
    return {"min_frames": count, "max_frames": count, **more}


LEVELS = {f"boldness {level}": level for level in (1, 2, 3)}
PICTURES = {"stock": Way(), **{name: Way({"boldness": level}) for name, level in LEVELS.items()}}
SMALLER = {"1024 px": edge(1024), "1024 px, boldness 2": edge(1024, boldness=2)}
VIDEOS = {
    "stock": Way(frames(8)),
    **{name: Way(frames(8, boldness=level)) for name, level in LEVELS.items()},
    "4 frames": Way(frames(4)),
    "1 frame": Way(frames(1)),
}
WAYS = {
    "charts": PICTURES | SMALLER | {"512 px": edge(512), "PixelPrune 0": Way(prune=0), "PixelPrune 64": Way(prune=64)},
    "receipts": PICTURES | SMALLER | {"PixelPrune 32": Way(prune=32)},
    "clips": VIDEOS | {"shuffled": Way(frames(8), shuffled=True), "PixelPrune 96": Way(frames(8), prune=96)},
    "cameras": VIDEOS,
    "photos": {"stock": edge(1024), **{name: edge(1024, boldness=level) for name, level in LEVELS.items()}},
}


def clock() -> float:
    """With one thread it is the process's own time, which other work on the machine does not lengthen."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def prompts_of(item: Item, way: Way, answerer: Answerer) -> Iterator[Encoded]:
    """The item is decoded once, and so passes the ViT once."""
    encoder = answerer.encoder
    decoded = None
    for question in [*item.questions, *filter(None, [item.describe])]:
        layout = encoder.layout(sample_of(item.file, question))
        if decoded is None:
            decoded = encoder.decode_all(layout, Reader())
            if way.shuffled:
                patches, grid, times = decoded[0]
                order = random.Random(0).sample(range(grid[0]), grid[0])
                decoded = [(patches.unflatten(0, (grid[0], -1))[order].flatten(0, 1), grid, times)]
        prompt = encoder.assemble(layout.sample, decoded, True, layout.views)
        yield prompt if way.prune is None else pruned(prompt, encoder.size, way.prune)


def measure(item: Item, way: Way, stock: Answerer, reference: list[Tensor]) -> dict[str, Any]:
    """`reference` has the stock model's log-probabilities at each token of its description. The first call fills it."""
    answerer = stock.at(**way.resolution)
    kind = Decoder if way.prune is None else PruningDecoder
    decoder = kind(answerer.model, answerer.source.family, answerer.preprocessing, answerer.encoder.end)
    seen: list[Tensor] = []

    def follow(logits: Tensor) -> Tensor:
        seen.append(logits.log_softmax(-1))
        return (reference or seen)[len(seen) - 1].argmax(-1)

    row: dict[str, Any] = {"answers": []}
    start = clock()
    for number, prompt in enumerate(prompts_of(item, way, answerer)):
        labelled = number < len(item.questions)
        steps = (
            decoder.steps([prompt], [ANSWER_TOKENS])
            if labelled
            else decoder.steps([prompt], [DESCRIPTION_TOKENS], follow)
        )
        first = next(steps)
        if not number:
            row |= {"seconds": clock() - start, "patches": sum(prompt.computed), "tokens": prompt.visual_tokens}
        *_, (answer,) = first, *steps
        if labelled:
            row["answers"].append(answerer.encoder.written(answer))
    if seen:
        reference += [] if reference else seen
        theirs, ours = torch.cat(reference), torch.cat(seen)
        row["kl"] = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
        row["agreement"] = float((theirs.argmax(-1) == ours.argmax(-1)).float().mean())
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--items", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("runs/skipping"))
    options = parser.parse_args()

    file = options.out / f"{options.set}.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    file.touch()
    done = {json.loads(line)["item"] for line in file.read_text().splitlines()}
    stock = Answerer(ModelSource(options.model))
    stock.answer([stock.encode(question_about("Warm up."))], 2)
    for item in drawn(SETS[options.set](options.folder))[: options.items]:
        if item.file.name in done:
            continue
        reference: list[Tensor] = []
        ways = {name: measure(item, way, stock, reference) for name, way in WAYS[options.set].items()}
        for row in ways.values():
            answers = zip(row["answers"], item.questions.values(), strict=True)
            row["scores"] = [SCORES[options.set](answer.removesuffix("."), label) for answer, label in answers]
        with file.open("a") as lines:
            print(json.dumps({"item": item.file.name, "ways": ways}), file=lines)


if __name__ == "__main__":
    main()
