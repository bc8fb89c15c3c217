"""Qwen's families in vLLM."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY

from vlm_merger.model.folding import Folding
from vlm_merger.model.merger import build_mergers, merge
from vlm_merger.model.qwen import remove_qk_norm
from vlm_merger.model.qwen_plan import PLAN_COLUMNS, plan_in
from vlm_merger.model.variants import Variant
from vlm_merger.serving.planned import in_groups, make_room_for_gaps, skips_repeats, spans_of
from vlm_merger.serving.plugin import merger_spec, served_class
from vlm_merger.serving.qwen_prompts import PIXELS, QwenDummies, QwenInfo, QwenPrompts


def merged(tower: Any, features: Iterable[Tensor], grid_thw: Any) -> Tensor:
    """[N,d] for each merger → [B, mergers·h]."""
    grid_thw = torch.as_tensor(grid_thw, device=tower.device)
    return torch.cat(merge([tower.merger, *tower.deepstack_merger_list], list(features), grid_thw, None), dim=1)


def with_mergers(tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any], features: Tensor) -> Tensor:
    """A hook. Without a grid our mergers pass their inputs on, which vLLM stacks: [N,mergers,d]."""
    return merged(tower, features.unbind(1), kwargs["grid_thw"] if "grid_thw" in kwargs else args[1])


def planned(tower: Any, patches: Tensor, grid_thw: Tensor, offsets: Tensor) -> Tensor:
    """As `QwenTower.planned`, with vLLM's layers, and then the mergers: [N,P] → [B, mergers·h]."""
    folding, grids = Folding(offsets, grid_thw), grid_thw.tolist()
    x = tower.patch_embed(tower.input_norm(patches[folding.computed], tower.dtype))
    x = x + tower.fast_pos_embed_interpolate(grids)[folding.computed]
    cos, sin = (half.repeat(1, 2) for half in tower.rot_pos_emb(grids))
    deepstack = []
    for depth, block in enumerate(tower.blocks):
        own = block.attn
        q, k, v = own.qkv(block.norm1(x))[0].unflatten(1, (3, own.num_attention_heads_per_partition, -1)).unbind(1)
        x = x + own.proj(folding.rotary_attention(q, k, v, cos, sin))[0]
        x = x + block.mlp(block.norm2(x))
        if depth in tower.deepstack_visual_indexes:
            deepstack.append(x)
    return merged(tower, (features[folding.stand_ins] for features in (x, *deepstack)), grid_thw)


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
    config: Any
    visual: Any
    language_model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "model") -> None:
        spec = merger_spec(vllm_config)
        config = vllm_config.model_config.hf_config
        if skips_repeats(config):
            make_room_for_gaps(vllm_config.model_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self.tokens_at_once = vllm_config.scheduler_config.max_num_batched_tokens
        if not isinstance(self.visual, StageMissingLayer):  # as it is when only text is served
            self.visual.merger, *deepstack = build_mergers(spec, config.vision_config)
            self.visual.deepstack_merger_list = nn.ModuleList(deepstack)
            self.visual.register_forward_hook(with_mergers, with_kwargs=True)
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

    def embed_multimodal(self, **fields: Any) -> Any:
        if not skips_repeats(self.config):
            return super().embed_multimodal(**fields)  # type: ignore[misc]
        kinds = [kind for key in fields for kind in PIXELS if PIXELS[kind] == key]
        return [item for kind in kinds for item in self.kept_tokens(fields[PIXELS[kind]], fields[f"{kind}_grid_thw"])]

    def kept_tokens(self, pixels: Tensor, grid_thw: Tensor) -> Iterator[Tensor]:
        """[N,P+4] on the CPU → each item's [kept, mergers·h]. The ViT takes no more at once than it would unplanned."""
        size = self.visual.spatial_merge_size
        tokens = (grid_thw.prod(1) // size**2).tolist()
        for group in in_groups(tokens, self.tokens_at_once):
            own = pixels[sum(tokens[: group.start]) * size**2 : sum(tokens[: group.stop]) * size**2]
            own = own.to(self.visual.device)
            (offsets, kept), patches = plan_in(own, size), own[:, :-PLAN_COLUMNS]
            if offsets.any():
                found = planned(self.visual, patches, grid_thw[group], offsets)
            else:
                found = self.visual(patches.contiguous(), grid_thw=grid_thw[group])
            for item, wanted in zip(found.split(tokens[group]), kept.split(tokens[group]), strict=True):
                yield item[wanted]

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """[3,L], and how far later positions are from the tokens' count. Both are those of the whole prompt."""
        stock_positions = super().get_mrope_input_positions  # type: ignore[misc]
        if not skips_repeats(self.config):
            return stock_positions(input_tokens, mm_features)
        size = self.config.vision_config.spatial_merge_size
        spans = spans_of(
            len(input_tokens), mm_features, lambda item: plan_in(item.data[PIXELS[item.modality]].data, size).kept
        )
        places = spans.cumsum(0) - spans
        whole = torch.tensor(input_tokens).repeat_interleave(spans).tolist()
        moved = [
            replace(item, mm_position=replace(item.mm_position, offset=int(places[item.mm_position.offset])))
            for item in mm_features
        ]
        positions, delta = stock_positions(whole, moved)
        return positions[:, places], delta + len(whole) - len(input_tokens)


@cache
def __getattr__(architecture: str) -> type:
    register = MULTIMODAL_REGISTRY.register_processor(QwenPrompts, info=QwenInfo, dummy_inputs=QwenDummies)
    return register(served_class(architecture, WithMergers))
