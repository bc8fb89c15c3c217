"""Qwen4-Exp with its merger replaced."""

from transformers.models.qwen4_exp import modeling_qwen4_exp as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerQwen4ExpConfig(QwenConfig, stock.Qwen4ExpConfig):
    model_type = "vlm_merger_qwen4_exp"


class Tower(QwenTower, stock.Qwen4ExpVisionModel):
    config_class = stock.Qwen4ExpVisionModel.config_class


class MergerQwen4ExpModel(QwenBody, stock.Qwen4ExpModel):
    config_class, tower_class = MergerQwen4ExpConfig, Tower


class MergerQwen4ExpForConditionalGeneration(QwenVLM, stock.Qwen4ExpForConditionalGeneration):
    config_class, body_class = MergerQwen4ExpConfig, MergerQwen4ExpModel
