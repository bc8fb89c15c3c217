"""Qwen3-VL-MoE, whose published files hold the experts transposed."""

from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from vlm_merger.families.family import Weights
from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.family import QwenFamily
from vlm_merger.families.qwen3_vl_moe.modeling import (
    MergerQwen3VLMoeConfig,
    MergerQwen3VLMoeForConditionalGeneration,
    stock,
)

# transformers converts weights only for the types that it knows.
register_checkpoint_conversion_mapping(
    MergerQwen3VLMoeConfig.model_type, get_checkpoint_conversion_mapping("qwen3_vl_moe")
)


class Qwen3VLMoe(QwenFamily):
    def portable(self, content: dict[str, Any]) -> dict[str, Any]:
        content["text_config"]["norm_topk_prob"] = True  # transformers always does so, and vLLM must be told
        return content

    def as_published(self, weights: Weights) -> Weights:
        """transformers tells the two layouts apart by their shapes, so a square matrix stays as it is."""
        turned = {name: w for name, w in weights.items() if ".mlp.experts." in name and w.shape[1] != w.shape[2]}
        return weights | {name: weight.mT for name, weight in turned.items()}


FAMILY = Qwen3VLMoe(stock.Qwen3VLMoeForConditionalGeneration, MergerQwen3VLMoeForConditionalGeneration, tiny.EXPERTS)
