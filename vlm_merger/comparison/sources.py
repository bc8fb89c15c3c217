"""What `compare` is given, as result files. A model that has none is evaluated."""

import re
from collections.abc import Iterator
from pathlib import Path

from vlm_merger.errors import UserError
from vlm_merger.files import read_json, read_versioned, write_json
from vlm_merger.terminal import log

STUDY, STUDY_VERSION, RESULT = "study.json", 1, "eval.json"


def seed_folder(study: Path, arm: str, seed: int) -> Path:
    return study / "arms" / arm / f"seed-{seed}"


def result_name(size: int | str | None) -> str:
    """Of a study's run. `size` is given for an elastic model."""
    return f"eval-{size}x{size}.json" if size else RESULT


def result_files(source: str, data: str | None, out: Path) -> Iterator[tuple[str | None, Path]]:
    """`source` is PATH or NAME=PATH. Each file comes with its arm's name, where it has one."""
    name, place = source.split("=", 1) if "=" in source and not Path(source).exists() else (None, source)
    path = Path(place).expanduser()
    if path.is_file():
        yield name, path
    elif (path / STUDY).is_file():
        for arm, seeds in read_versioned(path / STUDY, STUDY_VERSION)["arms"].items():
            for seed in seeds:
                folder = seed_folder(path, arm, seed)
                files = [*folder.glob(RESULT), *sorted(folder.glob(result_name("?")))]
                for file in files:
                    yield (f"{name} {arm}" if name else arm) + file.stem.removeprefix("eval"), file
                if not files:
                    log.print(f"{arm} has not finished seed {seed}, which is left out.")
    elif (path / RESULT).is_file() and not data:
        yield name, path / RESULT
    elif (path / "run.json").is_file() or (path / "config.json").is_file() or (path / "checkpoint.json").is_file():
        yield name, evaluated(path, data, out)
    elif (path / "export").is_dir():
        yield name, evaluated(path / "export", data, out)
    elif files := sorted(path.rglob("*_results.json")):
        yield from ((name, file) for file in files)
    else:
        raise UserError(f"{place} is not a study, a run, a model's folder or a result file.")


def evaluated(model: Path, data: str | None, out: Path) -> Path:
    """On `data`, or else on the held-out rows of the set that the run trained on."""
    from vlm_merger.checkpoints.loading import ModelSource
    from vlm_merger.checkpoints.runs import holds_language_model
    from vlm_merger.data.store import Store
    from vlm_merger.evaluation.answering import Answerer
    from vlm_merger.evaluation.scoring import Protocol, evaluate, evaluation_split

    if holds_language_model(model):
        raise UserError(f"A language model needs its result: vlm-merger lm eval {model} --out {model / RESULT}")
    own = read_json(model / "run.json")["config"]["data"] if (model / "run.json").is_file() else None
    store = evaluation_split(data) if data else Store(own, "held_out") if own and Path(own).is_dir() else None
    if store is None or not len(store):
        raise UserError(
            f"{model} has no {RESULT} and no held-out rows. Give --data DIR, or a result file of `vlm-merger eval`."
        )
    source = ModelSource(str(model))
    weights = source.checkpoint.fingerprint if source.checkpoint else source.fingerprint
    file = (
        out
        / "evaluations"
        / f"{re.sub(r'[^a-zA-Z0-9]+', '-', str(model))[-80:]}-{weights[:8]}{store.fingerprint[:8]}.json"
    )
    if not file.exists():
        log.print(f"Evaluating {model} on the {store.split} rows of {store.folder}.")
        write_json(file, evaluate(Answerer(source), store, Protocol()))
    return file
