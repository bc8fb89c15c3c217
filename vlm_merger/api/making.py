"""`assemble`, `train` and `export`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from vlm_merger.api.arguments import Dtype, PathArgument, given, path_of, plain, require_positive, several, torch_dtype
from vlm_merger.api.results import Run, Written
from vlm_merger.checkpoints import assemble as assembling
from vlm_merger.checkpoints import export as exporting
from vlm_merger.checkpoints.export import ExportLayout
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.runs import holds_language_model
from vlm_merger.engine.run_folder import read_metrics
from vlm_merger.model.errors import UserError
from vlm_merger.support.settings import find_config, merge, override, read_yaml, validate
from vlm_merger.training import train as training
from vlm_merger.training.config import StageConfig
from vlm_merger.workflows.training import finished, launch


def assemble(
    vision: PathArgument,
    out: PathArgument,
    *,
    llm: PathArgument | None = None,
    merger: str | None = None,
    size: int | None = None,
    inherit: bool = False,
    skip_repeats: bool = False,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Written:
    """Joins a tower, a language model and new mergers. `settings` are the other keys of a stage's `model`.

    The mergers are 3×3 `ttr_conv`, unless `skip_repeats` is all that is asked for: then they stay the source's own.
    """
    named = given(vision=vision, llm=llm, merger=merger, size=size, inherit=inherit, options=options)
    if skip_repeats:
        named["skip_repeats"] = True
        if llm is None and merger is None and size is None:
            named |= assembling.own_merger(ModelSource(plain(vision), settings.get("trust_remote_code", False)))
    assembling.assemble(validate(assembling.Assembly, plain(named | settings), "assemble"), path_of(out))
    return Written(path_of(out))


def train(config: PathArgument, overrides: Sequence[str] = (), *, ranks: int = 1, **settings: Any) -> Run:
    """Runs or resumes a stage: a YAML file, or a shipped config. `overrides` are key=value, and `settings` are keys.

    One rank is this process, which may itself be one of a launcher's. More are started on this node.
    """
    require_positive(ranks=ranks)
    path = find_config(plain(config))
    stage = validate(StageConfig, merge(override(read_yaml(path), several(overrides)), plain(settings)), path.name)
    if ranks == 1:
        training.train(stage)
    else:
        launch(stage, ranks)
    out = Path(stage.out)
    return Run(out, finished(out), read_metrics(out))


def export(
    model: PathArgument,
    out: PathArgument,
    *,
    dtype: Dtype | None = None,
    size: int | None = None,
    boldness: int | None = None,
    layout: ExportLayout = "auto",
    base: PathArgument | None = None,
    trust_remote_code: bool = False,
) -> Written:
    """Writes a run, a checkpoint or the authors' layout as a Hugging Face folder.

    `boldness` sets how boldly the copy skips repeats. With 0 it skips none.
    """
    if layout not in get_args(ExportLayout):
        raise UserError(f"layout must be one of {', '.join(get_args(ExportLayout))}, and not {layout}.")
    name = plain(model)
    if holds_language_model(name):
        from vlm_merger.language import source as language

        if size or base or boldness or layout != "auto":
            raise UserError(f"{name} is a language model, which has no --size, --boldness, --base or other --layout.")
        language.export(language.LanguageSource(name), path_of(out), torch_dtype(dtype))
    else:
        source = ModelSource(name, trust_remote_code, size, plain(base))
        exporting.export(source, path_of(out), torch_dtype(dtype), layout, **given(boldness=boldness))
    return Written(path_of(out))
