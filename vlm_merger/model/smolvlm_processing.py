"""SmolVLM's processor: how media become square tiles, exactly as in training."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, Idefics3ImageProcessor, Idefics3Processor
from transformers.image_utils import SizeDict
from transformers.models.smolvlm import video_processing_smolvlm as stock_video

from .blocks import channels_first
from .compressors import require_size
from .errors import UserError
from .plan import Plan, joined, plan_of, require_changeable, with_kept_tokens
from .sizing import count_tokens
from .smolvlm import to_patches
from .sources import fetch_images, fetch_video, with_pages, with_stills

IMAGE, VIDEO, AROUND, GLOBAL = "<image>", "<video>", "<fake_token_around_image>", "<global-img>"
LONGEST_EDGE = 4096  # the stock processor's limit
SKIPPED_SECONDS = 1  # at each end of a long video
MEDIA_OPTIONS = {"merge_size", "size", "do_image_splitting", "fps", "num_frames", "boldness"}


@dataclass(frozen=True)
class Tiling:
    tile: int = 512  # pixels a side
    patch: int = 16
    split: bool = True  # False makes every picture one tile
    resample: int = 1  # Pillow's number for the filter
    usual_edge: int = 2048

    def edge(self, min_pixels: int, max_pixels: int) -> int:
        """What every picture's longer side becomes: the usual length, where the bounds allow it."""
        usual = min(max(self.usual_edge, math.isqrt(min_pixels)), LONGEST_EDGE)
        most = math.isqrt(max_pixels)
        return usual if most >= usual or not self.split else min(usual, max(1, most // self.tile) * self.tile)

    def rows_and_columns(self, height: int, width: int, edge: int) -> tuple[int, int]:
        if not self.split:
            return 1, 1
        height, width = scaled(height, width, edge)
        along = math.ceil(edge / self.tile)
        ratio = width / height
        across = int(along * self.tile / ratio) if width >= height else int(along * self.tile * ratio)
        across = max(1, math.ceil(across / self.tile))
        return (across, along) if width >= height else (along, across)

    def shrunk(self, size: int, shrink: float) -> int:
        """The side of a tile as the ViT sees it. Shrunk, it has the tokens of blocks that are `shrink` times larger."""
        blocks = max(1, int(self.tile // self.patch / (size * shrink) + 1e-6))
        return self.tile if shrink == 1 else blocks * size * self.patch

    def tokens(self, size: int, shrink: float) -> int:
        """Of one tile."""
        side = self.shrunk(size, shrink) // self.patch
        return count_tokens((1, side, side), size)

    def cut(self, picture: Tensor, edge: int, rows: int, columns: int, side: int) -> Tensor:
        """[3,H,W] uint8 → [tiles,3,side,side]: row by row, and then, if those are several, the whole picture."""
        height, width = picture.shape[-2:]
        whole = self.resize(picture.unsqueeze(0), *scaled(height, width, edge))
        tiles = whole = self.resize(whole, rows * self.tile, columns * self.tile)
        if rows * columns > 1:
            parts = whole.reshape(3, rows, self.tile, columns, self.tile).permute(1, 3, 0, 2, 4).flatten(0, 1)
            tiles = torch.cat([parts, self.resize(whole, self.tile, self.tile)])
        return self.resize(tiles, side, side)

    def resize(self, pictures: Tensor, height: int, width: int) -> Tensor:
        return stock_images().resize(pictures, SizeDict(height=height, width=width), resample=self.resample)


@cache
def stock_images() -> Idefics3ImageProcessor:
    return Idefics3ImageProcessor()


def scaled(height: int, width: int, edge: int) -> tuple[int, int]:
    """With the longer side at `edge`, and the other one even."""
    ratio = width / height
    shorter = int(edge / ratio) if width >= height else int(edge * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (shorter, edge) if width >= height else (edge, shorter)


def picture_text(rows: int, columns: int, tile: str) -> str:
    """`tile` stands for one tile's tokens."""
    whole = f"{AROUND}{GLOBAL}{tile}{AROUND}"
    if rows * columns == 1:
        return whole
    lines = ("".join(f"{AROUND}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows))
    return "\n".join([*lines, "", whole])


def video_text(times: Sequence[float], duration: float, tile: str) -> str:
    """SmolVLM2's format: each frame is one tile, after its time."""
    try:  # transformers demands every other import of an export's code in advance
        from num2words import num2words
    except ImportError as error:
        raise ImportError("SmolVLM's video prompt needs num2words: pip install num2words") from error
    length = timedelta(seconds=int(duration))
    text = stock_video.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(times)), video_duration=length)
    for time in times:
        minutes, seconds = divmod(int(time), 60)
        text += stock_video.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02d}:{seconds:02d}")
        text += picture_text(1, 1, tile)
    return text + stock_video.DEFAULT_MEDIA_OUTTRO


@lru_cache(maxsize=4096)
def chosen_frames(frames: int, rate: float, fps: float, least: int, most: int) -> tuple[int, ...]:
    """Which of a video's `frames`, shot at `rate`, are read when `fps` a second are wanted."""
    duration = frames / rate
    count = max(min(max(round(duration * fps), least), most), 1)
    first, last = 0, frames - 1
    if duration - 2 * SKIPPED_SECONDS > most * fps:  # a product, as in the stock processor
        inner = int(SKIPPED_SECONDS * rate), min(int(frames - SKIPPED_SECONDS * rate), last)
        if inner[0] < inner[1]:
            first, last = inner
    return tuple(np.unique(np.linspace(first, last, count, dtype=int)).tolist())


class Tiled(NamedTuple):
    """A picture or a video, ready for a prompt."""

    text: str
    tiles: Tensor  # [t,3,S,S] uint8
    size: int  # of their blocks
    plan: Plan | None = None


def plan_rows(plans: Sequence[Plan], tiles: int) -> Tensor:
    """The plans of a prompt's media → [tiles,s²+B]."""
    offsets, kept = joined(plans)
    return torch.cat([offsets.view(tiles, -1), kept.view(tiles, -1)], dim=1)


def pixel_inputs(
    tiles: list[Tensor], sizes: list[list[int]], elastic: bool, plans: list[list[Plan]]
) -> dict[str, Tensor]:
    """Each prompt's normalised tiles [t,3,S,S], their block sizes and its media's plans, as the model takes them."""
    if not any(sizes):
        return {}
    like = next(found for found in tiles if len(found))
    pixels = pad_sequence([found if len(found) else like[:0] for found in tiles], batch_first=True)
    mask = pad_sequence([torch.tensor(found, dtype=torch.long) for found in sizes], batch_first=True)
    if any(plans):
        rows = torch.cat([plan_rows(own, len(found)) for own, found in zip(plans, tiles, strict=True) if own])
        mask = pad_sequence(list(rows.split([len(found) for found in sizes])), batch_first=True)
    elif not elastic:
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
        stock_options = self.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors"}
        unknown = {*for_images, *for_videos, *(kwargs.keys() & stock_options)} - MEDIA_OPTIONS
        if unknown:
            raise UserError(f"This processor takes {', '.join(sorted(MEDIA_OPTIONS))}, and not {unknown.pop()}.")
        images, text = with_pages(images, text, IMAGE)
        waiting = {
            IMAGE: [self.picture(image, for_images) for image in flat(fetch_images(images))],
            VIDEO: [self.video(video, for_videos) for video in flat(with_stills(videos))],
        }
        prompts = [re.split(f"({IMAGE}|{VIDEO})", prompt) for prompt in flat(text)]
        if not prompts:
            prompts = [["", IMAGE] * len(waiting[IMAGE])]
        for placeholder, given in waiting.items():
            count = sum(pieces.count(placeholder) for pieces in prompts)
            if count != len(given):
                raise UserError(f"The text has {count} of {placeholder}, and {len(given)} were given.")

        tiles, sizes, plans = [], [], []
        for pieces in prompts:
            items = [waiting[placeholder].pop(0) for placeholder in pieces[1::2]]
            pieces[1::2] = [item.text for item in items]
            tiles.append(self.normalised(torch.cat([item.tiles for item in items])) if items else torch.empty(0))
            sizes.append([item.size for item in items for _ in item.tiles])
            plans.append([item.plan for item in items if item.plan])
        inputs = pixel_inputs(tiles, sizes, bool(self.image_processor.merge_sizes), plans)
        kwargs |= kwargs.pop("text_kwargs", {})
        return_tensors = kwargs.pop("return_tensors", None)
        tokens = {} if text is None else self.tokenizer(list(map("".join, prompts)), **kwargs)
        return BatchFeature({**tokens, **inputs}, tensor_type=return_tensors)

    def normalised(self, tiles: Tensor) -> Tensor:
        """[t,3,S,S] uint8 → float32."""
        own = self.image_processor
        return own.rescale_and_normalize(
            tiles, True, own.rescale_factor, True, tuple(own.image_mean), tuple(own.image_std)
        )

    def settings(self, options: dict[str, Any]) -> tuple[Tiling, int, int]:
        """The tiling, the block size, and a tile's side."""
        own = self.image_processor
        split = options.get("do_image_splitting", own.do_image_splitting)
        tiling = Tiling(own.max_image_size["longest_edge"], own.patch_size, split, own.resample)
        size = options.get("merge_size", own.merge_size)
        require_size(size, own.merge_sizes or [own.merge_size])
        return tiling, size, tiling.shrunk(size, own.shrink)

    def tiled(self, text: str, tiles: Tensor, size: int, options: dict[str, Any], video: bool) -> Tiled:
        """`text` has one placeholder for each of the tiles."""
        patch = self.image_processor.patch_size
        side = tiles.shape[-1] // patch
        boldness = getattr(self.image_processor, "boldness", 0)
        if "boldness" in options:
            require_changeable(boldness, options["boldness"])
            boldness = options["boldness"]
        if not boldness:
            return Tiled(text.replace(IMAGE, IMAGE * count_tokens((1, side, side), size)), tiles, size)
        plan = plan_of(to_patches(tiles, patch), (len(tiles), side, side), patch, size, boldness, video)
        return Tiled(with_kept_tokens(text, IMAGE, plan.kept.view(len(tiles), -1)), tiles, size, plan)

    def picture(self, image: Any, options: dict[str, Any]) -> Tiled:
        tiling, size, side = self.settings(options)
        pixels = self.image_processor.process_image(image, do_convert_rgb=True)
        edge = options.get("size", self.image_processor.size)["longest_edge"]
        rows, columns = tiling.rows_and_columns(pixels.shape[-2], pixels.shape[-1], edge)
        tiles = tiling.cut(pixels, edge, rows, columns, side)
        return self.tiled(picture_text(rows, columns, IMAGE), tiles, size, options, video=False)

    def video(self, file: Any, options: dict[str, Any]) -> Tiled:
        if not isinstance(file, str):
            raise UserError("This processor reads a video from its file. Give its path, its URL or a list of pictures.")
        video = fetch_video(file)
        sampling = self.image_processor.video_sampling
        fps = options.get("fps") or sampling["fps"]
        most = options.get("num_frames") or sampling["max_frames"]
        total = len(video.times)
        indices = chosen_frames(total, video.fps, fps, sampling["min_frames"], most)
        return self.clip(video.frames(indices), video.markers(indices), total / video.fps, options)

    def clip(self, frames: Iterable[np.ndarray], times: list[float], duration: float, options: dict[str, Any]) -> Tiled:
        """The chosen frames of a video, [H,W,3] uint8 each."""
        tiling, size, side = self.settings(options)
        edge = self.image_processor.video_sampling["video_size"]["longest_edge"]
        tiles = torch.cat([tiling.cut(channels_first(frame), edge, 1, 1, side) for frame in frames])
        return self.tiled(video_text(times, duration, IMAGE), tiles, size, options, video=True)
