"""How SmolVLM cuts media into square tiles, and what stands for them in a prompt. It is the stock processor's rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from transformers import Idefics3ImageProcessor
from transformers.image_utils import SizeDict
from transformers.models.smolvlm import video_processing_smolvlm as stock_video

IMAGE, VIDEO, AROUND, GLOBAL = "<image>", "<video>", "<fake_token_around_image>", "<global-img>"
LONGEST_EDGE = 4096  # the stock processor's limit
SKIPPED_SECONDS = 1  # at each end of a long video


@dataclass(frozen=True)
class Tiling:
    tile: int = 512  # pixels a side
    patch: int = 16
    split: bool = True  # False makes every picture one tile
    resample: int = 1  # Pillow's number for the filter
    usual_edge: int = 2048

    def edge(self, min_pixels: int, max_pixels: int) -> int:
        """What every picture's longer side becomes: the usual length, where the bounds allow it."""
        usual, most = min(max(self.usual_edge, math.isqrt(min_pixels)), LONGEST_EDGE), math.isqrt(max_pixels)
        return usual if most >= usual or not self.split else min(usual, max(1, most // self.tile) * self.tile)

    def rows_and_columns(self, height: int, width: int, edge: int) -> tuple[int, int]:
        if not self.split:
            return 1, 1
        height, width = scaled(height, width, edge)
        along, ratio = math.ceil(edge / self.tile), width / height
        across = int(along * self.tile / ratio) if width >= height else int(along * self.tile * ratio)
        across = max(1, math.ceil(across / self.tile))
        return (across, along) if width >= height else (along, across)

    def shrunk(self, size: int, shrink: float) -> int:
        """The side of a tile as the ViT sees it. Shrunk, it has the tokens of blocks that are `shrink` times larger."""
        blocks = max(1, int(self.tile // self.patch / (size * shrink) + 1e-6))
        return self.tile if shrink == 1 else blocks * size * self.patch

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
        text += stock_video.FRAME_TIMESTAMP_MESSAGE.format(timestamp="{:02d}:{:02d}".format(*divmod(int(time), 60)))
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


def frames_to_read(frames: int, rate: float, fps: float, least: int, most: int) -> int:
    return len(chosen_frames(frames, rate, fps, least, most))
