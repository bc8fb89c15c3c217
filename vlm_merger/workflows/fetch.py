"""Downloads what a later command will ask the hub for, so that it can run with no network."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.hub import HUB_ID, model_folder
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODELS
from vlm_merger.estimates.stage import ASSEMBLED, FIRST_STAGE, PAPER_MODEL
from vlm_merger.estimates.stand_ins import is_prepared
from vlm_merger.evaluation.benchmark_data import require_data
from vlm_merger.evaluation.benchmarks import find_tasks
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import CONFIGS, find_config, read_yaml
from vlm_merger.support.terminal import log, out
from vlm_merger.training.config import load_config
from vlm_merger.workflows.study_config import load_study


@dataclass
class Needs:
    models: list[str] = field(default_factory=list)
    benchmarks: list[tuple[str, Path | None]] = field(default_factory=list)  # tasks, and a folder of one's own
    data: list[str] = field(default_factory=list)  # prepared sets

    def add(self, name: str, overrides: Sequence[str]) -> None:
        """`name` is a study, a stage's config or a model."""
        if not is_config(name):
            self.models.append(name)
            return
        path = find_config(name, "study")
        content = read_yaml(path)
        if isinstance(content.get("base"), dict):
            self.add_study(path, overrides)
        elif isinstance(content.get("attention"), dict) or "tokenizer" in content:
            raise UserError(f"{name} is a language model's. `vlm-merger lm prepare {name}` fetches all that it needs.")
        else:
            stage = load_config(path, overrides)
            self.add_model(stage.model)
            self.add_model(stage.teacher)
            self.data.append(stage.data)

    def add_study(self, path: Path, overrides: Sequence[str]) -> None:
        study, arms = load_study(path, overrides, Path("study"))
        for arm in arms:
            self.add_model(arm.model)
            for stage in arm.stages.values():
                self.add_model(stage.teacher)
                if not study.synthetic:
                    self.data.append(stage.data)
            if arm.eval.tasks:
                self.benchmarks.append((arm.eval.tasks, Path(arm.eval.include_path) if arm.eval.include_path else None))

    def add_model(self, model: str | Assembly | None) -> None:
        if not model:
            return
        if isinstance(model, Assembly):
            self.models += [name for name in (model.vision, model.llm) if name and Path(name).name not in RANDOM_MODELS]
        elif model not in (ASSEMBLED, FIRST_STAGE) or Path(model).exists():
            self.models.append(model)
        elif not Path(ASSEMBLED).exists():
            log.print(f"{model} is not there, and is taken to be the paper's 4B model.")
            self.add_model(PAPER_MODEL)


def is_config(name: str) -> bool:
    path = Path(name).expanduser()
    if path.exists():
        return path.is_file()
    return (CONFIGS / f"{name}.yaml").is_file() or path.suffix in (".yaml", ".yml") or not HUB_ID.fullmatch(name)


def fetch(names: Sequence[str], overrides: Sequence[str], tasks: str | None, include_path: Path | None) -> None:
    if not names and not tasks:
        raise UserError("Name a study, a config or a model, or give --tasks.")
    if overrides and sum(map(is_config, names)) != 1:
        raise UserError(f"{overrides[0]} changes a study or a config, so name exactly one.")
    needs = Needs(benchmarks=[(tasks, include_path)] if tasks else [])
    for name in names:
        needs.add(name, overrides)
    # A slip in a task's name should not wait for the models' download.
    benchmarks = [(*find_tasks(listed, folder), folder) for listed, folder in dict.fromkeys(needs.benchmarks)]
    for model in dict.fromkeys(needs.models):
        out.print(f"{model} is in {model_folder(ModelSource(model).base)}.")
    for found, manager, folder in benchmarks:
        require_data(found, manager, folder)
        out.print(f"The data of {', '.join(found)} is here.")
    for data in dict.fromkeys(needs.data):
        if not is_prepared(data):
            out.print(f"{data} is not prepared yet. The scripts in data_prep/ download the paper's sets.")
