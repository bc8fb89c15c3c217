"""Qwen4 with its merger replaced."""

from transformers.models.qwen4 import modeling_qwen4 as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerQwen4Config(QwenConfig, stock.Qwen4Config):
    model_type = "vlm_merger_qwen4"


class Tower(QwenTower, stock.Qwen4VisionModel):
    config_class = stock.Qwen4VisionModel.config_class


class MergerQwen4Model(QwenBody, stock.Qwen4Model):
    config_class, tower_class = MergerQwen4Config, Tower


class MergerQwen4ForConditionalGeneration(QwenVLM, stock.Qwen4ForConditionalGeneration):
    config_class, body_class = MergerQwen4Config, MergerQwen4Model
