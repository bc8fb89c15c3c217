"""Qwen3.5-MoE with its merger replaced."""

from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerQwen3_5MoeConfig(QwenConfig, stock.Qwen3_5MoeConfig):
    model_type = "vlm_merger_qwen3_5_moe"


class Tower(QwenTower, stock.Qwen3_5MoeVisionModel):
    config_class = stock.Qwen3_5MoeVisionModel.config_class


class MergerQwen3_5MoeModel(QwenBody, stock.Qwen3_5MoeModel):
    config_class, tower_class = MergerQwen3_5MoeConfig, Tower


class MergerQwen3_5MoeForConditionalGeneration(QwenVLM, stock.Qwen3_5MoeForConditionalGeneration):
    config_class, body_class = MergerQwen3_5MoeConfig, MergerQwen3_5MoeModel
