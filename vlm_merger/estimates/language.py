"""What `lm train` will need. These are estimates."""

import math
from dataclasses import replace
from pathlib import Path
from statistics import mean

from vlm_merger.data.reading.containers import find_files
from vlm_merger.engine.run_folder import settled
from vlm_merger.estimates.estimate import Estimate, Unknowns, estimate_of, gpu_hours, gpu_named, lines_of
from vlm_merger.families.shapes import VisionShapes
from vlm_merger.language import texts
from vlm_merger.language.corpus import TOKEN, Corpus, corpus_folder
from vlm_merger.language.needles import essays
from vlm_merger.language.recipe import LMConfig
from vlm_merger.language.train import MEMORY_ADVICE, LMCosts
from vlm_merger.training.config import StageConfig
from vlm_merger.training.memory import Memory

PUBLISHED = {"HuggingFaceFW/fineweb-edu/sample/100BT": (100 * 10**9, 290)}  # about so many tokens, and GB
VOCABULARY = 100_278  # Olmo 3's
BYTES_A_TOKEN = 4


class LMForecast(Estimate):
    parameters: int
    steps: int
    tokens: int


def text_tokens(source: str, unknowns: Unknowns) -> int:
    if source == texts.GENERATED:
        return sum(map(len, essays(texts.GENERATED_ESSAYS, "training"))) // BYTES_A_TOKEN
    if source in PUBLISHED and not Path(source).exists():
        tokens, unknowns.downloads[source] = PUBLISHED[source]
        return tokens
    files = find_files(source, Path(), texts.KINDS, fetch=False)
    return sum(file.stat().st_size for file, _ in files) // BYTES_A_TOKEN


def dry_run(config: LMConfig, gpu: str, gpus: int) -> LMForecast:
    config = settled(config, "bfloat16")
    unknowns = Unknowns()
    folder = corpus_folder(config)
    if (folder / "corpus.json").exists():
        corpus = Corpus(folder)
        tokens, vocabulary = len(corpus), corpus.vocabulary
        disk = 0.0
    else:
        tokens = sum(text_tokens(source, unknowns) for source in config.data)
        vocabulary = VOCABULARY if config.tokenizer else texts.VOCABULARY
        unknowns.assume(f"The text is not tokenised, and is {tokens:,} tokens from a vocabulary of {vocabulary:,}.")
        disk = TOKEN.itemsize * tokens
    costs = LMCosts(config.architecture(vocabulary))
    rows = max(1, tokens // config.length - config.held_out)
    steps = config.step_count(math.ceil(rows / config.batch_size))
    trained = steps * config.batch_size * config.length
    flops = trained * mean(costs.flops_a_token(config.length_at(percent / 100)) for percent in range(100))
    disk += config.checkpoint_disk(steps, costs.parameters)

    # Its memory is that of a stage which trains the LM and has no ViT.
    alike = config.model_dump(include={"dtype", "zero", "deepspeed", "checkpoint_layers"})
    stage = StageConfig(model="", data="", out="", train=["llm"], **alike)
    shapes = replace(costs.shapes, vision=VisionShapes(hidden_size=0))
    memory = Memory(shapes, stage, costs.parameters, costs.parameters, gpus)
    peak, _ = memory.needs(config.length, config.batch_size, config.pack_tokens, gpu_named(gpu).memory)
    unknowns.assume("A sparse layer keeps as much for its backward pass as a dense one.")
    estimate = estimate_of(gpu, gpus, gpu_hours(flops, gpu), peak, disk, unknowns)
    return {"parameters": costs.parameters, "steps": steps, "tokens": trained, **estimate}


def describe(found: LMForecast) -> str:
    lines = [
        f"Model     {found['parameters']:,} parameters",
        f"Steps     {found['steps']:,} ({found['tokens']:,} tokens)",
    ]
    return "\n".join([*lines, *lines_of(found, MEMORY_ADVICE)])
