"""Does a plan save the time that its FLOPs promise? Without --model: Qwen3-VL-4B's shapes, scaled, with random weights.

The last row is a picture of noise, which has nothing to skip.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import scaled_4b, scratch, table, write_stock
from benchmarks.skipping.measure import clock, frames
from benchmarks.skipping.sets import SETS, drawn, sample_of
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.estimates.skipping import cost_of
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.model.sizing import Resolution


def costs(answerer: Answerer, file: Path) -> torch.Tensor:
    """The FLOPs, the model's seconds, and those with the processor's."""
    start = clock()
    prompt = answerer.encode(sample_of(file, "What?"))
    encoded = clock()
    answerer.answer([prompt], 1)
    end = clock()
    shapes = answerer.source.shapes
    text = shapes.flops([], len(prompt.input_ids), 0).forward - shapes.flops([], prompt.visual_tokens, 0).forward
    return torch.tensor([cost_of([prompt], shapes)["prefill_flops"] + text, end - encoded, end - start])


def shares(stock: Answerer, files: list[Path], boldness: int, repeats: int) -> list[float]:
    """Of the stock model's `costs`. The two take turns, and each counts at its best."""
    totals = torch.zeros(2, 3)
    for file in files:
        rounds = [
            torch.stack([costs(stock.at(boldness=level), file) for level in (0, boldness)]) for _ in range(repeats)
        ]
        totals += torch.stack(rounds).amin(0)
    return (totals[1] / totals[0]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SETS:
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER")
    parser.add_argument("--model")
    parser.add_argument("--boldness", type=int, default=2)
    parser.add_argument("--narrower", type=int, default=2)
    parser.add_argument("--shallower", type=int, default=4)
    parser.add_argument("--items", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    folders = {name: folder for name, folder in vars(options).items() if name in SETS and folder}
    sets = {
        name: [item.file for item in drawn(SETS[name](folder))[: options.items]] for name, folder in folders.items()
    }
    with scratch() as folder:
        if not options.model:
            write_stock(folder / "model", scaled_4b(options.narrower, options.shallower), torch.float32)
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)).save(folder / "noise.png")
        caps = {} if options.model else asdict(Resolution())  # a random model's own are tiny
        stock = Answerer(ModelSource(options.model or str(folder / "model"))).at(**caps | frames(8))
        stock.answer([stock.encode(question_about("Warm up."))], 2)
        rows = []
        for name, files in (sets | {"nothing to skip": [folder / "noise.png"]}).items():
            found = zip(
                ("FLOPs", "time", "time with the processor"),
                shares(stock, files, options.boldness, options.repeats),
                strict=True,
            )
            rows.append({"media": name} | {key: f"{share:.1%}" for key, share in found})
    table(rows)


if __name__ == "__main__":
    main()
