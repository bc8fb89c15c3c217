"""What turns any of Qwen's stock classes into ours. Each stands before the stock class among a class's bases."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures
from transformers.utils import ModelOutput
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from .blocks import from_elastic, in_patches
from .compressors import require_size
from .folding import Folding, through
from .merger import Merger, MergerSpec, build_mergers, merge
from .qwen_plan import PIXEL_KEYS, PLAN_COLUMNS, TOKEN_TYPES, plan_in, with_gaps
from .vlm import VLM, Body, MergerConfig, Tower, features_of, keep_initial_values


class PatchProjection(nn.Conv3d):
    """The kernel covers exactly one patch, so the convolution is a linear, which is several times faster."""

    def forward(self, patches: Tensor) -> Tensor:
        """[N,3,2,p,p] → [N,d]."""
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


class NoRotation(nn.Module):
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosine and sine of zero, [N,1] each."""
        return x.new_ones(len(position_ids), 1), x.new_zeros(len(position_ids), 1)


class QwenTower(Tower):
    """It stands before a stock vision model among a class's bases."""

    decisive_settings = ("num_heads", "hidden_act", "deepstack_visual_indexes", "rope_parameters")

    def __init__(self, config: PreTrainedConfig, spec: MergerSpec, rope: bool = True) -> None:
        super().__init__(config)
        stock = self.patch_embed.proj
        self.patch_embed.proj = PatchProjection(stock.in_channels, stock.out_channels, stock.kernel_size, stock.stride)
        self.merger, *deepstack = build_mergers(spec, config)
        self.deepstack_merger_list = nn.ModuleList(deepstack)
        self.rotary_name = "rotary_emb" if hasattr(self, "rotary_emb") else "rotary_pos_emb"  # by transformers release
        if not rope:
            setattr(self, self.rotary_name, NoRotation())
        keep_initial_values(self.mergers)

    @property
    def mergers(self) -> list[Merger]:
        return [self.merger, *self.deepstack_merger_list]  # type: ignore[list-item]

    def unmerged(self, hidden_states: Tensor, grid_thw: Tensor, size: int | None = None, **kwargs: Any) -> ModelOutput:
        """The ViT alone: as `forward`, but the features are the mergers' inputs, [N,d]."""
        if size and size != self.spatial_merge_size:  # the stock loop would number the patches by its own size
            kwargs["position_ids"] = get_vision_position_ids(grid_thw, size)
            kwargs["interp_indices"], kwargs["interp_weights"] = get_vision_interpolation_indices_and_weights(
                grid_thw, self.num_grid_per_side, self.interpolation_mode, self.interpolation_align_corners, size
            )
        return super(Tower, self).forward(hidden_states, grid_thw, return_dict=True, **kwargs)

    def planned(self, hidden_states: Tensor, grid_thw: Tensor, offsets: Tensor) -> ModelOutput:
        folding = Folding(offsets, grid_thw)
        size = self.spatial_merge_size
        corners, shares = get_vision_interpolation_indices_and_weights(
            grid_thw, self.num_grid_per_side, self.interpolation_mode, self.interpolation_align_corners, size
        )
        x = self.patch_embed(hidden_states)[folding.computed]
        x = x + (self.pos_embed(corners[folding.computed]) * shares[folding.computed, :, None]).sum(1).to(x.dtype)
        cos, sin = getattr(self, self.rotary_name)(x, get_vision_position_ids(grid_thw, size))

        def step(block: Any, x: Tensor) -> Tensor:
            q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
            x = x + block.attn.proj(folding.rotary_attention(q, k, v, cos, sin))
            return x + block.mlp(block.norm2(x))

        deepstack = []
        for depth, block in enumerate(self.blocks):
            x = through(step, block, x)
            if depth in getattr(self, "deepstack_visual_indexes", ()):
                deepstack.append(x[folding.stand_ins])
        return BaseModelOutputWithDeepstackFeatures(pooler_output=x[folding.stand_ins], deepstack_features=deepstack)

    def forward(
        self,
        hidden_states: Tensor,
        grid_thw: Tensor,
        elastic: tuple[Tensor, int] | None = None,
        offsets: Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Patches [N, 3·2·p²], grid_thw [images,3] → `pooler_output` and each of `deepstack_features`, [B,out].

        `elastic` is the grids and block size to use in the place of the usual. `offsets` [N] are a plan's.
        """
        kwargs.pop("return_dict", None)
        grid_thw, size = elastic or (grid_thw, None)
        if offsets is not None and offsets.any():
            output = self.planned(hidden_states, grid_thw.to(offsets.device), offsets)
        else:
            output = self.unmerged(hidden_states, grid_thw, size=size, **kwargs)
        grid_thw = grid_thw.to(output.pooler_output.device)
        output.pooler_output, *deepstack = merge(self.mergers, features_of(output), grid_thw, size)
        if deepstack:
            output.deepstack_features = deepstack
        return output


class QwenConfig(MergerConfig):
    guarded = "out_hidden_size"
    vision_rope = True
    qk_norm = True

    def unguarded(self) -> int:
        return self.text_config["hidden_size"]

    @property
    def block_size(self) -> int:
        return self.vision_config.spatial_merge_size

    def set_block_size(self, size: int) -> None:
        self.vision_config.spatial_merge_size = size


class AnyTowersConfig(QwenConfig):
    """It stores the two switches that let other towers in."""

    vision_rope: bool = True  # False for a SigLIP tower
    qk_norm: bool = True  # False for a Llama-style LM


def remove_qk_norm(layer: Any) -> None:
    layer.self_attn.q_norm = nn.Identity()
    layer.self_attn.k_norm = nn.Identity()


class QwenBody(Body):
    config: QwenConfig
    _keys_to_ignore_on_load_unexpected = [*Body._keys_to_ignore_on_load_unexpected, r"^mtp\."]

    def __init__(self, config: QwenConfig) -> None:
        super().__init__(config)
        self.visual = self.tower_class._from_config(config.vision_config, spec=config.spec, rope=config.vision_rope)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()
        self.register_forward_pre_hook(QwenBody.with_gaps_in_types, with_kwargs=True)
        if not config.qk_norm:
            for layer in self.language_model.layers:
                remove_qk_norm(layer)

    def is_planned(self, pixels: Tensor | None) -> bool:
        vision = self.config.vision_config
        values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        return pixels is not None and pixels.shape[-1] == values + PLAN_COLUMNS

    def with_gaps_in_types(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A pre-hook, as the stock signatures must stay."""
        types = kwargs.get("mm_token_type_ids")
        planned = any(self.is_planned(kwargs.get(key)) for key in PIXEL_KEYS.values())
        if planned and types is not None and kwargs.get("position_ids") is None:
            kwargs = kwargs | {"mm_token_type_ids": with_gaps(types, kwargs, self.config.block_size)}
        return args, kwargs

    def planned_features(self, pixels: Tensor, grid_thw: Tensor, **kwargs: Any) -> ModelOutput:
        offsets, kept = plan_in(pixels, self.config.block_size)
        output = super().get_image_features(pixels[:, :-PLAN_COLUMNS], grid_thw, offsets=offsets, **kwargs)
        by_item = kept.split([len(tokens) for tokens in output.pooler_output])

        def chosen(tokens: Any) -> Any:
            if isinstance(tokens, Tensor):  # older releases do not split DeepStack's by item
                return tokens[kept]
            return tuple(own[wanted] for own, wanted in zip(tokens, by_item, strict=True))

        output.pooler_output, *deepstack = map(chosen, features_of(output))
        if deepstack:
            output.deepstack_features = deepstack
        return output

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Any = None, **kwargs: Any) -> ModelOutput:
        """Videos come through here too."""
        planned = self.is_planned(pixel_values)
        self.require_own_processor(inputs_are_elastic=pixel_values.ndim == 3, inputs_are_planned=planned)
        if planned:
            return self.planned_features(pixel_values, image_grid_thw, **kwargs)
        if not self.elastic_sizes:
            return super().get_image_features(pixel_values, image_grid_thw, **kwargs)
        patches, grid_thw, size = from_elastic(pixel_values, image_grid_thw)
        require_size(size, self.elastic_sizes)
        counted = in_patches(image_grid_thw, self.config.block_size)  # the stock method divides by the config's size
        return super().get_image_features(patches, counted, elastic=(grid_thw, size), **kwargs)

    def get_rope_index(
        self,
        input_ids: Tensor,
        mm_token_type_ids: Tensor,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        grids = [image_grid_thw, video_grid_thw]
        if (mm_token_type_ids >= TOKEN_TYPES).any():
            return self.positions_with_gaps(mm_token_type_ids, grids, attention_mask)
        if self.elastic_sizes:
            grids = [None if grid is None else in_patches(grid, self.config.block_size) for grid in grids]
        return super().get_rope_index(input_ids, mm_token_type_ids, *grids, attention_mask=attention_mask, **kwargs)

    def positions_with_gaps(self, types: Tensor, grids: list[Any], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token gets the position that it would have if no block were left out. `types` are `with_gaps`."""
        lengths = types // TOKEN_TYPES + 1

        def filled(rows: Tensor) -> Tensor:
            whole = [row.repeat_interleave(own) for row, own in zip(rows, lengths, strict=True)]
            return pad_sequence(whole, batch_first=True)

        whole = filled(types % TOKEN_TYPES)
        mask = filled(torch.ones_like(types) if mask is None else mask)
        positions, deltas = super().get_rope_index(whole, whole, *grids, attention_mask=mask)
        places = lengths.cumsum(1) - lengths
        return positions.gather(2, places.expand(len(positions), -1, -1)), deltas + (lengths - 1).sum(1, keepdim=True)


class QwenVLM(VLM):
    @property
    def tower(self) -> QwenTower:
        return self.model.visual

    @property
    def mergers(self) -> list[Merger]:
        return self.tower.mergers

    @property
    def lm(self) -> PreTrainedModel:
        return self.model.language_model

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        # Without the token types, the stock model gives pictures 1D positions and says nothing.
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        if ids is not None and kwargs.get("mm_token_type_ids") is None:
            is_image = ids == self.config.image_token_id
            is_video = ids == self.config.video_token_id
            kwargs["mm_token_type_ids"] = is_image + 2 * is_video
        args, kwargs = self.model.with_gaps_in_types(args, kwargs)
        return super().generate(*args, **kwargs)
