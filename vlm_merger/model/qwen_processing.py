"""The stock processor, made to read and size media exactly as training does.

The two parts keep their stock names, so a saved copy also opens without this code.
"""

import math
from copy import copy
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torchvision.transforms.v2 import functional as tvF
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from .blocks import in_patches, to_elastic
from .compressors import require_size
from .plan import joined, plan_of, require_changeable, with_kept_tokens
from .qwen_plan import plan_in, with_plan
from .sizing import FRAMES_PER_PATCH, Resolution
from .sources import fetch_images, fetch_video, with_pages, with_stills


def resize(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """[...,3,H,W] uint8 → [...,3,*size]."""
    return tvF.resize(pixels, list(size), interpolation=tvF.InterpolationMode.BICUBIC, antialias=True)


def size_asked(processor: Any, options: dict[str, Any] | None) -> SizeDict:
    options = options or {}
    size = dict(options.get("size") or processor.size)
    return SizeDict(
        shortest_edge=options.get("min_pixels") or size["shortest_edge"],
        longest_edge=options.get("max_pixels") or size["longest_edge"],
    )


def as_bytes(patches: Tensor, options: dict[str, Any]) -> Tensor:
    """[N,P] as they were before the processor scaled them. vLLM has it scale nothing."""
    if patches.dtype == torch.uint8:
        return patches
    mean, std = (options["image_mean"], options["image_std"]) if options["do_normalize"] else (0.0, 1.0)
    factor = 1 / options["rescale_factor"] if options["do_rescale"] else 1
    shift, scale = (patches.new_tensor(values).view(-1, 1) * factor for values in (mean, std))
    return torch.addcmul(shift, patches.unflatten(1, (3, -1)), scale).round_().to(torch.uint8).flatten(1)


class ProcessorPart:
    """What the image processor and the video processor have in common."""

    fetch_images = staticmethod(fetch_images)
    shrink = 1.0
    boldness = 0
    patch_size: int
    merge_size: int
    merge_sizes: list[int] | None = None  # an elastic model's
    model_input_names: list[str]  # the keys of the pixels and of their grids

    def _preprocess(self, *args: Any, merge_size: int, **kwargs: Any) -> Any:
        # The stock processor would cut blocks of the size asked for, and count tokens by its own.
        require_size(merge_size, self.merge_sizes or [self.merge_size])
        features = super()._preprocess(*args, merge_size=merge_size, **kwargs)  # type: ignore[misc]
        if self.merge_sizes:
            pixels, grids = self.model_input_names
            elastic = to_elastic(torch.as_tensor(features[pixels]), torch.as_tensor(features[grids]), merge_size)
            features[pixels], features[grids] = elastic
        if self.boldness:
            pixels, grids = self.model_input_names
            features[pixels] = self.planned(torch.as_tensor(features[pixels]), features[grids].tolist(), kwargs)
        return features

    def planned(self, patches: Tensor, grids: list[list[int]], options: dict[str, Any]) -> Tensor:
        """Patches [N,P] → the same with their plan."""
        size, pixels = self.merge_size, as_bytes(self.distinct(patches), options)
        plans = [
            plan_of(own, grid, self.patch_size, size, self.boldness, video=True, order=size)
            for own, grid in zip(pixels.split([math.prod(grid) for grid in grids]), grids, strict=True)
        ]
        return with_plan(patches, joined(plans), size)

    def distinct(self, patches: Tensor) -> Tensor:
        """[N,P] less any columns that copy others, and so change no plan."""
        return patches

    def with_kept_tokens(self, text: str, token: str, features: Any, item: int) -> str:
        """From the stock processor's text for one of the items."""
        if not self.boldness:
            return text
        pixels, grids = (torch.as_tensor(features[key]) for key in self.model_input_names)
        own = pixels.split(grids.prod(1).tolist())[item]
        return with_kept_tokens(text, token, plan_in(own, self.merge_size).kept.view(int(grids[item, 0]), -1))

    def for_counting(self, features: Any) -> Any:
        """With grids from which the stock processor counts the right number of tokens."""
        grids = self.model_input_names[1]
        return {**features, grids: in_patches(features[grids], self.merge_size)} if self.merge_sizes else features


class Qwen2VLImageProcessor(ProcessorPart, transformers.Qwen2VLImageProcessor):
    def distinct(self, patches: Tensor) -> Tensor:
        return patches.unflatten(1, (3, FRAMES_PER_PATCH, -1))[:, :, 0].flatten(1)

    def resolution(self, size: Any) -> Resolution:
        return Resolution(size.shortest_edge, size.longest_edge, shrink=self.shrink)

    def resize(self, images: Tensor, size: Any, factor: int, **kwargs: Any) -> Tensor:
        height, width = images.shape[-2:]
        return resize(images, self.resolution(size).image_size(height, width, factor))

    def get_number_of_image_patches(self, height: int, width: int, images_kwargs: Any = None) -> int:
        """vLLM counts tokens with this, before it has a picture."""
        size = size_asked(self, images_kwargs)
        height, width = self.resolution(size).image_size(height, width, self.patch_size * self.merge_size)
        return height * width // self.patch_size**2


class Qwen3VLVideoProcessor(ProcessorPart, transformers.Qwen3VLVideoProcessor):
    min_frame_pixels = 0  # the stock class keeps this setting, and does not apply it

    def fetch_videos(self, videos: Any, sample_indices_fn: Any = None) -> Any:
        if isinstance(videos, list):
            return list(zip(*(self.fetch_videos(video, sample_indices_fn) for video in videos), strict=True))
        video = fetch_video(videos)
        total = len(video.times)
        metadata = VideoMetadata(total_num_frames=total, fps=video.fps)
        indices = list(sample_indices_fn(metadata=metadata) if sample_indices_fn else range(total))
        # The processor writes index / fps into the prompt; this makes that the true time at any frame rate.
        metadata.fps = 1.0
        metadata.frames_indices = video.markers(indices)
        return torch.from_numpy(np.stack(list(video.frames(indices)))).permute(0, 3, 1, 2), metadata

    def resolution(self, size: Any, block: int, options: dict[str, Any]) -> Resolution:
        tokens = options.get("max_video_tokens") or self.max_video_tokens
        # An elastic model's cap is the same in pixels at every size.
        in_pixels = self.merge_sizes and tokens == self.max_video_tokens
        return Resolution(
            min_video_pixels=size.shortest_edge,
            max_video_pixels=size.longest_edge,
            max_frame_pixels=self.max_frame_pixels if in_pixels else tokens * round(block * self.shrink) ** 2,
            min_frame_pixels=self.min_frame_pixels,
            shrink=self.shrink,
        )

    def resize(self, videos: Tensor, size: Any, factor: int, **kwargs: Any) -> Tensor:
        _, frames, _, height, width = videos.shape
        videos = resize(videos, self.resolution(size, factor, kwargs).frame_size(frames, height, width, factor))
        return videos.expand(-1, max(frames, FRAMES_PER_PATCH), -1, -1, -1).contiguous()

    def get_num_of_video_patches(self, num_frames: int, height: int, width: int, videos_kwargs: Any = None) -> int:
        block = self.patch_size * self.merge_size
        resolution = self.resolution(size_asked(self, videos_kwargs), block, videos_kwargs or {})
        height, width = resolution.frame_size(num_frames, height, width, block)
        return math.ceil(num_frames / FRAMES_PER_PATCH) * height * width // self.patch_size**2


class MergerVLProcessor(transformers.Qwen3VLProcessor):
    def __init__(
        self,
        image_processor: Any = None,
        tokenizer: Any = None,
        video_processor: Any = None,
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> None:
        images = Qwen2VLImageProcessor.from_dict(image_processor.to_dict())
        videos = Qwen3VLVideoProcessor.from_dict(video_processor.to_dict())
        super().__init__(images, tokenizer, videos, chat_template=chat_template, **kwargs)

    def __call__(self, images: Any = None, text: Any = None, videos: Any = None, **kwargs: Any) -> Any:
        """Each pair of frames gets vision tokens. transformers 5.17 would keep a template's outer pair too."""
        if "boldness" in kwargs:
            return self.at(kwargs.pop("boldness"))(images, text, videos, **kwargs)
        images, text = with_pages(images, text, self.vision_start_token + self.image_token + self.vision_end_token)
        video_options = kwargs.get("videos_kwargs") or {}
        if kwargs.get("video_metadata") is None and video_options.get("video_metadata") is None:
            videos = with_stills(videos)
        if videos is not None and text is not None:
            wrapped = self.vision_start_token + self.video_token + self.vision_end_token
            prompts = [text] if isinstance(text, str) else text
            text = [prompt.replace(wrapped, self.video_token) for prompt in prompts]
        return super().__call__(images=images, text=text, videos=videos, **kwargs)

    def at(self, boldness: int) -> "MergerVLProcessor":
        """A copy, as other threads may be using this one."""
        require_changeable(self.image_processor.boldness, boldness)
        other = copy(self)
        other.image_processor, other.video_processor = copy(self.image_processor), copy(self.video_processor)
        other.image_processor.boldness = other.video_processor.boldness = boldness
        return other

    def replace_image_token(self, image_inputs: Any, image_idx: int, **kwargs: Any) -> str:
        text = super().replace_image_token(self.image_processor.for_counting(image_inputs), image_idx, **kwargs)
        return self.image_processor.with_kept_tokens(text, self.image_token, image_inputs, image_idx)

    def replace_video_token(self, video_inputs: Any, video_idx: int, **kwargs: Any) -> str:
        text = super().replace_video_token(self.video_processor.for_counting(video_inputs), video_idx, **kwargs)
        return self.video_processor.with_kept_tokens(text, self.video_token, video_inputs, video_idx)
