"""Where released names now live, so that programs can import them from their old places."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

PACKAGE = "vlm_merger."
# Whole modules under a new name.
MODULES = {
    "checkpoints.authors": "families.qwen3_vl.authors",
    "checkpoints.towers": "families.qwen3_vl.towers",
    "comparison.allowance": "comparison.equal_tokens",
    "comparison.subjects": "comparison.report_wording",
    "data.chat": "families.qwen.chat",
    "data.places": "data.media_files",
    "training.base_job": "engine.job",
    "training.common_config": "engine.config",
    "training.conduct": "engine.lifecycle",
    "training.engine_settings": "engine.deepspeed_settings",
    "training.loss": "engine.loss",
    "training.monitor": "engine.monitor",
    "training.ranks": "engine.ranks",
    "training.snapshots": "engine.snapshots",
    "training.step_trainer": "engine.trainer",
}
# Modules whose names went to others, which are searched in order. One that still exists calls `names_of`.
HOMES = {
    "checkpoints.assemble": ["families.qwen3_vl.pouring"],
    "checkpoints.features": [],
    "checkpoints.hub": ["families.family"],
    "checkpoints.loading": ["families.qwen.chat"],
    "checkpoints.lora": [],
    "checkpoints.preprocessing": ["families.qwen.preprocessing", "families.preprocessing"],
    "checkpoints.saving": ["families.family", "families.qwen.family"],
    "comparison.report": ["comparison.examples", "data.thumbnails"],
    "data.conversations": ["data.media_entries", "data.layouts", "data.answers"],
    "data.encoding": ["families.qwen.encoder"],
    "data.store": ["files"],
    "evaluation.answering": ["families.qwen.preprocessing"],
    "model.configuration": ["families.qwen3_vl.modeling", "families.vlm"],
    "model.elastic": ["families.qwen.elastic", "model.compressors"],
    "model.modeling": ["families.qwen3_vl.modeling", "model.exact_loading"],
    "model.processing": ["families.qwen.processing", "model.sources"],
    "model.tower": ["families.qwen3_vl.modeling", "families.qwen.tower"],
    "training.memory": ["engine.devices"],
    "training.parts": ["engine.optimizer", "families.qwen.family"],
    "training.run_folder": ["engine.run_folder", "checkpoints.runs", "training.base_model"],
    "training.scale": ["training.sized_rows"],
}
RENAMED = {
    "checkpoints.features:SETTINGS": "families.qwen.tower:QwenTower.decisive_settings",
    "checkpoints.lora:TARGETS": "families.qwen.family:LORA_TARGETS",
    "checkpoints.preprocessing:Preprocessing": "families.qwen.preprocessing:QwenPreprocessing",
    "data.conversations:Located": "data.keys:Located",
    "data.encoding:Encoder": "families.qwen.encoder:QwenEncoder",
    "training.scale:Scale": "training.sized_rows:SizedRows",
}


def names_of(module: str) -> Callable[[str], object]:
    """A `__getattr__` for the module."""
    old = module.removeprefix(PACKAGE)

    def find(name: str) -> object:
        if new := RENAMED.get(f"{old}:{name}"):
            return resolve_name(PACKAGE + new)
        for home in [] if name.startswith("_") else HOMES[old]:
            if hasattr(found := import_module(PACKAGE + home), name):
                return getattr(found, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class OldModules(MetaPathFinder, Loader):
    """Python asks it last, so only for modules that have no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(PACKAGE)
        return ModuleSpec(name, self) if old != name and (old in MODULES or old in HOMES) else None

    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES.get(module.__name__.removeprefix(PACKAGE)):
            sys.modules[module.__name__] = import_module(PACKAGE + new)
        else:
            vars(module)["__getattr__"] = names_of(module.__name__)
