"""What `compare` is given, as result files. A model that has none is evaluated."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm, group
from vlm_merger.reports.compare import add_curves, summarise
from vlm_merger.reports.page import write_report
from vlm_merger.reports.results import Result, read_result
from vlm_merger.reports.summary import Comparison
from vlm_merger.support.files import digest, read_versioned, write_json
from vlm_merger.support.ownership import COMPARISON, claimed
from vlm_merger.support.terminal import log

if TYPE_CHECKING:
    from vlm_merger.data.store import Store

STUDY, STUDY_VERSION, RESULT = "study.json", 1, "eval.json"


def seed_folder(study: Path, arm: str, seed: int) -> Path:
    return study / "arms" / arm / f"seed-{seed}"


def result_name(size: int | str | None) -> str:
    """Of a study's run. `size` is given for an elastic model."""
    return f"eval-{size}x{size}.json" if size else RESULT


@dataclass(frozen=True)
class Scoring:
    """How to evaluate a model that comes without a result."""

    data: str | None = None
    max_new_tokens: int | None = None
    trust_remote_code: bool = False
    counted: set[str] = field(default_factory=set)  # the sets whose pictures were counted, by their fingerprints


Pending = Callable[[], Path]  # evaluates a model, and returns the result's file


def result_files(source: str, data: str | None, out: Path) -> Iterator[tuple[str | None, Path]]:
    """`source` is PATH or NAME=PATH. Each file comes with its arm's name, where it has one."""
    return iter(all_result_files([source], Scoring(data), out))


def all_result_files(sources: Sequence[str], scoring: Scoring, out: Path) -> list[tuple[str | None, Path]]:
    """Every source is checked before any is evaluated."""
    found = [entry for source in sources for entry in find_results(source, scoring, out)]
    if scoring.max_new_tokens and all(isinstance(file, Path) for _, file in found):
        raise UserError("--max-new-tokens is for runs and models. These are results, whose answers are written.")
    return [(name, file if isinstance(file, Path) else file()) for name, file in found]


def is_sweep(source: str) -> bool:
    return (Path(source).expanduser() / "sweep.json").is_file()


def sweep_in(source: str) -> Path | None:
    """The source itself, or the one that a study made of its baseline."""
    folder = Path(source).expanduser()
    own = (folder / STUDY).is_file() and is_sweep(str(folder / "sweep"))
    return folder / "sweep" if own else folder if is_sweep(source) else None


def find_results(source: str, scoring: Scoring, out: Path) -> Iterator[tuple[str | None, Path | Pending]]:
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
    elif (path / RESULT).is_file() and not (scoring.data or scoring.max_new_tokens):
        yield name, path / RESULT
    elif any((path / file).is_file() for file in ("run.json", "config.json", "checkpoint.json")):
        yield name, pending(path, scoring, out)
    elif (path / "export").is_dir():
        yield name, pending(path / "export", scoring, out)
    elif files := sorted(path.rglob("*_results.json")):
        yield from ((name, file) for file in files)
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", place) and path.suffix != ".json":
        if not scoring.data:
            raise UserError(f"{place} is not a study, a run or a result here. For a model of the hub, give --data DIR.")
        yield name, pending(path, scoring, out)
    else:
        raise UserError(f"{place} is not a study, a run, a model's folder or a result file.")


def evaluated(model: Path, data: str | None, out: Path) -> Path:
    return pending(model, Scoring(data), out)()


def own_held_out(model: Path) -> "Store":
    """Of the set that a run trained on."""
    from vlm_merger.data.store import Store
    from vlm_merger.engine.run_folder import read_run

    advice = "Give --data DIR, or a result file of `vlm-merger eval`."
    if (model / "run.json").is_file() and Path((config := read_run(model)["config"])["data"]).is_dir():
        identity, store = read_run(model)["identity"], Store(config["data"], "held_out", config.get("media_root"))
        if any(identity.get(key, now) != now for key, now in Store(config["data"]).identity.items()):
            raise UserError(f"{config['data']} is no longer the set that {model} trained on. {advice}")
        if len(store):
            return store
    raise UserError(f"{model} has no {RESULT} and no held-out rows. {advice}")


def pending(model: Path, scoring: Scoring, out: Path) -> Pending:
    from vlm_merger.checkpoints.loading import ModelSource
    from vlm_merger.checkpoints.runs import holds_language_model
    from vlm_merger.evaluation.answering import Answerer
    from vlm_merger.evaluation.scoring import Protocol, evaluate, evaluation_split
    from vlm_merger.evaluation.statistics import warn_if_too_few

    if holds_language_model(model):
        raise UserError(f"A language model needs its result: vlm-merger lm eval {model} --out {model / RESULT}")
    store = evaluation_split(scoring.data) if scoring.data else own_held_out(model)
    source = ModelSource(str(model), scoring.trust_remote_code)
    key = digest(
        source.pixels, source.whole_fingerprint, source.settings_fingerprint, store.identity, scoring.max_new_tokens
    )
    file = out / "evaluations" / f"{re.sub(r'[^a-zA-Z0-9]+', '-', str(model))[-80:]}-{key[:16]}.json"
    if not file.exists() and store.fingerprint not in scoring.counted:
        scoring.counted.add(store.fingerprint)
        warn_if_too_few(store)

    def run() -> Path:
        if not file.exists():
            log.print(f"Evaluating {model} on the {store.split} rows of {store.folder}.")
            write_json(file, evaluate(Answerer(source), store, Protocol(max_new_tokens=scoring.max_new_tokens)))
        return file

    return run


def read_arms(
    sources: Sequence[str],
    out: Path,
    data: str | None = None,
    metric: str = "exact_match",
    max_new_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> list[Arm]:
    found = all_result_files(sources, Scoring(data, max_new_tokens, trust_remote_code), out)
    files = {file.resolve(): (name, file) for name, file in found}
    if not files:
        raise UserError("There are no finished results to compare.")
    results: dict[tuple[str | None, str], Result] = {}
    for name, file in files.values():
        result = read_result(file, metric)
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
