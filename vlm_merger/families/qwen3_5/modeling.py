"""Qwen3.5 with its merger replaced."""

from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerQwen3_5Config(QwenConfig, stock.Qwen3_5Config):
    model_type = "vlm_merger_qwen3_5"


class Tower(QwenTower, stock.Qwen3_5VisionModel):
    config_class = stock.Qwen3_5VisionModel.config_class


class MergerQwen3_5Model(QwenBody, stock.Qwen3_5Model):
    config_class, tower_class = MergerQwen3_5Config, Tower


class MergerQwen3_5ForConditionalGeneration(QwenVLM, stock.Qwen3_5ForConditionalGeneration):
    config_class, body_class = MergerQwen3_5Config, MergerQwen3_5Model
