"""The model card."""

from pathlib import Path

from jinja2 import Template

from vlm_merger.checkpoints.custom import is_custom
from vlm_merger.checkpoints.inheritance import Inheritance
from vlm_merger.checkpoints.loading import block_sizes, merger_name
from vlm_merger.checkpoints.record import Stage
from vlm_merger.families import IN_VLLM, family_of
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.vlm import VLM
from vlm_merger.model.sizing import Resolution

TEMPLATE = Path(__file__).with_name("card.md.jinja")


def model_card(
    model: VLM,
    resolution: Resolution,
    history: list[Stage] | None,
    remote_code: bool,
    authors: bool,
    preprocessing: Preprocessing | None = None,
    inheritance: Inheritance | None = None,
) -> str:
    family = family_of(model.config.model_type)
    tiled = family.shapes(model.config).tiled  # vLLM's own SmolVLM takes no video
    return Template(TEMPLATE.read_text(encoding="utf-8"), keep_trailing_newline=True).render(
        family=family,
        merger=merger_name(model.config),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        pictures=preprocessing.describe() if preprocessing else "",
        thinks=preprocessing and "enable_thinking" in preprocessing.encoder().template.source,
        size=model.config.block_size,
        sizes=block_sizes(model.config),
        resolution=resolution,
        history=history,
        inheritance=inheritance,
        remote_code=remote_code,
        authors=authors,
        in_vllm=IN_VLLM,
        custom=is_custom(model.config.spec.kind),
        frames=not tiled and {key: getattr(resolution, key) for key in ("fps", "min_frames", "max_frames")},
    )
