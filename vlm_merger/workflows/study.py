"""Runs every arm and seed, and compares them. Several processes may share one study: each takes what is free."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODELS, write_random_model
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic.sets import synthesise_mixture
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.benchmark_data import require_data
from vlm_merger.evaluation.benchmarks import find_tasks
from vlm_merger.evaluation.statistics import warn_if_too_few
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import spread
from vlm_merger.reports.arms import choose_baseline
from vlm_merger.reports.summary import Comparison
from vlm_merger.support import ownership
from vlm_merger.support.files import read_versioned, write_json
from vlm_merger.support.locks import InUse, locked
from vlm_merger.support.reuse import Kept
from vlm_merger.support.terminal import log
from vlm_merger.workflows.compare import STUDY, STUDY_VERSION, compare, read_arms
from vlm_merger.workflows.ladder import write_ladder
from vlm_merger.workflows.steps import Action, Runner
from vlm_merger.workflows.study_config import Study, StudyArm, baseline_of, has_trained
from vlm_merger.workflows.study_run import SeedRun, questions_for, settled_arms
from vlm_merger.workflows.training import Stopped

CHECKED_ROWS = 2000  # of the questions, before training. A result counts all of them


def run_study(study: Study, arms: list[StudyArm], out: Path, ranks: int | None = None) -> Comparison | None:
    """Returns the comparison, or None where another process will write it."""
    runner, ranks = Runner(), ranks or torch.cuda.device_count() or 1
    with ownership.claimed(out, ownership.STUDY, wait=True):
        arms = settled_arms(out, arms)
        # First seeds first, so that a study cut short still has every arm.
        places = range(max(len(arm.seeds) for arm in arms))
        runs = [
            SeedRun(out, arm, arm.seeds[place], ranks) for place in places for arm in arms if place < len(arm.seeds)
        ]
        first_seeds = runs[: len(arms)]
        set_up(study, arms, out)
        for run in first_seeds:
            run.claim()
        list_arms(arms, out)
    failures = work(runs, runner, study.keep == "all")
    with locked(out, wait=True):
        list_arms(arms, out)  # again, since a process that shares the folder may have chosen others
        if failures:
            raise UserError(" ".join([*failures, f"`vlm-merger compare {out}` compares what has finished."]))
        if not all(run.finished for run in runs):
            log.print("Other processes have the remaining runs. The last to finish writes the report.")
            return None
        others = {home.name for home in out.glob("arms/*") if has_trained(home)} - {arm.name for arm in arms}
        if others:
            log.print(f"The report leaves out {', '.join(sorted(others))}, whose work stays in {out / 'arms'}.")
        if study.sweep:
            sweep_baseline(study, first_seeds, out, runner)
        kept = Kept(out / ".times")
        runner.run(Action(f"Timing {run.arm.name}", partial(run.time_prefill, kept)) for run in first_seeds)
        shown = study.model_dump(include={"metric", "paper", "pictures"})
        return compare([str(out)], out, baseline=baseline_of(study, arms), **shown)


def work(runs: list[SeedRun], runner: Runner, keep_all: bool) -> list[str]:
    """Returns the failures. One arm's does not hold up the others."""
    waiting, failures = list(runs), []
    while run := next((run for run in waiting if run.ready), None):
        waiting.remove(run)
        run.training.title = f"{run} ({runs.index(run) + 1} of {len(runs)})"
        try:
            with locked(run.training.folder):
                runner.run(run.steps(keep_all))
        except InUse:
            continue
        except Stopped:
            raise
        except UserError as error:
            failures.append(f"{run} failed: {error}")
            log.print(failures[-1])
    return failures


def list_arms(arms: list[StudyArm], out: Path) -> None:
    """`compare` reads these, and no other arm that the folder holds."""
    write_json(out / STUDY, {"format_version": STUDY_VERSION, "arms": {arm.name: arm.seeds for arm in arms}})


def sweep_baseline(study: Study, first_seeds: list[SeedRun], out: Path, runner: Runner) -> None:
    arms = read_arms([str(out)], out, metric=study.metric)
    baseline = choose_baseline(arms, baseline_of(study, [run.arm for run in first_seeds])) or arms[0]
    for run in first_seeds:
        for size, file in run.results.items():
            if file == baseline.results[0].path and run.arm.eval.data and baseline.visual_tokens:
                model = ModelSource(str(run.training.export), trust_remote_code=True, size=size)
                answerer = Answerer(model, ranks=None, cache=run.answerer(size).lazy.cache)
                write_ladder(answerer, (questions_for(run.arm), run.protocol), out / "sweep", study.metric, runner)


def set_up(study: Study, arms: list[StudyArm], out: Path) -> None:
    """Makes what the study makes itself, and looks for the rest before anything trains."""
    if (out / STUDY).exists():
        read_versioned(out / STUDY, STUDY_VERSION)
    else:
        write_json(out / STUDY, {"format_version": STUDY_VERSION, "arms": {}})
    for name, model_type in RANDOM_MODELS.items():
        if any(str(out / name) in (arm.model.vision, arm.model.llm) for arm in arms):
            write_random_model(out / name, model_type)
    synthetic = study.synthetic
    if synthetic:
        held_out = dict.fromkeys(synthetic.rows, synthetic.held_out)
        synthesise_mixture(out / "data" / "all", synthetic.rows, held_out, synthetic.seed)
    for data, media_root in {(stage.data, stage.media_root) for arm in arms for stage in arm.stages.values()}:
        store = Store(data, "train", media_root)
        store.require_answers()
        store.require_media()
    for tasks, folder in {(arm.eval.tasks, arm.eval.include_path) for arm in arms}:
        if tasks:
            include_path = Path(folder) if folder else None
            require_data(*find_tasks(tasks, include_path), include_path)

    def steps(arm: StudyArm) -> list[Any]:
        return [(s.data, s.batch_size, s.steps or s.epochs, s.balance) for s in arm.stages.values()]

    for arm in arms:
        if steps(arm) != steps(arms[0]):
            log.print(f"Warning: {arm.name} will not train on the same steps as {arms[0].name}.")
        if arm.eval.data:
            require_unseen(arm, questions_for(arm))
    for arm in {(arm.eval.data, arm.eval.limit): arm for arm in arms if arm.eval.data}.values():
        warn_if_too_few(questions_for(arm), arm.eval.limit)


def require_unseen(arm: StudyArm, questions: Store) -> None:
    """A few shared pictures are a warning, and so is overlap that the set's maker allowed."""
    stores = [Store(data) for data in {stage.data for stage in arm.stages.values()}]
    asked = spread(len(questions), min(len(questions), CHECKED_ROWS))
    seen = questions.among(np.concatenate([store.hashes for store in stores]), asked).mean() if asked else 0
    if seen > 0.5 and not (questions.split == "held_out" and questions.manifest.get("overlap") == "allow"):
        raise UserError(
            f"{arm.name} would be scored on its training rows, which are {seen:.0%} of the questions. Train and "
            "evaluate on one set that was prepared with --held-out, or set eval.data or eval.tasks to other rows."
        )
    if seen:
        log.print(f"Warning: {seen:.1%} of {arm.name}'s questions are about pictures or texts that it trains on.")
