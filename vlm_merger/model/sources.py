"""Media as transformers' processors are given them."""

import base64
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any
from urllib.request import urlopen

import numpy as np
from PIL import Image

from .pictures import viewable

if TYPE_CHECKING:
    from .video import Video

STILLS_FPS = 2.0  # the rate of LLaVA-Video's frame folders, and qwen-vl-utils' default
STILL = re.compile(r"^data:image/(?!gif)|\.(jpe?g|png|webp|bmp|tiff?|hei[cf]|avif)(\?|$)", re.I)  # a GIF is a video


def readable(source: str) -> str | IO[bytes]:
    """What the stock processor accepts as a string: a path, a URL or base64."""
    if source.startswith(("http://", "https://", "file://", "data:")):
        with urlopen(source, timeout=60) as response:
            return io.BytesIO(response.read())
    is_base64 = len(source) > 64 and "." not in source and not os.path.exists(source)
    return io.BytesIO(base64.b64decode(source)) if is_base64 else source


def fetch_images(images: Any) -> Any:
    if isinstance(images, list | tuple):
        return [fetch_images(image) for image in images]
    if isinstance(images, str):
        images = Image.open(readable(images))
    return viewable(images) if isinstance(images, Image.Image) else images


class Stills(str):
    """A video that is a list of pictures. It is a string, since transformers then counts it as one video, unread."""

    fps = STILLS_FPS
    pictures: Sequence[Any]

    @classmethod
    def of(cls, pictures: Sequence[Any]) -> "Stills":
        stills = cls(f"{len(pictures)} pictures")
        stills.pictures = pictures
        return stills

    @property
    def times(self) -> list[float]:
        return [index / self.fps for index in range(len(self.pictures))]

    def frames(self, indices: list[int]) -> Iterator[np.ndarray]:
        """[H,W,3] uint8 each."""
        return (np.array(fetch_images(self.pictures[index])) for index in indices)


def is_still(item: Any) -> bool:
    return bool(STILL.search(item)) if isinstance(item, str) else isinstance(item, Image.Image)


def with_stills(videos: Any) -> Any:
    """Every list of pictures, however deep, becomes one video."""
    if not isinstance(videos, list | tuple):
        return videos
    return Stills.of(videos) if videos and all(map(is_still, videos)) else list(map(with_stills, videos))


def fetch_video(source: str) -> "Video | Stills":
    if isinstance(source, Stills):
        return source
    try:
        from .video import Video
    except ImportError as error:
        raise ImportError("Reading a video file needs PyAV: pip install av") from error
    return Video(readable(source))
