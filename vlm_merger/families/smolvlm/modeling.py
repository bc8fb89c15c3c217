"""SmolVLM2 with its connector replaced."""

from transformers.models.smolvlm import modeling_smolvlm as stock

from vlm_merger.model.smolvlm import SmolBody, SmolConfig, SmolTower, SmolVLM


class MergerSmolVLMConfig(SmolConfig, stock.SmolVLMConfig):
    model_type = "vlm_merger_smolvlm"


class Tower(SmolTower, stock.SmolVLMVisionTransformer):
    config_class = stock.SmolVLMVisionTransformer.config_class


class MergerSmolVLMModel(SmolBody, stock.SmolVLMModel):
    config_class, tower_class = MergerSmolVLMConfig, Tower


class MergerSmolVLMForConditionalGeneration(SmolVLM, stock.SmolVLMForConditionalGeneration):
    config_class, body_class = MergerSmolVLMConfig, MergerSmolVLMModel
