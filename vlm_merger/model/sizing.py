"""How large the model sees a picture, and which frames of a video.

The caps are in pixels, so every merger sees the same picture. On ordinary input this is the stock Qwen3-VL
processor's rule. It differs where that one fails or breaks its cap: very thin pictures and one-frame clips.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

FRAMES_PER_PATCH = 2


def count_tokens(grid: tuple[int, int, int], size: int) -> int:
    """The visual tokens of a grid of patches: one for each whole block of size×size, in each frame or tile."""
    frames, rows, columns = grid
    return frames * (rows // size) * (columns // size)


def fit(height: int, width: int, block: int, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """The nearest height and width in whole blocks of `block` pixels, with an area between the two bounds."""
    rows, columns = round(height / block), round(width / block)
    if rows * columns * block**2 > max_pixels:
        scale = math.sqrt(height * width / max_pixels)
        rows, columns = math.floor(height / scale / block), math.floor(width / scale / block)
    elif rows * columns * block**2 < min_pixels:
        scale = math.sqrt(min_pixels / (height * width))
        rows, columns = math.ceil(height * scale / block), math.ceil(width * scale / block)
    most = max(1, int(max_pixels // block**2))
    if rows <= columns:
        rows = min(max(rows, 1), math.isqrt(most))
        columns = min(max(columns, 1), most // rows)
    else:
        columns = min(max(columns, 1), math.isqrt(most))
        rows = min(rows, most // columns)
    return rows * block, columns * block


def spread(total: int, count: int) -> list[int]:
    """`count` evenly spaced indices below `total`."""
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


@dataclass(frozen=True)
class Resolution:
    """The defaults are Qwen3-VL's, with the paper's 64 frames."""

    min_pixels: int = 65_536
    max_pixels: int = 16_777_216
    min_video_pixels: int = 4_096  # all frames together
    max_video_pixels: int = 25_165_824
    max_frame_pixels: int = 786_432
    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 64
    shrink: float = 1.0  # divides the sides, after the caps. 1.5 gives 2×2 blocks exactly the tokens of 3×3 ones
    min_frame_pixels: int = 0  # qwen-vl-utils' floor. It outranks `max_video_pixels`, and yields to `max_frame_pixels`
    boldness: int = 0  # of the plan that skips repeats. 0 skips nothing

    def stored(self) -> dict[str, Any]:
        """For records and digests. What is unset is left out, so they equal those that were written without it."""
        return {
            key: value for key, value in asdict(self).items() if value or key not in ("min_frame_pixels", "boldness")
        }

    @property
    def is_stock(self) -> bool:
        """Whether a stock processor can do this."""
        return self.shrink == 1 and not self.boldness

    @property
    def least_pixels(self) -> int:
        """Of a picture. The cap outranks the floor."""
        return min(self.min_pixels, self.max_pixels)

    def coarse(self, block: int) -> int:
        """The side of a block before shrinking."""
        return round(block * self.shrink)

    def image_size(self, height: int, width: int, block: int) -> tuple[int, int]:
        coarse = self.coarse(block)
        height, width = fit(height, width, coarse, self.least_pixels, self.max_pixels)
        return height // coarse * block, width // coarse * block

    def frame_count(self, frames: int, fps: float) -> int:
        """How many of a video's `frames`, shot at `fps`, are read."""
        return min(max(int(frames / fps * self.fps), self.min_frames), self.max_frames, frames)

    def frame_size(self, frames: int, height: int, width: int, block: int) -> tuple[int, int]:
        """The size of each of `frames` sampled frames."""
        frames = max(frames, FRAMES_PER_PATCH)
        padded = frames + -frames % FRAMES_PER_PATCH
        coarse = self.coarse(block)
        if min(height, width) < coarse:
            scale = coarse / min(height, width)
            height, width = int(height * scale), int(width * scale)
        # The stock processor counts this cap in whole blocks.
        frame_cap = max(1, self.max_frame_pixels // coarse**2) * coarse**2
        most = min(frame_cap, self.max_video_pixels // frames) * frames / padded
        most = max(most, min(frame_cap, int(self.min_frame_pixels * 1.05)))  # qwen-vl-utils' margin
        least = max(self.min_video_pixels / padded, min(self.min_frame_pixels, most))
        height, width = fit(height, width, coarse, least, most)
        return height // coarse * block, width // coarse * block
