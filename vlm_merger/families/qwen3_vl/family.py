"""Dense Qwen3-VL, which also reads and writes the layout of TTR's authors."""

from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3VLForConditionalGeneration

from vlm_merger.families.family import Weights
from vlm_merger.families.qwen import authors
from vlm_merger.families.qwen.family import QwenFamily, has_qwen_shapes
from vlm_merger.families.qwen3_vl.modeling import MergerVLForConditionalGeneration
from vlm_merger.model.errors import UserError
from vlm_merger.model.vlm import VLM, MergerConfig
from vlm_merger.support.files import read_json


class Qwen3VL(QwenFamily):
    def tidy_config(self, content: dict[str, Any]) -> dict[str, Any]:
        content.setdefault("merger", authors.merger_of(content["vision_config"]))
        return super().tidy_config(content)

    def load(self, folder: Path, config: MergerConfig, dtype: torch.dtype | str, **options: Any) -> VLM:
        theirs = "vision_merger_variant" in read_json(folder / "config.json")["vision_config"]
        return super().load(folder, config, dtype, key_mapping=authors.TO_OUR_NAMES if theirs else None, **options)

    def in_authors_layout(self, config: MergerConfig, weights: Weights) -> tuple[dict[str, Any], Weights]:
        spec = config.spec
        plain_ttr = spec.kind in ("mlp", "ttr", "ttr_conv") and spec.options.keys() <= {"ridge_floor", "ridge_init"}
        if not (plain_ttr and has_qwen_shapes(config)):
            raise UserError("The authors' layout holds only Qwen's towers with the paper's mergers and projector.")
        renamed = {authors.their_name(name): tensor for name, tensor in weights.items()}
        return authors.their_config(self.stock_config(config), spec.kind, spec.options), renamed


FAMILY = Qwen3VL(Qwen3VLForConditionalGeneration, MergerVLForConditionalGeneration)
