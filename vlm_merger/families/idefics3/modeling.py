"""SmolVLM with its connector replaced."""

from transformers.models.idefics3 import modeling_idefics3 as stock

from vlm_merger.model.smolvlm import SmolBody, SmolConfig, SmolTower, SmolVLM


class MergerIdefics3Config(SmolConfig, stock.Idefics3Config):
    model_type = "vlm_merger_idefics3"


class Tower(SmolTower, stock.Idefics3VisionTransformer):
    config_class = stock.Idefics3VisionTransformer.config_class


class MergerIdefics3Model(SmolBody, stock.Idefics3Model):
    config_class, tower_class = MergerIdefics3Config, Tower


class MergerIdefics3ForConditionalGeneration(SmolVLM, stock.Idefics3ForConditionalGeneration):
    config_class, body_class = MergerIdefics3Config, MergerIdefics3Model
