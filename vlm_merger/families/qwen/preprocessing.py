"""The files of Qwen's processor, and the tensors that it gives."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

from vlm_merger.data.encoding import Encoded, view_of
from vlm_merger.data.sample import Kind, Media
from vlm_merger.families.preprocessing import (
    Pixels,
    Preprocessing,
    StockSettings,
    left_padded,
    open_tokenizer,
    processor_parts,
    save_processor,
)
from vlm_merger.families.qwen import chat
from vlm_merger.families.qwen.encoder import QwenEncoder
from vlm_merger.model.blocks import to_elastic
from vlm_merger.model.plan import joined
from vlm_merger.model.qwen_plan import with_plan
from vlm_merger.model.qwen_processing import MergerVLProcessor
from vlm_merger.model.sizing import FRAMES_PER_PATCH, Resolution

PIXEL_KEYS: dict[Kind, tuple[str, str]] = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}
VIDEO_KEYS = "fps", "min_frames", "max_frames", "max_frame_pixels", "min_frame_pixels"


def read_pixels(folder: Path, block: int) -> Pixels:
    """What a folder's processor files do not say is Qwen3-VL's. `block` is a block's side in pixels."""
    images, videos = processor_parts(folder)
    image_size = images.get("size") or {}
    video_size = videos.get("size") or {}
    stated = {
        "min_pixels": images.get("min_pixels") or image_size.get("shortest_edge"),
        "max_pixels": images.get("max_pixels") or image_size.get("longest_edge"),
        "shrink": images.get("shrink"),
        "boldness": images.get("boldness"),
        "min_video_pixels": video_size.get("shortest_edge"),
        "max_video_pixels": video_size.get("longest_edge"),
        **{key: videos.get(key) for key in VIDEO_KEYS},
    }
    if videos.get("cap_pixels_per_frame") and not videos.get("max_frame_pixels") and videos.get("max_video_tokens"):
        stated["max_frame_pixels"] = videos["max_video_tokens"] * block**2
    resolution = Resolution(**{key: value for key, value in stated.items() if value})
    return Pixels.of(resolution, images)


def shows_pictures(tokenizer: PreTrainedTokenizerFast) -> bool:
    asked = [{"role": "user", "content": [{"type": "image"}]}]
    try:
        return bool(tokenizer.chat_template) and chat.IMAGE in tokenizer.apply_chat_template(asked, tokenize=False)
    except (TemplateError, TypeError):  # it wants a string
        return False


def load_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    tokenizer = open_tokenizer(folder, chat.FORMAT)
    if not shows_pictures(tokenizer):
        tokenizer.chat_template = chat.from_text_model(tokenizer.chat_template)
    return tokenizer


class QwenPreprocessing(Preprocessing):
    def encoder(self) -> QwenEncoder:
        return QwenEncoder(self.tokenizer, self.pixels.resolution, self.patch, self.size, self.video_size)

    def media_inputs(self, samples: Sequence[Encoded]) -> dict[str, Tensor]:
        inputs = {"mm_token_type_ids": left_padded([sample.types for sample in samples])}
        for kind, (pixels_key, grid_key) in PIXEL_KEYS.items():
            chosen = [(sample, n) for sample in samples for n, found in enumerate(sample.kinds) if found == kind]
            if chosen:
                pixels = self.pixels.normalised(torch.cat([sample.patches[n] for sample, n in chosen]))
                grids = torch.tensor([sample.grids[n] for sample, n in chosen])
                if self.elastic_sizes:
                    pixels, grids = to_elastic(pixels, grids, self.size_of(kind))
                if self.pixels.resolution.boldness:
                    pixels = with_plan(pixels, joined([sample.plans[n] for sample, n in chosen]), self.size)
                inputs[pixels_key] = pixels
                inputs[grid_key] = grids
        return inputs

    @property
    def image_limits(self) -> dict[str, Any]:
        resolution = self.pixels.resolution
        return {"size": {"shortest_edge": resolution.least_pixels, "longest_edge": resolution.max_pixels}}

    @property
    def frame_limits(self) -> dict[str, Any]:
        resolution = self.pixels.resolution
        tokens = resolution.max_frame_pixels // resolution.coarse(self.patch * self.size) ** 2
        return {"cap_pixels_per_frame": True, "max_video_tokens": max(1, tokens)}

    def stock_settings(self, media: Sequence[Media]) -> StockSettings | None:
        resolution, videos = self.pixels.resolution, [item for item in media if item.kind == "video"]
        if resolution.min_frame_pixels:
            return None
        processor: dict[str, Any] = {}
        keywords: dict[str, Any] = {}
        if len(videos) < len(media):
            processor |= {f"image_processor.{key}": value for key, value in self.image_limits.items()}
            keywords["images_kwargs"] = self.image_limits
        if not videos:
            return StockSettings(processor, {"--mm-processor-kwargs": keywords})

        frames = {key: getattr(resolution, key) for key in ("fps", "min_frames", "max_frames")}
        processor |= {f"video_processor.{key}": value for key, value in (frames | self.frame_limits).items()}
        keywords["videos_kwargs"] = {"cap_pixels_per_frame": True}
        if resolution.max_frame_pixels != Resolution.max_frame_pixels:
            # vLLM's transformers passes over a call's `max_video_tokens`. A limit on all frames together stands in.
            count, *others = {view_of(video, resolution, self.patch * self.size).frames for video in videos}
            if others:
                return StockSettings(processor)
            frame_pixels = self.frame_limits["max_video_tokens"] * (self.patch * self.size) ** 2
            most = min(count * frame_pixels, resolution.max_video_pixels)
            keywords["videos_kwargs"]["size"] = {"shortest_edge": resolution.min_video_pixels, "longest_edge": most}
        return StockSettings(processor, {"--mm-processor-kwargs": keywords, "--media-io-kwargs": {"video": frames}})

    def save(self, folder: Path, remote_code: bool) -> None:
        resolution = self.pixels.resolution
        shared: dict[str, Any] = {"image_mean": list(self.pixels.mean), "image_std": list(self.pixels.std)}
        shared |= {"patch_size": self.patch, "merge_size": self.size, "temporal_patch_size": FRAMES_PER_PATCH}
        if resolution.shrink != 1:
            shared["shrink"] = resolution.shrink
        if resolution.boldness:
            shared["boldness"] = resolution.boldness
        if self.elastic_sizes:
            shared["merge_sizes"] = list(self.elastic_sizes)
        images = Qwen2VLImageProcessor(**self.image_limits, **shared)
        videos = Qwen3VLVideoProcessor(
            size={"shortest_edge": resolution.min_video_pixels, "longest_edge": resolution.max_video_pixels},
            **self.frame_limits,
            **{key: value for key, value in resolution.stored().items() if key in VIDEO_KEYS},
            **shared,
        )
        template = self.tokenizer.chat_template or chat.TEMPLATE
        processor = Qwen3VLProcessor(images, self.tokenizer, videos, chat_template=template)
        save_processor(processor, folder, MergerVLProcessor if remote_code else None)

    def describe(self) -> str:
        resolution = self.pixels.resolution
        block = self.patch * self.size
        shrunk = "" if resolution.shrink == 1 else f", and then their sides are divided by {resolution.shrink}"
        return (
            f"One visual token stands for {block}×{block} pixels. "
            f"Pictures are scaled to between {resolution.least_pixels:,} and {resolution.max_pixels:,} pixels{shrunk}."
        )
