"""Qwen's families in vLLM."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.qwen3_vl import (
    Qwen3VLDummyInputsBuilder,
    Qwen3VLMultiModalProcessor,
    Qwen3VLProcessingInfo,
)
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY

from vlm_merger.model.merger import build_mergers, merge
from vlm_merger.model.qwen import remove_qk_norm
from vlm_merger.model.qwen_processing import MergerVLProcessor
from vlm_merger.model.variants import Variant
from vlm_merger.serving.plugin import merger_spec, served_class


@lru_cache(maxsize=16)
def as_ours(stock: Any) -> MergerVLProcessor:
    """An elastic model is served at its default size, as a fixed one."""
    processor = MergerVLProcessor(stock.image_processor, stock.tokenizer, stock.video_processor)
    processor.image_processor.merge_sizes = processor.video_processor.merge_sizes = None
    return processor


class QwenInfo(Qwen3VLProcessingInfo):
    def get_hf_config(self) -> Any:
        return self.ctx.get_hf_config()

    def get_hf_processor(self, **kwargs: object) -> MergerVLProcessor:
        return as_ours(super().get_hf_processor(**kwargs))


class QwenPrompts(Qwen3VLMultiModalProcessor):
    def _get_prompt_updates(self, *args: Any, **kwargs: Any) -> Sequence[Any]:
        """Training has no vision tokens around a whole video, whether or not the template writes them."""
        config = self.info.get_hf_config()
        updates = super()._get_prompt_updates(*args, **kwargs)
        image, video = (next(found for found in updates if found.modality == kind) for kind in ("image", "video"))
        wrapped = [config.vision_start_token_id, config.video_token_id, config.vision_end_token_id]
        return [image, replace(video, target=wrapped), replace(video, target=[config.video_token_id])]


def merged(tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any], features: Tensor) -> Tensor:
    """A hook. Without a grid our mergers pass their inputs on, which vLLM stacks: [N,mergers,d] → [B, mergers·h]."""
    grid_thw = torch.as_tensor(kwargs["grid_thw"] if "grid_thw" in kwargs else args[1], device=features.device)
    return torch.cat(merge([tower.merger, *tower.deepstack_merger_list], features.unbind(1), grid_thw, None), dim=1)


class Unrotated(nn.Module):
    """Stands in for the rotary table of a ViT that has none."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.rotary = rotary

    def get_cos_sin(self, positions: int) -> tuple[Tensor, Tensor]:
        cos, sin = self.rotary.get_cos_sin(positions)
        return torch.ones_like(cos), torch.zeros_like(sin)


class WithMergers:
    """It stands before vLLM's class among a class's bases."""

    supports_tower_connector_lora = False
    variant: Variant
    visual: Any
    language_model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "model") -> None:
        spec = merger_spec(vllm_config)
        config = vllm_config.model_config.hf_config
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        if not isinstance(self.visual, StageMissingLayer):  # as it is when only text is served
            self.visual.merger, *deepstack = build_mergers(spec, config.vision_config)
            self.visual.deepstack_merger_list = nn.ModuleList(deepstack)
            self.visual.register_forward_hook(merged, with_kwargs=True)
            if not getattr(config, "vision_rope", True):
                self.visual.rotary_pos_emb = Unrotated(self.visual.rotary_pos_emb)
        if not getattr(config, "qk_norm", True):
            for layer in self.language_model.model.layers:
                if not isinstance(layer, PPMissingLayer):
                    remove_qk_norm(layer)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        if "transposed_experts" in self.variant.traits:  # vLLM takes them as published
            weights = ((name, weight.mT if ".mlp.experts." in name else weight) for name, weight in weights)
        return super().load_weights(weights)  # type: ignore[misc]


@cache
def __getattr__(architecture: str) -> type:
    register = MULTIMODAL_REGISTRY.register_processor(
        QwenPrompts, info=QwenInfo, dummy_inputs=Qwen3VLDummyInputsBuilder
    )
    return register(served_class(architecture, WithMergers))
