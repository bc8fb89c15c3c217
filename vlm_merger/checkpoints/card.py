"""The model card."""

from pathlib import Path
from typing import Any

from jinja2 import Template

from vlm_merger.checkpoints.loading import block_sizes, merger_name
from vlm_merger.model.sizing import Resolution

TEMPLATE = Path(__file__).with_name("card.md.jinja")


def model_card(
    model: Any, resolution: Resolution, history: list[dict[str, Any]] | None, remote_code: bool, authors: bool
) -> str:
    vision = model.config.vision_config
    return Template(TEMPLATE.read_text(encoding="utf-8"), keep_trailing_newline=True).render(
        merger=merger_name(model.config),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        block=vision.patch_size * vision.spatial_merge_size,
        size=vision.spatial_merge_size,
        sizes=block_sizes(model.config),
        resolution=resolution,
        history=history,
        remote_code=remote_code,
        authors=authors,
    )
