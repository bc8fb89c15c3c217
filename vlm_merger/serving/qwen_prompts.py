"""From a request to Qwen's tensors and tokens in vLLM, by way of the export's own processor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from PIL import Image
from transformers import BatchFeature
from vllm.model_executor.models.qwen3_vl import (
    Qwen3VLDummyInputsBuilder,
    Qwen3VLMultiModalProcessor,
    Qwen3VLProcessingInfo,
)
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.processing import PromptUpdateDetails

from vlm_merger.model.qwen_plan import plan_in
from vlm_merger.model.qwen_processing import MergerVLProcessor, size_asked
from vlm_merger.model.sizing import FRAMES_PER_PATCH
from vlm_merger.serving.planned import Kept, WithinLimits, dearest_frames, require_reserved, skips_repeats

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
LONGEST_SIDE = 8192  # patches. vLLM's ViT has no rotations past this, and its engine would stop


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

    def dearest_video(self) -> tuple[int, int]:
        """Its frames, and the tokens of each pair. vLLM would take two frames, which the cap on a frame keeps small."""
        own = self.get_video_processor()
        options = self._merge_and_resolve_mm_processor_kwargs({}).get("videos_kwargs", {})
        block = own.patch_size * own.merge_size
        resolution = own.resolution(size_asked(own, options), block, options)

        def video(frames: int) -> tuple[int, int]:
            _, width = resolution.frame_size(frames, block, resolution.max_frame_pixels, block)  # one row of blocks
            return frames, width // block

        most_frames = self.ctx.get_mm_config().media_io_kwargs["video"]["max_frames"]
        return max(map(video, range(1, most_frames + 1)), key=lambda found: video_tokens(*found))

    def get_max_video_tokens(self, seq_len: int, mm_counts: Mapping[str, int]) -> int:
        return video_tokens(*self.dearest_video())


def video_tokens(frames: int, tokens_per_pair: int) -> int:
    return math.ceil(frames / FRAMES_PER_PATCH) * tokens_per_pair


class QwenDummies(Qwen3VLDummyInputsBuilder):
    """The dearest inputs, for which vLLM sets memory aside."""

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> dict[str, Any]:
        data: dict[str, Any] = {"image": [], "video": []}
        if mm_counts.get("image"):
            (blank,) = super().get_dummy_mm_data(seq_len, {"image": 1}, mm_options)["image"]
            data["image"] = [Image.fromarray(dearest_frames(1, blank.height, blank.width)[0])] * mm_counts["image"]
        if mm_counts.get("video"):
            own = self.info.get_video_processor()
            frames, tokens = self.info.dearest_video()
            block = round(own.patch_size * own.merge_size * own.shrink)
            rows = max(n for n in range(1, math.isqrt(tokens) + 1) if tokens % n == 0)
            timing = {"fps": 1.0, "total_num_frames": frames, "frames_indices": list(range(frames))}
            data["video"] = [(dearest_frames(frames, rows * block, tokens // rows * block), timing)] * mm_counts[
                "video"
            ]
        return data


class QwenPrompts(WithinLimits, Qwen3VLMultiModalProcessor):
    def _postprocess_hf_mm_data(self, data: Any, options: Any, processed: BatchFeature) -> BatchFeature:
        config = self.info.get_hf_config()
        if self.info._merge_and_resolve_mm_processor_kwargs(options).get("videos_kwargs", {}).get("do_sample_frames"):
            raise ValueError("The frames are chosen already. Set fps in media_io_kwargs, and not do_sample_frames.")
        for kind in PIXELS:
            for grid in processed.get(f"{kind}_grid_thw", []):
                if grid[1:].max() > LONGEST_SIDE:
                    raise ValueError(
                        f"This {kind} is {grid[1:].max():,} patches long, and {LONGEST_SIDE:,} is the most."
                    )
                if skips_repeats(config):
                    require_reserved(self.info, kind, int(grid.prod()) // config.vision_config.spatial_merge_size**2)
        return super()._postprocess_hf_mm_data(data, options, processed)

    def _get_mm_fields_config(self, hf_inputs: BatchFeature, hf_processor_mm_kwargs: Any) -> dict[str, Any]:
        fields = dict(super()._get_mm_fields_config(hf_inputs, hf_processor_mm_kwargs))
        if skips_repeats(self.info.get_hf_config()):
            # On the CPU, the plan in the pixels outlasts a hit in the prefix cache, and many blank pages take no room.
            for kind, key in PIXELS.items():
                patches = hf_inputs.get(f"{kind}_grid_thw", torch.empty(0, 3)).prod(1)
                fields[key] = MultiModalFieldConfig.flat_from_sizes(kind, patches, keep_on_cpu=True)
        return fields

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> Sequence[Any]:
        """Training has no vision tokens around a whole video, whether or not the template writes them."""
        config = self.info.get_hf_config()
        updates = super()._get_prompt_updates(mm_items, hf_processor_mm_kwargs, out_mm_kwargs)
        image, video = (next(found for found in updates if found.modality == kind) for kind in PIXELS)
        if skips_repeats(config):
            image, video = (replace(own, replacement=partial(self.kept, own, out_mm_kwargs)) for own in (image, video))
        wrapped = [config.vision_start_token_id, config.video_token_id, config.vision_end_token_id]
        return [image, replace(video, target=wrapped), replace(video, target=[config.video_token_id])]

    def kept(self, stock: Any, items: Any, item: int) -> Kept:
        """The stock tokens of an item, less those that its plan leaves out."""
        config, kind = self.info.get_hf_config(), stock.modality
        token = getattr(config, f"{kind}_token_id")
        _, kept = plan_in(items[kind][item][PIXELS[kind]].data, config.vision_config.spatial_merge_size)
        ids = torch.tensor(stock.resolve(item).content.full)
        stays = (ids != token).masked_scatter(ids == token, kept.cpu())
        details = PromptUpdateDetails.select_token_id(ids[stays].tolist(), token)
        return Kept(details.full, details.is_embed, left_out=int((~kept).sum()))
