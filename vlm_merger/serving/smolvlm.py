"""SmolVLM in vLLM, whose own class takes neither videos nor tiles of another size."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY

from vlm_merger.model.smolvlm import TILES_AT_ONCE, with_exact_positions, with_smooth_positions
from vlm_merger.model.smolvlm_connector import build_connector, tile_tokens
from vlm_merger.serving.mergers import merger_spec, served_class
from vlm_merger.serving.smolvlm_inputs import MARKS, Dummies, Info, Processor


class WithConnector:
    """It stands before vLLM's class among a class's bases."""

    supports_tower_connector_lora = supports_mm_device_do_normalize = False
    config: Any
    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        spec, config = merger_spec(vllm_config), vllm_config.model_config.hf_config
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        if not isinstance(self.model.connector, StageMissingLayer):  # as it is when only text is served
            widths = config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size
            self.model.connector = build_connector(spec, *widths)
            embeddings = self.model.vision_model.embeddings
            embeddings.register_forward_pre_hook(with_exact_positions, with_kwargs=True)
            embeddings.register_forward_hook(with_smooth_positions, with_kwargs=True)

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return MARKS[modality]

    def embed_multimodal(self, **fields: Any) -> list[Tensor]:
        """Each item's tokens, [tiles·B,h]."""
        items: list[Tensor] = []
        for kind in (name.removesuffix("_tiles") for name in fields if name.endswith("_tiles")):
            tokens = torch.cat([self.visual_tokens(tiles) for tiles in fields[f"{kind}_tiles"].split(TILES_AT_ONCE)])
            items += [item.flatten(0, 1) for item in tokens.split(fields[f"{kind}_count"].tolist())]
        return items

    def visual_tokens(self, tiles: Tensor) -> Tensor:
        """[tiles,3,S,S] → [tiles,B,h]."""
        return tile_tokens(self.model.connector, self.model.vision_model(pixel_values=tiles), self.config.scale_factor)


@cache
def __getattr__(architecture: str) -> type:
    register = MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=Dummies)
    return register(served_class(architecture, WithConnector))
