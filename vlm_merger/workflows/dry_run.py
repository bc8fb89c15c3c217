"""What a whole study or retrofit will cost."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from vlm_merger.data.reading.containers import find_files, read_rows
from vlm_merger.data.reading.folders import media_names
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
from vlm_merger.training.config import StageConfig
from vlm_merger.training.job import Job
from vlm_merger.training.memory import MEMORY_ADVICE
from vlm_merger.workflows.retrofit import Retrofit, Retrofitting
from vlm_merger.workflows.study_config import Search, Study, StudyArm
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


@dataclass
class DryRun:
    """Adds up what a workflow's trainings cost, whatever of them has already run. It writes nothing."""

    gpu: str
    gpus: int
    unknowns: Unknowns = field(default_factory=Unknowns)
    costs: list[ArmCost] = field(default_factory=list)
    kept_bytes: float = 0
    passing_bytes: float = 0  # the most that is on disk for a while

    def add_training(
        self, name: str, jobs: list[Job], seeds: int = 1, search: Search | None = None, keep_all: bool = True
    ) -> list[Forecast]:
        stages = [forecast(job, self.gpu) for job in jobs]
        hours = seeds * sum(stage["gpu_hours"] for stage in stages)
        trials = 0
        if search:
            trials = len(search.lr) if search.steps else len(search.lr) - 1  # one of full length is the first seed's
            hours += trials * stages[0]["gpu_hours"] * (search.steps or jobs[0].steps) / jobs[0].steps
        memory = max(stage["memory_gib"] for stage in stages)
        self.costs.append({"name": name, "seeds": seeds, "gpu_hours": hours, "memory_gib": memory})

        model = jobs[0].memory.model_bytes
        run, searched = model + sum(map(left_behind, jobs)), trials * left_behind(jobs[0])
        passing = max(job.disk_needed - left_behind(job) for job in jobs)
        self.kept_bytes += seeds * model  # the exports
        if keep_all:
            self.kept_bytes += seeds * run + searched
        else:
            passing += run + searched
        self.passing_bytes = max(self.passing_bytes, passing)
        return stages

    def add_benchmarks(self, tasks: str, models: int) -> None:
        """For the training that was added last."""
        share = len(task_names(tasks)) / len(PAPER_TASKS)
        hours, size = share * BENCHMARK_GPU_HOURS, share * BENCHMARK_GB
        self.costs[-1]["gpu_hours"] += models * hours
        downloads = self.unknowns.downloads
        downloads["the benchmarks"] = max(size, downloads.get("the benchmarks", 0))
        self.unknowns.assume(f"The benchmarks take {hours:g} GPU-hours a model, and {size:g} GB.")

    def total(self) -> Estimate:
        hours = sum(cost["gpu_hours"] for cost in self.costs)
        memory = GIB * max(cost["memory_gib"] for cost in self.costs)
        return estimate_of(self.gpu, self.gpus, hours, memory, self.kept_bytes + self.passing_bytes, self.unknowns)


def plan_study(study: Study, arms: list[StudyArm], out: Path, gpu: str, gpus: int) -> StudyForecast:
    plan = DryRun(gpu, gpus, kept_bytes=study.cache_gb * 1e9)

    def job_of(arm: StudyArm, stage: StageConfig) -> Job:
        rows = None
        if study.synthetic and Path(stage.data) == out / "data" / "all" and not is_prepared(stage.data):
            count = sum(study.synthetic.rows.values())
            rows = AssumedRows("The data", assumptions()["synthetic"], plan.unknowns, count)
        model = arm.model.model_copy(update={"inherit": bool(arm.model.inherit)})  # a study inherits only when told
        changes = {"model": model, "out": str(out / arm.name), "trust_remote_code": True}
        return planned_job(stage.model_copy(update=changes), gpus, plan.unknowns, rows)

    for arm in settled_arms(out, arms, "bfloat16"):
        jobs = [job_of(arm, stage) for stage in arm.stages.values()]
        plan.add_training(arm.name, jobs, len(arm.seeds), arm.search, study.keep == "all")
        if arm.eval.tasks:
            plan.add_benchmarks(arm.eval.tasks, len(arm.seeds) * len(arm.model.sizes or [arm.model.size]))
        else:
            plan.unknowns.assume("Scoring on a prepared set takes no time.")
    return {"arms": plan.costs, **plan.total()}


def describe(found: StudyForecast) -> str:
    width = max(len(arm["name"]) for arm in found["arms"])
    row = "{name:{width}}  {seeds:5}  {gpu_hours:9,.1f}  {memory_gib:11.1f}".format
    arms = [f"{'arm':{width}}  seeds  GPU-hours  GiB per GPU", *(row(width=width, **arm) for arm in found["arms"])]
    return "\n".join([*arms, "", *lines_of(found, MEMORY_ADVICE)])


def rows_of(settings: Retrofit, unknowns: Unknowns) -> Store:
    data = Path(settings.data)
    if is_prepared(data):
        rows = AnsweredRows(data, "train", settings.media_root)
        if rows.unanswered:
            unknowns.assume(f"The model's own answers have {ANSWER_TOKENS} tokens.")
        return rows
    files = find_files(settings.data, Path()) if data.exists() else []
    count = sum(1 for file, _ in files for _ in read_rows(file))
    if settings.prompt and data.is_dir():  # its tables may not name every picture
        count = max(count, len(media_names(data)))
    return AssumedRows(settings.data, assumptions()["data/retrofit"], unknowns, count)


def plan_retrofit(settings: Retrofit, out: Path, gpu: str, gpus: int) -> Forecast:
    plan, retrofitting = DryRun(gpu, gpus), Retrofitting(settings, out)
    retrofitting.stock = source_named(settings.model, settings.trust_remote_code, plan.unknowns)
    retrofitting.check()
    rows = rows_of(settings, plan.unknowns)
    plan.unknowns.assume("Only the training counts, on every row. Answering and scoring come on top.")
    job = planned_job(retrofitting.config(Path(settings.data), len(rows)), gpus, plan.unknowns, rows)
    (stage,) = plan.add_training("retrofit", [job])
    return {**stage, **plan.total()}
