"""What turns any of Qwen's stock classes into ours. Each stands before the stock class among a class's bases."""

import threading
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor
from transformers import AutoModel, PreTrainedModel
from transformers.utils import ModelOutput

from vlm_merger.errors import UserError
from vlm_merger.families.qwen.elastic import from_elastic, in_patches
from vlm_merger.families.qwen.tower import QwenTower
from vlm_merger.families.vlm import VLM, MergerConfig, refuse_other_engines, stock_base
from vlm_merger.model.compressors import require_size
from vlm_merger.model.exact_loading import ExactLoading
from vlm_merger.model.merger import Merger


class QwenConfig(MergerConfig):
    guarded = "out_hidden_size"

    def unguarded(self) -> int:
        return self.text_config["hidden_size"]

    @property
    def block_size(self) -> int:
        return self.vision_config.spatial_merge_size

    def set_block_size(self, size: int) -> None:
        self.vision_config.spatial_merge_size = size


class ThreadsOwn(threading.local):
    def __init__(self) -> None:
        self.rope_deltas: WeakKeyDictionary[object, Tensor | None] = WeakKeyDictionary()


THREADS_OWN = ThreadsOwn()


class QwenBody(ExactLoading, PreTrainedModel):
    config: QwenConfig
    tower_class: ClassVar[type[QwenTower]]
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.weight$", r"^mtp\."]

    def __init__(self, config: QwenConfig) -> None:
        refuse_other_engines(config)
        PreTrainedModel.__init__(self, config)  # the stock class's would build a stock tower first
        self.elastic_sizes = config.spec.elastic_sizes
        rope = getattr(config, "vision_rope", True)
        self.visual: QwenTower = self.tower_class._from_config(config.vision_config, spec=config.spec, rope=rope)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """transformers reads the class's own file for this, and would leave the experts in their slow loop."""
        return stock_base(cls)._can_set_experts_implementation()

    @property
    def rope_deltas(self) -> Tensor | None:
        """The stock code keeps these on the model from a prompt to its later tokens, so each thread has its own."""
        return THREADS_OWN.rope_deltas.get(self)

    @rope_deltas.setter
    def rope_deltas(self, deltas: Tensor | None) -> None:
        THREADS_OWN.rope_deltas[self] = deltas

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Any = None, **kwargs: Any) -> ModelOutput:
        """Videos come through here too."""
        if bool(self.elastic_sizes) != (pixel_values.ndim == 3):
            raise UserError(
                "These pixels were not made by this model's processor, as only one of the two is elastic. "
                "Load it from the model's folder, with trust_remote_code=True."
            )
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
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        grids = [image_grid_thw, video_grid_thw]
        if self.elastic_sizes:
            grids = [None if grid is None else in_patches(grid, self.config.block_size) for grid in grids]
        return super().get_rope_index(input_ids, mm_token_type_ids, *grids, *args, **kwargs)


class QwenVLM(VLM):
    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return stock_base(cls)._can_set_experts_implementation()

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
            is_image, is_video = ids == self.config.image_token_id, ids == self.config.video_token_id
            kwargs["mm_token_type_ids"] = is_image + 2 * is_video
        return super().generate(*args, **kwargs)
