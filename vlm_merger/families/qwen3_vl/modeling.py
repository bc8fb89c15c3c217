"""Qwen3-VL with its mergers replaced."""

from torch import nn
from transformers import Qwen3VLConfig
from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

from vlm_merger.model.qwen import QwenBody, QwenConfig, QwenTower, QwenVLM


class MergerVLConfig(QwenConfig, Qwen3VLConfig):
    """Its two switches let other towers in."""

    model_type = "vlm_merger"

    vision_rope: bool = True  # False for a SigLIP tower
    qk_norm: bool = True  # False for a Llama-style LM


class Tower(QwenTower, stock.Qwen3VLVisionModel):
    config_class = stock.Qwen3VLVisionModel.config_class


class MergerVLModel(QwenBody, stock.Qwen3VLModel):
    config_class, tower_class = MergerVLConfig, Tower

    def __init__(self, config: MergerVLConfig) -> None:
        super().__init__(config)
        if not config.qk_norm:
            for layer in self.language_model.layers:
                layer.self_attn.q_norm, layer.self_attn.k_norm = nn.Identity(), nn.Identity()


class MergerVLForConditionalGeneration(QwenVLM, stock.Qwen3VLForConditionalGeneration):
    config_class, body_class = MergerVLConfig, MergerVLModel
