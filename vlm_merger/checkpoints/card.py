"""The model card."""

from pathlib import Path

from jinja2 import Template

from vlm_merger.checkpoints.inheritance import Inheritance
from vlm_merger.checkpoints.loading import block_sizes, merger_name
from vlm_merger.checkpoints.record import Stage
from vlm_merger.families import family_of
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
    return Template(TEMPLATE.read_text(encoding="utf-8"), keep_trailing_newline=True).render(
        family=family_of(model.config.model_type),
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
    )
