"""`vlm-merger compare`: finds the results that it is given, evaluates models that have none, and writes the report."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import holds_language_model
from vlm_merger.data.store import Store
from vlm_merger.engine.run_folder import read_run
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.scoring import Protocol, evaluation_split
from vlm_merger.evaluation.statistics import warn_if_too_few
from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm, group
from vlm_merger.reports.compare import add_curves, summarise
from vlm_merger.reports.page import write_report
from vlm_merger.reports.results import Result, read_result
from vlm_merger.reports.summary import Comparison
from vlm_merger.support.files import read_versioned
from vlm_merger.support.ownership import COMPARISON, claimed
from vlm_merger.support.terminal import log
from vlm_merger.workflows.steps import Runner, Scoring

STUDY, STUDY_VERSION, RESULT = "study.json", 1, "eval.json"


def seed_folder(study: Path, arm: str, seed: int) -> Path:
    return study / "arms" / arm / f"seed-{seed}"


def result_name(size: int | str | None) -> str:
    """Of a study's run. `size` is given for an elastic model."""
    return f"eval-{size}x{size}.json" if size else RESULT


def is_sweep(source: str) -> bool:
    return (Path(source).expanduser() / "sweep.json").is_file()


def sweep_in(source: str) -> Path | None:
    """The source itself, or the one that a study made of its baseline."""
    folder = Path(source).expanduser()
    own = (folder / STUDY).is_file() and is_sweep(str(folder / "sweep"))
    return folder / "sweep" if own else folder if is_sweep(source) else None


def find_results(source: str, data: str | None, anew: bool) -> Iterator[tuple[str | None, Path]]:
    """`source` is PATH or NAME=PATH. Gives result files, and models that need one, each with its arm's name if any.

    With `anew`, a model is evaluated even if it has a result.
    """
    if "://" in source:
        raise UserError("To compare a server, give the file that `vlm-merger eval URL --data DIR --out FILE` writes.")
    name, place = source.split("=", 1) if "=" in source and not Path(source).exists() else (None, source)
    path = Path(place).expanduser()
    if path.is_file():
        yield name, path
    elif (path / STUDY).is_file():
        for arm, seeds in read_versioned(path / STUDY, STUDY_VERSION, "arms")["arms"].items():
            for seed in seeds:
                folder = seed_folder(path, arm, seed)
                files = [*folder.glob(RESULT), *sorted(folder.glob(result_name("?")))]
                for file in files:
                    yield (f"{name} {arm}" if name else arm) + file.stem.removeprefix("eval"), file
                if not files:
                    log.print(f"{arm} has not finished seed {seed}, which is left out.")
    elif (path / RESULT).is_file() and not anew:
        yield name, path / RESULT
    elif any((path / file).is_file() for file in ("run.json", "config.json", "checkpoint.json")):
        yield name, path
    elif (path / "export").is_dir():
        yield name, path / "export"
    elif files := sorted(path.rglob("*_results.json")):
        yield from ((name, file) for file in files)
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", place) and path.suffix != ".json":
        if not data:
            raise UserError(f"{place} is not a study, a run or a result here. For a model of the hub, give --data DIR.")
        yield name, path
    else:
        raise UserError(f"{place} is not a study, a run, a model's folder or a result file.")


def own_held_out(model: Path) -> Store:
    """Of the set that a run trained on."""
    advice = "Give --data DIR, or a result file of `vlm-merger eval`."
    run = read_run(model) if (model / "run.json").is_file() else None
    if run and Path(run["config"]["data"]).is_dir():
        data = run["config"]["data"]
        if any(run["identity"].get(key, now) != now for key, now in Store(data).identity.items()):
            raise UserError(f"{data} is no longer the set that {model} trained on. {advice}")
        store = Store(data, "held_out", run["config"].get("media_root"))
        if len(store):
            return store
    raise UserError(f"{model} has no {RESULT} and no held-out rows. {advice}")


def evaluate_all(
    models: list[Path], data: str | None, max_new_tokens: int | None, trust_remote_code: bool, out: Path
) -> dict[Path, Path]:
    """Each model's result file. Every model is checked before any is evaluated."""
    steps, stores = {}, {}
    for model in models:
        if holds_language_model(model):
            raise UserError(f"A language model needs its result: vlm-merger lm eval {model} --out {model / RESULT}")
        store = evaluation_split(data) if data else own_held_out(model)
        answerer = Answerer(ModelSource(str(model), trust_remote_code))
        steps[model] = Scoring(answerer, (store, Protocol(max_new_tokens=max_new_tokens)), out / "evaluations")
        stores[store.fingerprint] = store
    if not all(step.done for step in steps.values()):
        for store in stores.values():
            warn_if_too_few(store)
    Runner().run(steps.values())
    return {model: step.file for model, step in steps.items()}


def read_arms(
    sources: Sequence[str],
    out: Path,
    data: str | None = None,
    metric: str = "exact_match",
    max_new_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> list[Arm]:
    found = [entry for source in sources for entry in find_results(source, data, bool(data or max_new_tokens))]
    if not found:
        raise UserError("There are no finished results to compare.")
    models = [path for _, path in found if not path.is_file()]
    if max_new_tokens and not models:
        raise UserError("--max-new-tokens is for runs and models. These are results, whose answers are written.")
    evaluated = evaluate_all(models, data, max_new_tokens, trust_remote_code, out)
    results: dict[tuple[str | None, str], Result] = {}
    for name, path in {path.resolve(): (name, path) for name, path in found}.values():
        result = read_result(evaluated.get(path, path), metric)
        key = name, result.origin
        results[key] = results[key].updated(result) if key in results else result
    return group([(name, result) for (name, _), result in results.items()])


def compare(
    sources: Sequence[str],
    out: Path,
    data: str | None = None,
    metric: str = "exact_match",
    baseline: str | None = None,
    paper: bool = False,
    max_new_tokens: int | None = None,
    trust_remote_code: bool = False,
    pictures: bool = True,
) -> Comparison:
    sweeps = [folder for source in sources if (folder := sweep_in(source))]
    with claimed(out, COMPARISON):
        others = [source for source in sources if not is_sweep(source)]
        arms = read_arms(others, out, data, metric, max_new_tokens, trust_remote_code)
        summary = summarise(arms, metric, baseline, paper)
        for folder in sweeps:
            add_curves(summary, arms, folder)
        write_report(summary, arms, out, pictures)
    return summary
