"""A stage's job from what is there, and from stand-ins for the rest."""

from pathlib import Path

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.hub import HUB_ID
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import checkpoint_folders
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import settled
from vlm_merger.planning.bill import Unknowns
from vlm_merger.planning.outline import outline_of, source_named
from vlm_merger.planning.rows import assumed_rows
from vlm_merger.training.config import StageConfig
from vlm_merger.training.job import Job

PAPER_MODEL = Assembly.model_validate({"vision": "Qwen/Qwen3-VL-4B-Instruct", "llm": "Qwen/Qwen3-4B-Instruct-2507"})
ASSEMBLED, FIRST_STAGE = "runs/model", "runs/stage1"  # where the shipped stages look for their model


def model_of(config: StageConfig, unknowns: Unknowns) -> str | ModelSource:
    model = config.model
    if isinstance(model, Assembly):
        trusted = config.trust_remote_code or model.trust_remote_code
        return outline_of(model.model_copy(update={"trust_remote_code": trusted}), bool(config.teacher), unknowns)
    if Path(model).expanduser().exists() or checkpoint_folders(Path(config.out)):
        return model
    if model == FIRST_STAGE and Path(ASSEMBLED).exists():
        unknowns.assume(f"{FIRST_STAGE} is not there, and will train {ASSEMBLED}.")
        return ASSEMBLED
    if model in (ASSEMBLED, FIRST_STAGE):
        unknowns.assume(f"{model} is not there, and is the paper's 4B model with TTR+conv 3×3.")
        return outline_of(PAPER_MODEL, False, unknowns)
    return source_named(model, config.trust_remote_code, unknowns) if HUB_ID.fullmatch(model) else model


def planned_job(config: StageConfig, gpus: int, unknowns: Unknowns, rows: Store | None = None) -> Job:
    config = settled(config, "bfloat16")  # for the GPU that is named, whatever this machine has
    teacher = source_named(config.teacher, config.trust_remote_code, unknowns) if config.teacher else None
    job = Job(config, model_of(config, unknowns), gpus, rows or assumed_rows(config.data, unknowns), teacher)
    job.check()
    return job
