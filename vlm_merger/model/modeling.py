"""Qwen3-VL with its mergers replaced."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import (
    Qwen3VLForConditionalGeneration,
    Qwen3VLModel,
    Qwen3VLPreTrainedModel,
)

from .configuration import MergerVLConfig
from .elastic import from_elastic, in_patches, require_size
from .exact_loading import ExactLoading
from .exact_loading import require_exact_weights as require_exact_weights
from .merger import MergerSpec
from .tower import Tower


class MergerVLModel(ExactLoading, Qwen3VLModel):
    config: MergerVLConfig
    config_class = MergerVLConfig
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.weight$"]

    def __init__(self, config: MergerVLConfig) -> None:
        Qwen3VLPreTrainedModel.__init__(self, config)  # the parent's would build a stock tower first
        spec = MergerSpec(**config.merger or {})
        self.elastic_sizes = spec.elastic_sizes
        self.visual = Tower._from_config(config.vision_config, spec=spec, rope=config.vision_rope)
        self.language_model = AutoModel.from_config(config.text_config)
        if not config.qk_norm:
            for layer in self.language_model.layers:
                layer.self_attn.q_norm, layer.self_attn.k_norm = nn.Identity(), nn.Identity()
        self.rope_deltas = None
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Any = None, **kwargs: Any) -> Any:
        """Videos come through here too."""
        if bool(self.elastic_sizes) != (pixel_values.ndim == 3):
            raise ValueError(
                "These pixels were not made by this model's processor, as only one of the two is elastic. "
                "Load it from the model's folder, with trust_remote_code=True."
            )
        if not self.elastic_sizes:
            return super().get_image_features(pixel_values, image_grid_thw, **kwargs)
        patches, grid_thw, size = from_elastic(pixel_values, image_grid_thw)
        require_size(size, self.elastic_sizes)
        with self.visual.at(size):
            return super().get_image_features(patches, grid_thw, **kwargs)

    def get_rope_index(
        self,
        input_ids: Any,
        mm_token_type_ids: Any,
        image_grid_thw: Any = None,
        video_grid_thw: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        grids = [image_grid_thw, video_grid_thw]
        if self.elastic_sizes:  # the stock method divides by the config's size
            size = self.config.vision_config.spatial_merge_size
            grids = [None if grid is None else in_patches(grid, size) for grid in grids]
        return super().get_rope_index(input_ids, mm_token_type_ids, *grids, *args, **kwargs)


class MergerVLForConditionalGeneration(ExactLoading, Qwen3VLForConditionalGeneration):
    config: MergerVLConfig
    config_class = MergerVLConfig

    def __init__(self, config: MergerVLConfig) -> None:
        Qwen3VLPreTrainedModel.__init__(self, config)
        self.model = MergerVLModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        # Without the token types, the stock model gives pictures 1D positions and says nothing.
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        if ids is not None and kwargs.get("mm_token_type_ids") is None:
            is_image, is_video = ids == self.config.image_token_id, ids == self.config.video_token_id
            kwargs["mm_token_type_ids"] = is_image + 2 * is_video
        return super().generate(*args, **kwargs)
