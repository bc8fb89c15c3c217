"""The entry point that lmms-eval loads at each start, so it imports nothing heavy."""

from typing import Any

NAME = "vlm_merger"


def manifest() -> Any:
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest(model_id=NAME, chat_class_path="vlm_merger.evaluation.lmms_adapter.Adapter")
