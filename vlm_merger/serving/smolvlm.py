"""SmolVLM in vLLM, whose own class takes neither videos nor tiles of another size.

A request becomes tiles and tokens by way of the export's own processor.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
    PromptReplacement,
)
from vllm.multimodal.processing.processor import PlaceholderFeaturesInfo

from vlm_merger.model.smolvlm import TILES_AT_ONCE, with_exact_positions, with_smooth_positions
from vlm_merger.model.smolvlm_connector import connector_of, tile_tokens
from vlm_merger.model.smolvlm_processing import IMAGE, VIDEO, MergerSmolProcessor, Tiled
from vlm_merger.model.sources import fetch_images
from vlm_merger.serving.plugin import merger_spec, served_class

PLACEHOLDERS = {"image": IMAGE, "video": VIDEO}


class SmolInfo(BaseProcessingInfo):
    def get_hf_processor(self, **kwargs: object) -> MergerSmolProcessor:
        return self.ctx.get_hf_processor(MergerSmolProcessor)

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return dict.fromkeys(PLACEHOLDERS)

    def get_data_parser(self) -> MultiModalDataParser:
        return MultiModalDataParser(video_needs_metadata=True)


class Dummies(BaseDummyInputsBuilder[SmolInfo]):
    """The largest inputs, for which vLLM sets memory aside."""

    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return "".join(placeholder * mm_counts.get(kind, 0) for kind, placeholder in PLACEHOLDERS.items())

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> dict[str, Any]:
        frames = self.info.ctx.get_mm_config().media_io_kwargs["video"]["max_frames"]
        timing = {"fps": 1.0, "total_num_frames": frames, "frames_indices": list(range(frames))}
        return {
            "image": self._get_dummy_images(width=64, height=64, num_images=mm_counts.get("image", 0)),
            "video": [(np.full((frames, 64, 64, 3), 255, np.uint8), timing)] * mm_counts.get("video", 0),
        }


class SmolPrompts(BaseMultiModalProcessor[SmolInfo]):
    def encode(self, text: str) -> list[int]:
        return self.info.get_tokenizer().encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.info.get_tokenizer().decode(ids, skip_special_tokens=False)

    def _call_hf_processor(self, hf_data: Mapping[str, Any], hf_kwargs: Mapping[str, object]) -> BatchFeature:
        processor = self.info.get_hf_processor()
        options = self.info.ctx.get_merged_mm_kwargs(hf_kwargs)
        unknown = options.keys() - {"size", "do_image_splitting", "device"}
        if unknown:
            raise ValueError(f"mm_processor_kwargs may have size and do_image_splitting, and not {unknown.pop()}.")

        def clip(frames: Any, timing: Mapping[str, Any]) -> Tiled:
            times = [index / timing["fps"] for index in timing["frames_indices"]]
            return processor.clip(frames, times, timing["total_num_frames"] / timing["fps"], options)

        found = {
            "image": [processor.picture(image, options) for image in fetch_images(hf_data.get("images", []))],
            "video": [clip(*video) for video in hf_data.get("videos", [])],
        }
        fields: dict[str, Any] = {}
        for kind, items in found.items():
            if items:
                fields[f"{kind}_tiles"] = processor.normalised(items).to(self.info.ctx.model_config.dtype)
                fields[f"{kind}_count"] = torch.tensor([len(item.tiles) for item in items])
                fields[f"{kind}_ids"] = [torch.tensor(self.encode(item.text)) for item in items]
        return BatchFeature(fields)

    def _get_mm_fields_config(self, hf_inputs: BatchFeature, hf_processor_mm_kwargs: Any) -> dict[str, Any]:
        fields = {}
        for kind in PLACEHOLDERS:
            counts = hf_inputs.get(f"{kind}_count", torch.empty(0))
            fields[f"{kind}_tiles"] = MultiModalFieldConfig.flat_from_sizes(kind, counts)
            fields[f"{kind}_count"] = fields[f"{kind}_ids"] = MultiModalFieldConfig.batched(kind, keep_on_cpu=True)
        return fields

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> Sequence[Any]:
        def replacement(kind: str) -> PromptReplacement:
            return PromptReplacement(
                kind,
                self.encode(PLACEHOLDERS[kind]),
                lambda item: out_mm_kwargs[kind][item][f"{kind}_ids"].data.tolist(),
            )

        return list(map(replacement, PLACEHOLDERS))

    def _apply_prompt_updates(
        self, token_ids: list[int], mm_prompt_updates: Mapping[str, Sequence[Any]]
    ) -> tuple[list[int], Mapping[str, list[PlaceholderFeaturesInfo]]]:
        """As text, since a video begins and ends with words, whose tokens merge with those around them.

        vLLM's own search would also take a video's first frame for a picture.
        """
        waiting = {
            PLACEHOLDERS[kind]: [update for update, *_ in updates]
            for kind, updates in mm_prompt_updates.items()
            if updates
        }
        if not waiting:
            return token_ids, {}
        pieces = re.split(f"({'|'.join(waiting)})", self.decode(token_ids))
        for placeholder, items in waiting.items():
            if len(items) != pieces.count(placeholder):
                raise ValueError(
                    f"The prompt has {pieces.count(placeholder)} of {placeholder}, and {len(items)} were given."
                )
        updates = [waiting[placeholder].pop(0) for placeholder in pieces[1::2]]
        pieces[1::2] = [self.decode(update.content.full) for update in updates]
        ids = self.encode("".join(pieces))
        token = self.info.get_hf_config().image_token_id

        visual = torch.tensor(ids) == token
        counts = [update.content.full.count(token) for update in updates]
        if visual.sum() != sum(counts):
            raise ValueError(f"The prompt has {IMAGE}, and no picture was given.")
        placeholders = defaultdict(list)
        for update, places in zip(updates, visual.nonzero().flatten().split(counts), strict=True):
            span = slice(int(places[0]), int(places[-1]) + 1)
            found = PlaceholderFeaturesInfo(update.modality, update.item_idx, span.start, ids[span], visual[span])
            placeholders[update.modality].append(found)
        return ids, placeholders


class WithConnector:
    """It stands before vLLM's class among a class's bases."""

    supports_tower_connector_lora = supports_mm_device_do_normalize = False
    config: Any
    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        spec = merger_spec(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        if not isinstance(self.model.connector, StageMissingLayer):  # as it is when only text is served
            self.model.connector = connector_of(spec, vllm_config.model_config.hf_config)
            embeddings = self.model.vision_model.embeddings
            embeddings.register_forward_pre_hook(with_exact_positions, with_kwargs=True)
            embeddings.register_forward_hook(with_smooth_positions, with_kwargs=True)

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return PLACEHOLDERS[modality]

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
    register = MULTIMODAL_REGISTRY.register_processor(SmolPrompts, info=SmolInfo, dummy_inputs=Dummies)
    return register(served_class(architecture, WithConnector))
