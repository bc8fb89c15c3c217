"""SmolVLM's processor, made to read media exactly as training does, and to take videos and block sizes."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, Idefics3Processor

from vlm_merger.errors import UserError
from vlm_merger.families.smolvlm.tiling import IMAGE, VIDEO, Tiling, chosen_frames, picture_text, video_text
from vlm_merger.model.compressors import require_size
from vlm_merger.model.sources import fetch_images, fetch_video, with_pages, with_stills

MEDIA_OPTIONS = {"merge_size", "size", "do_image_splitting", "fps", "num_frames"}
Item = tuple[str, Tensor, int]  # a media item's text, its tiles [t,3,S,S] uint8, and their block size


def pixel_inputs(tiles: list[Tensor], sizes: list[list[int]], elastic: bool) -> dict[str, Tensor]:
    """Each prompt's normalised tiles [t,3,S,S] and their block sizes, as the model takes them."""
    if not any(sizes):
        return {}
    like = next(found for found in tiles if len(found))
    pixels = pad_sequence([found if len(found) else like[:0] for found in tiles], batch_first=True)
    mask = pad_sequence([torch.tensor(found, dtype=torch.long) for found in sizes], batch_first=True)
    if not elastic:
        mask = (mask > 0)[..., None, None].expand(-1, -1, *like.shape[-2:]).contiguous()
    return {"pixel_values": pixels, "pixel_attention_mask": mask}


def flat(items: Any) -> Iterator[Any]:
    if isinstance(items, list | tuple):
        for item in items:
            yield from flat(item)
    elif items is not None:
        yield items


class MergerSmolProcessor(Idefics3Processor):
    """Its own settings are attributes of the image processor, which is the stock one."""

    def __call__(self, images: Any = None, text: Any = None, videos: Any = None, **kwargs: Any) -> BatchFeature:
        """`videos` are files or lists of pictures. MEDIA_OPTIONS also go in `images_kwargs` and `videos_kwargs`."""
        shared = {key: kwargs.pop(key) for key in MEDIA_OPTIONS & kwargs.keys()}
        for_images, for_videos = (shared | kwargs.pop(key, {}) for key in ("images_kwargs", "videos_kwargs"))
        about_pictures = kwargs.keys() & self.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors"}
        if unknown := {*for_images, *for_videos, *about_pictures} - MEDIA_OPTIONS:
            raise UserError(f"This processor takes {', '.join(sorted(MEDIA_OPTIONS))}, and not {unknown.pop()}.")
        images, text = with_pages(images, text, IMAGE)
        waiting = {
            IMAGE: [self.picture(image, for_images) for image in flat(fetch_images(images))],
            VIDEO: [self.video(video, for_videos) for video in flat(with_stills(videos))],
        }
        prompts = [re.split(f"({IMAGE}|{VIDEO})", prompt) for prompt in flat(text)] or [
            ["", IMAGE] * len(waiting[IMAGE])
        ]
        for mark, found in waiting.items():
            if len(found) != (marks := sum(pieces.count(mark) for pieces in prompts)):
                raise UserError(f"The text has {marks} of {mark}, and {len(found)} were given.")

        tiles, sizes = [], []
        for pieces in prompts:
            items = [waiting[mark].pop(0) for mark in pieces[1::2]]
            pieces[1::2] = [words for words, _, _ in items]
            tiles.append(self.normalised(torch.cat([cut for _, cut, _ in items])) if items else torch.empty(0))
            sizes.append([size for _, cut, size in items for _ in cut])
        inputs = pixel_inputs(tiles, sizes, elastic=bool(self.image_processor.merge_sizes))
        kwargs |= kwargs.pop("text_kwargs", {})
        return_tensors = kwargs.pop("return_tensors", None)
        tokens = {} if text is None else self.tokenizer(list(map("".join, prompts)), **kwargs)
        return BatchFeature({**tokens, **inputs}, tensor_type=return_tensors)

    def normalised(self, tiles: Tensor) -> Tensor:
        own = self.image_processor
        return own.rescale_and_normalize(
            tiles, True, own.rescale_factor, True, tuple(own.image_mean), tuple(own.image_std)
        )

    def settings(self, options: dict[str, Any]) -> tuple[Tiling, int, int, str]:
        """The tiling, the block size, a tile's side, and a tile's tokens."""
        own = self.image_processor
        split = options.get("do_image_splitting", own.do_image_splitting)
        tiling = Tiling(own.max_image_size["longest_edge"], own.patch_size, split, own.resample)
        require_size(size := options.get("merge_size", own.merge_size), own.merge_sizes or [own.merge_size])
        side = tiling.shrunk(size, own.shrink)
        return tiling, size, side, IMAGE * (side // own.patch_size // size) ** 2

    def picture(self, image: Any, options: dict[str, Any]) -> Item:
        tiling, size, side, tokens = self.settings(options)
        pixels = self.image_processor.process_image(image, do_convert_rgb=True)
        edge = options.get("size", self.image_processor.size)["longest_edge"]
        rows, columns = tiling.rows_and_columns(pixels.shape[-2], pixels.shape[-1], edge)
        return picture_text(rows, columns, tokens), tiling.cut(pixels, edge, rows, columns, side), size

    def video(self, file: Any, options: dict[str, Any]) -> Item:
        if not isinstance(file, str):
            raise UserError("This processor reads a video from its file. Give its path, its URL or a list of pictures.")
        video, sampling = fetch_video(file), self.image_processor.video_sampling
        fps, most = options.get("fps") or sampling["fps"], options.get("num_frames") or sampling["max_frames"]
        total = len(video.times)
        indices = chosen_frames(total, video.fps, fps, sampling["min_frames"], most)
        return self.clip(video.frames(indices), video.markers(indices), total / video.fps, options)

    def clip(self, frames: Iterable[np.ndarray], times: list[float], duration: float, options: dict[str, Any]) -> Item:
        """The chosen frames of a video, [H,W,3] uint8 each."""
        tiling, size, side, tokens = self.settings(options)
        edge = self.image_processor.video_sampling["video_size"]["longest_edge"]
        pixels = (torch.from_numpy(np.ascontiguousarray(frame)).permute(2, 0, 1) for frame in frames)
        tiles = torch.cat([tiling.cut(frame, edge, 1, 1, side) for frame in pixels])
        return video_text(times, duration, tokens), tiles, size
