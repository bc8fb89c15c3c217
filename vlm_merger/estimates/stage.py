"""What a stage will need, for `train --dry-run`."""

from collections import Counter
from pathlib import Path
from statistics import mean

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.hub import HUB_ID
from vlm_merger.checkpoints.loading import ModelSource, merger_name
from vlm_merger.checkpoints.runs import checkpoint_folders
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import settled
from vlm_merger.estimates.estimate import Estimate, Unknowns, estimate_of, gpu_hours, gpu_named, lines_of
from vlm_merger.estimates.stand_ins import assumed_rows, outline_of, source_named
from vlm_merger.training.config import StageConfig
from vlm_merger.training.inputs import source_of
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE

PAPER_MODEL = Assembly.model_validate({"vision": "Qwen/Qwen3-VL-4B-Instruct", "llm": "Qwen/Qwen3-4B-Instruct-2507"})
ASSEMBLED, FIRST_STAGE = "runs/model", "runs/stage1"  # where the shipped stages look for their model


class Forecast(Estimate):
    merger: str
    parameters: int
    trainable_parameters: int
    steps: int
    samples: int
    surveyed_rows: int
    tokens: int
    visual_tokens: int
    supervised_tokens: int
    shortened_share: dict[str, float]  # by what the samples lose
    too_long_share: float
    recomputed_layers: int


def forecast(job: Job, gpu_name: str, unknowns: Unknowns | None = None) -> Forecast:
    epochs, steps = divmod(job.steps, job.plan.steps_per_epoch)
    samples = epochs * len(job.store) + steps * job.config.batch_size
    surveyed = sum(len(packer.survey) for packer in job.packers)
    layouts = [layout for packer in job.packers for layout in packer.surveyed_layouts]
    kept = samples * len(layouts) / surveyed
    flops = kept * mean(packer.flops(layout) for packer in job.packers for layout in packer.surveyed_layouts)
    memory, recomputed = job.memory_needed(gpu_named(gpu_name).memory)
    disk = job.disk_needed
    if job.config.assembly:
        disk += job.memory.model_bytes
    shortened = Counter(loss for layout in layouts for loss in layout.shortened)
    return {
        "merger": merger_name(job.source.config),
        "parameters": job.memory.parameters,
        "trainable_parameters": job.memory.trainable,
        "steps": job.steps,
        "samples": samples,
        "surveyed_rows": len(job.packers[0].survey),
        "tokens": round(kept * mean(layout.tokens for layout in layouts)),
        "visual_tokens": round(kept * mean(layout.visual for layout in layouts)),
        "supervised_tokens": round(kept * mean(layout.supervised for layout in layouts)),
        "shortened_share": {loss: rows / surveyed for loss, rows in shortened.items()},
        "too_long_share": 1 - len(layouts) / surveyed,
        "recomputed_layers": recomputed,
        **estimate_of(gpu_name, job.ranks, gpu_hours(flops, gpu_name), memory, disk, unknowns or Unknowns()),
    }


def describe(found: Forecast) -> str:
    lost = [f"{share:.1%} lose {loss}" for loss, share in found["shortened_share"].items()]
    lines = [
        "Model     {merger}: {trainable_parameters:,} of {parameters:,} parameters train",
        "Steps     {steps:,} ({samples:,} samples)",
        "Tokens    {tokens:,}: {visual_tokens:,} visual, {supervised_tokens:,} supervised, by {surveyed_rows:,} rows",
        "Too long  " + ", ".join([*lost, "{too_long_share:.1%} are left out"]),
    ]
    recomputed = f", with {found['recomputed_layers']} layers recomputed"
    return "\n".join([*(line.format(**found) for line in lines), *lines_of(found, MEMORY_ADVICE, recomputed)])


def model_stand_in(config: StageConfig, unknowns: Unknowns) -> ModelSource | None:
    """None for a model that is there, or that we know nothing of."""
    if config.assembly:
        return outline_of(config.assembly, bool(config.teacher), unknowns)
    model = str(config.model)
    if Path(model).expanduser().exists() or checkpoint_folders(Path(config.out)):
        return None
    if model == FIRST_STAGE and Path(ASSEMBLED).exists():
        unknowns.assume(f"{FIRST_STAGE} is not there, and will train {ASSEMBLED}.")
        return source_of(config.model_copy(update={"model": ASSEMBLED}))
    if model in (ASSEMBLED, FIRST_STAGE):
        unknowns.assume(f"{model} is not there, and is the paper's 4B model with TTR+conv 3×3.")
        return outline_of(PAPER_MODEL, False, unknowns)
    return source_named(model, config.trust_remote_code, unknowns) if HUB_ID.fullmatch(model) else None


def planned_job(config: StageConfig, gpus: int, unknowns: Unknowns, rows: Store | None = None) -> Job:
    config = settled(config, "bfloat16")  # for the GPU that is named, whatever this machine has
    teacher = source_named(config.teacher, config.trust_remote_code, unknowns) if config.teacher else None
    job = Job(config, gpus, model_stand_in(config, unknowns), rows or assumed_rows(config.data, unknowns), teacher)
    job.check()
    return job


def dry_run(config: StageConfig, gpu: str, gpus: int) -> Forecast:
    """It writes nothing, and assumes what is not there yet."""
    unknowns = Unknowns()
    return forecast(planned_job(config, gpus, unknowns), gpu, unknowns)
