"""Our answering against plain batched `generate`, with four questions about each picture.

python -m benchmarks.evaluation PICTURES [COUNT] [MAX_PIXELS]
"""

import sys
import time
from pathlib import Path

from vlm_merger.api.arguments import torch_dtype
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media_files import Roots
from vlm_merger.data.reading.folders import media_names
from vlm_merger.engine.ranks import fast_dtype
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.questions import Question

MODEL, BATCH, LIMIT = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 16
QUESTIONS = ["What is this?", "How many people are there?", "Is it indoors?", "Which color do you see most of?"]


def main(folder: str, count: str = "4", max_pixels: str = "") -> None:
    caps = {"max_pixels": int(max_pixels)} if max_pixels else {}
    answerer = Answerer(ModelSource(MODEL), torch_dtype(fast_dtype()), **caps)
    files = [Path(folder, name) for name in media_names(Path(folder))[: int(count)]]
    samples = [question_about(f"{text} Give a very brief answer.", [file]) for file in files for text in QUESTIONS]
    answerer.generate([answerer.at(max_pixels=512**2).encode(samples[0])], 2)  # warms up
    ask_all(answerer, [], BATCH)  # hashes the weights, once

    began = time.perf_counter()
    batches = [samples[start : start + BATCH] for start in range(0, len(samples), BATCH)]
    plain = [text for batch in batches for text in answerer.generate(list(map(answerer.encode, batch)), LIMIT)]
    between = time.perf_counter()
    ours = ask_all(answerer, [Question(sample, Roots(), LIMIT) for sample in samples], BATCH)
    theirs, own = between - began, time.perf_counter() - between
    same = sum(text == outcome.text for text, outcome in zip(plain, ours, strict=True))
    print(f"{fast_dtype()}: generate {theirs:.1f} s, ours {own:.1f} s, {theirs / own:.2f}×")
    print(f"{same} of {len(ours)} answers are equal")


if __name__ == "__main__":
    main(*sys.argv[1:])
