"""What a whole study or retrofit will cost."""

from pathlib import Path
from typing import TypedDict

from vlm_merger.data.reading.containers import find_files, read_rows
from vlm_merger.data.store import Store
from vlm_merger.engine.ranks import GIB
from vlm_merger.estimates.estimate import Estimate, Unknowns, estimate_of, lines_of
from vlm_merger.estimates.stage import Forecast, forecast, planned_job
from vlm_merger.estimates.stand_ins import (
    ANSWER_TOKENS,
    AnsweredRows,
    AssumedRows,
    assumptions,
    is_prepared,
    source_named,
)
from vlm_merger.evaluation.paper import PAPER_TASKS, task_names
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE
from vlm_merger.training.room import disk_needed
from vlm_merger.workflows.retrofit import Retrofit, Retrofitting
from vlm_merger.workflows.study_config import Arm, Study
from vlm_merger.workflows.study_run import settled_arms

BENCHMARK_GPU_HOURS, BENCHMARK_GB = 1.0, 15.0  # guesses, for the paper's ten: one model's run, and their data


class ArmCost(TypedDict):
    name: str
    seeds: int
    gpu_hours: float  # of all its seeds, with the search and the benchmarks
    memory_gib: float


class StudyForecast(Estimate):
    arms: list[ArmCost]


def left_behind(job: Job) -> float:
    """The bytes of a finished stage's checkpoints. The last has no optimizer state."""
    earlier = min(job.config.keep - 1, (job.steps - 1) // job.config.save_every)
    return job.memory.checkpoint_bytes * (earlier + 1 / 3)


def jobs_of(study: Study, arm: Arm, out: Path, gpus: int, unknowns: Unknowns) -> list[Job]:
    jobs = []
    for stage in arm.stages.values():
        rows = None
        if study.synthetic and Path(stage.data) == out / "data" / "all" and not is_prepared(stage.data):
            rows = AssumedRows("The data", assumptions()["synthetic"], unknowns, sum(study.synthetic.rows.values()))
        model = arm.model.model_copy(update={"inherit": bool(arm.model.inherit)})  # a study inherits only when told
        changes = {"model": model, "out": str(out / arm.name), "trust_remote_code": True}
        jobs.append(planned_job(stage.model_copy(update=changes), gpus, unknowns, rows))
    return jobs


def plan_study(study: Study, arms: list[Arm], out: Path, gpu: str, gpus: int) -> StudyForecast:
    """Of the whole study, whatever of it has already run."""
    unknowns, kept, passing = Unknowns(), study.cache_gb * 1e9, 0.0
    costs: list[ArmCost] = []
    for arm in settled_arms(out, arms, "bfloat16"):
        jobs = jobs_of(study, arm, out, gpus, unknowns)
        stages, seeds, model = [forecast(job, gpu) for job in jobs], len(arm.seeds), jobs[0].memory.model_bytes
        hours, trials = seeds * sum(stage["gpu_hours"] for stage in stages), 0
        if search := arm.search:
            trials = len(search.lr) - (not search.steps)  # a trial of full length is the first seed's run
            hours += trials * stages[0]["gpu_hours"] * (search.steps or jobs[0].steps) / jobs[0].steps
        if arm.eval.tasks:
            share = len(task_names(arm.eval.tasks)) / len(PAPER_TASKS)
            each, gb = share * BENCHMARK_GPU_HOURS, share * BENCHMARK_GB
            hours += seeds * each * len(arm.model.sizes or [arm.model.size])
            unknowns.downloads["the benchmarks"] = max(gb, unknowns.downloads.get("the benchmarks", 0))
            unknowns.assume(f"The benchmarks take {each:g} GPU-hours a model, and {gb:g} GB.")
        else:
            unknowns.assume("Scoring on a prepared set takes no time.")
        run, searched = model + sum(map(left_behind, jobs)), trials * left_behind(jobs[0])
        saving = max(disk_needed(job) - left_behind(job) for job in jobs)
        kept += seeds * model + (seeds * run + searched) * (study.keep == "all")
        passing = max(passing, saving + (run + searched) * (study.keep != "all"))
        memory = max(stage["memory_gib"] for stage in stages)
        costs.append({"name": arm.name, "seeds": seeds, "gpu_hours": hours, "memory_gib": memory})
    hours, memory = sum(cost["gpu_hours"] for cost in costs), max(cost["memory_gib"] for cost in costs)
    return {"arms": costs, **estimate_of(gpu, gpus, hours, memory * GIB, kept + passing, unknowns)}


def describe(found: StudyForecast) -> str:
    width = max(len(arm["name"]) for arm in found["arms"])
    row = "{name:{width}}  {seeds:5}  {gpu_hours:9,.1f}  {memory_gib:11.1f}".format
    arms = [f"{'arm':{width}}  seeds  GPU-hours  GiB per GPU", *(row(width=width, **arm) for arm in found["arms"])]
    return "\n".join([*arms, "", *lines_of(found, MEMORY_ADVICE)])


def plan_retrofit(settings: Retrofit, out: Path, gpu: str, gpus: int) -> Forecast:
    unknowns, steps = Unknowns(), Retrofitting(settings, out)
    steps.stock = source_named(settings.model, settings.trust_remote_code, unknowns)
    steps.check()
    rows: Store
    if is_prepared(settings.data):
        rows = AnsweredRows(settings.data, "train", settings.media_root)
        if rows.unanswered:
            unknowns.assume(f"The model's own answers have {ANSWER_TOKENS} tokens.")
    else:
        files = find_files(settings.data, Path()) if Path(settings.data).exists() else []
        count = sum(1 for file, _ in files for _ in read_rows(file))
        rows = AssumedRows(settings.data, assumptions()["data/retrofit"], unknowns, count)
    unknowns.assume("Only the training counts, on every row. Answering and scoring come on top.")
    job = planned_job(steps.config(Path(settings.data), len(rows)), gpus, unknowns, rows)
    return forecast(job, gpu, unknowns, extra_disk=job.memory.model_bytes)  # the export
