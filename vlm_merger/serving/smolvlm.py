"""SmolVLM in vLLM, whose own class takes neither videos nor tiles of another size."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.transformers_utils.processor import cached_processor_from_config

from vlm_merger.model.folding import Folding
from vlm_merger.model.smolvlm import independent_runs, with_exact_positions, with_smooth_positions
from vlm_merger.model.smolvlm_connector import connector_of, tile_tokens
from vlm_merger.model.smolvlm_processing import MergerSmolProcessor
from vlm_merger.serving.planned import make_room_for_gaps, skips_repeats, spans_of
from vlm_merger.serving.plugin import merger_spec, served_class
from vlm_merger.serving.smolvlm_prompts import PLACEHOLDERS, SmolDummies, SmolInfo, SmolPrompts


def planned(tower: Any, tiles: Tensor, offsets: Tensor) -> Tensor:
    """As `SmolTower.planned`, with vLLM's layers: tiles [t,3,S,S], offsets [t,s²] → [t,s²,d]."""
    side = tiles.shape[-1] // tower.config.patch_size
    folding = Folding(offsets.flatten(), torch.tensor([[len(tiles), side, side]]))
    whole = tiles.new_ones(len(tiles), side, side, dtype=torch.bool)
    x = tower.embeddings(pixel_values=tiles, patch_attention_mask=whole).flatten(0, 1)[folding.computed]
    for block in tower.encoder.layers:
        own = block.self_attn
        q, k, v = own.qkv_proj(block.layer_norm1(x))[0].unflatten(1, (3, own.num_heads_per_partition, -1)).unbind(1)
        x = x + own.out_proj(folding.attention(q, k, v))[0]
        x = x + block.mlp(block.layer_norm2(x))
    return tower.post_layernorm(x)[folding.stand_ins].unflatten(0, (len(tiles), -1))


class WithConnector:
    """It stands before vLLM's class among a class's bases."""

    supports_tower_connector_lora = supports_mm_device_do_normalize = False
    supports_mrope = True  # it is how vLLM asks a model for positions. See `plugin.with_own_positions`
    config: Any
    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        spec, settings = merger_spec(vllm_config), vllm_config.model_config
        if skips_repeats(settings.hf_config):
            make_room_for_gaps(settings)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self.processor = cached_processor_from_config(settings, MergerSmolProcessor)
        if not isinstance(self.model.connector, StageMissingLayer):  # as it is when only text is served
            self.model.connector = connector_of(spec, settings.hf_config)
            embeddings = self.model.vision_model.embeddings
            embeddings.register_forward_pre_hook(with_exact_positions, with_kwargs=True)
            embeddings.register_forward_hook(with_smooth_positions, with_kwargs=True)

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return PLACEHOLDERS[modality]

    def embed_multimodal(self, **fields: Any) -> list[Tensor]:
        """Each item's tokens, [kept,h]. The tiles are on the CPU, and go to the ViT a few at a time."""
        items: list[Tensor] = []
        for kind in (name.removesuffix("_tiles") for name in fields if name.endswith("_tiles")):
            tiles, offsets, kept, counts = (fields[f"{kind}_{key}"] for key in ("tiles", "offsets", "kept", "count"))
            lengths = independent_runs(offsets)
            runs = zip(tiles.split(lengths), offsets.split(lengths), kept.split(lengths), strict=True)
            tokens = torch.cat([self.visual_tokens(*run) for run in runs])
            items += tokens.split([int(own.sum()) for own in kept.split(counts.tolist())])
        return items

    def visual_tokens(self, tiles: Tensor, offsets: Tensor, kept: Tensor) -> Tensor:
        """tiles [t,3,S,S] uint8, offsets [t,s²], kept [t,B] → [kept,h]."""
        tower = self.model.vision_model
        weight = tower.embeddings.position_embedding.weight
        tiles = self.processor.normalised(tiles.to(weight.device)).to(weight.dtype)
        features = planned(tower, tiles, offsets.to(weight.device)) if offsets.any() else tower(pixel_values=tiles)
        return tile_tokens(self.model.connector, features, self.config.scale_factor)[kept.to(weight.device)]

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """[3,L], the same on each axis, and how far later positions are from the tokens' count."""
        spans = spans_of(len(input_tokens), mm_features, lambda item: item.data[f"{item.modality}_kept"].data.flatten())
        return (spans.cumsum(0) - spans).expand(3, -1), int(spans.sum()) - len(spans)

    def forward(self, input_ids: Tensor | None, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        positions = positions[0] if positions.ndim == 2 else positions
        return super().forward(input_ids, positions, *args, **kwargs)  # type: ignore[misc]


@cache
def __getattr__(architecture: str) -> type:
    register = MULTIMODAL_REGISTRY.register_processor(SmolPrompts, info=SmolInfo, dummy_inputs=SmolDummies)
    return register(served_class(architecture, WithConnector))
