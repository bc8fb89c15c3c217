"""What `lm train` will need. These are estimates."""

import math
from pathlib import Path
from statistics import mean

from vlm_merger.data.reading.containers import find_files
from vlm_merger.engine.job import checkpoint_disk
from vlm_merger.engine.run_folder import settled
from vlm_merger.estimates.estimate import Estimate, Unknowns, estimate_of, gpu_hours, lines_of
from vlm_merger.families.shapes import Shapes, TextShapes, VisionShapes
from vlm_merger.language import texts
from vlm_merger.language.corpus import TOKEN, Corpus, corpus_folder
from vlm_merger.language.job import flops_of, parameters_of
from vlm_merger.language.needles import essays
from vlm_merger.language.recipe import LMConfig
from vlm_merger.language.train import MEMORY_ADVICE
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
    unknowns, folder = Unknowns(), corpus_folder(config)
    if prepared := (folder / "corpus.json").exists():
        tokens, vocabulary = len(corpus := Corpus(folder)), max(corpus.tokenizer.get_vocab().values()) + 1
    else:
        tokens = sum(text_tokens(source, unknowns) for source in config.data)
        vocabulary = VOCABULARY if config.tokenizer else texts.VOCABULARY
        unknowns.assume(f"The text is not tokenised, and is {tokens:,} tokens from a vocabulary of {vocabulary:,}.")
    architecture = config.architecture(vocabulary)
    parameters, rows = parameters_of(architecture), max(1, tokens // config.length - config.held_out)
    steps = config.step_count(math.ceil(rows / config.batch_size))
    lengths = [config.length_at(percent / 100) for percent in range(100)]
    trained = steps * config.batch_size * config.length
    flops = trained * mean(flops_of(config, architecture, parameters, length) / length for length in lengths)

    shape = config.model
    text = TextShapes(
        shape.width,
        shape.mlp_width,
        shape.layers,
        shape.heads,
        shape.kv_heads,
        shape.head_width,
        architecture.vocab_size,
    )
    alike = config.model_dump(include={"dtype", "zero", "deepspeed", "checkpoint_layers"})
    stage = StageConfig(model="", data="", out="", train=["llm"], **alike)
    memory = Memory(Shapes(VisionShapes(hidden_size=0), text), stage, parameters, parameters, gpus)
    pack = max(config.length, min(config.pack_tokens, config.length * math.ceil(config.batch_size / gpus)))
    peak = memory.peak(pack, memory.layers_to_recompute(pack, 0))
    unknowns.assume("A sparse layer keeps as much for its backward pass as a dense one.")
    disk = checkpoint_disk(config, steps, parameters) + TOKEN.itemsize * tokens * (not prepared)
    costs = estimate_of(gpu, gpus, gpu_hours(flops, gpu), peak, disk, unknowns)
    return {"parameters": parameters, "steps": steps, "tokens": trained, **costs}


def describe(found: LMForecast) -> str:
    lines = [
        f"Model     {found['parameters']:,} parameters",
        f"Steps     {found['steps']:,} ({found['tokens']:,} tokens)",
    ]
    return "\n".join([*lines, *lines_of(found, MEMORY_ADVICE)])
