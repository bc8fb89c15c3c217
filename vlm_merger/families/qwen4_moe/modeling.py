"""Qwen4-MoE with its merger replaced."""

from transformers.models.qwen4_moe import modeling_qwen4_moe as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerQwen4MoeConfig(QwenConfig, stock.Qwen4MoeConfig):
    model_type = "vlm_merger_qwen4_moe"


class Tower(QwenTower, stock.Qwen4MoeVisionModel):
    config_class = stock.Qwen4MoeVisionModel.config_class


class MergerQwen4MoeModel(QwenBody, stock.Qwen4MoeModel):
    config_class, tower_class = MergerQwen4MoeConfig, Tower


class MergerQwen4MoeForConditionalGeneration(QwenVLM, stock.Qwen4MoeForConditionalGeneration):
    config_class, body_class = MergerQwen4MoeConfig, MergerQwen4MoeModel
