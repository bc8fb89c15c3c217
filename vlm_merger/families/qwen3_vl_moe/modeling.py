"""Qwen3-VL-MoE with its mergers replaced."""

from transformers.models.qwen3_vl_moe import modeling_qwen3_vl_moe as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerQwen3VLMoeConfig(QwenConfig, stock.Qwen3VLMoeConfig):
    model_type = "vlm_merger_qwen3_vl_moe"


class Tower(QwenTower, stock.Qwen3VLMoeVisionModel):
    config_class = stock.Qwen3VLMoeVisionModel.config_class


class MergerQwen3VLMoeModel(QwenBody, stock.Qwen3VLMoeModel):
    config_class, tower_class = MergerQwen3VLMoeConfig, Tower


class MergerQwen3VLMoeForConditionalGeneration(QwenVLM, stock.Qwen3VLMoeForConditionalGeneration):
    config_class, body_class = MergerQwen3VLMoeConfig, MergerQwen3VLMoeModel
