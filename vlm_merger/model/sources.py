"""Media as transformers' processors are given them."""

import base64
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.request import urlopen

import numpy as np
from PIL import Image, UnidentifiedImageError

from .errors import UserError
from .footage import Animation, Footage
from .pictures import File, Show, is_jpeg_stream, open_picture, page_sizes, read_page, viewable

STILLS_FPS = 2.0  # the rate of LLaVA-Video's frame folders, and qwen-vl-utils' default
STILL_SUFFIXES = "jpe?g|jpe|jfif|mpo|a?png|webp|bmp|dib|tiff?|hei[cf]|hif|avif"
STILL_SUFFIXES += "|jp2|j2k|jpx|p[bgnp]m|tga|pcx|ico|psd|qoi|dds|sgi|exr|dpx"
STILL = re.compile(rf"^data:image/(?!gif)|\.({STILL_SUFFIXES})(\?|$)", re.I)  # a GIF is a video


def readable(source: str) -> File:
    """What the stock processor accepts as a string: a path, a URL or base64."""
    if source.startswith(("http://", "https://", "file://", "data:")):
        with urlopen(source, timeout=60) as response:
            return io.BytesIO(response.read())
    is_base64 = len(source) > 64 and "." not in source and not os.path.exists(source)
    return io.BytesIO(base64.b64decode(source)) if is_base64 else source


def moves(file: File) -> bool:
    return page_sizes(file) is None and len(open_footage(file).times) > 1


def fetch_pages(source: str) -> list[Image.Image]:
    file = readable(source)
    if moves(file):
        raise UserError(f"{source:.200} moves. Give it as a video.")
    sizes = page_sizes(file)
    return [read_picture(file, page) for page in range(len(sizes) if sizes else 1)]


def with_pages(images: Any, text: Any, placeholder: str) -> tuple[Any, Any]:
    """Reads the files. One of several pages becomes as many pictures, and its placeholder is repeated for each."""
    counts: list[int] = []

    def read(item: Any) -> list[Any]:
        if isinstance(item, list | tuple):
            return [[found for inner in item for found in read(inner)]]
        pages = fetch_pages(item) if isinstance(item, str) else [item]
        counts.append(len(pages))
        return pages

    found = read(images)
    images = found[0] if len(found) == 1 else found
    if text is None or max(counts, default=1) == 1:
        return images, text
    prompts = [text] if isinstance(text, str) else text
    if sum(prompt.count(placeholder) for prompt in prompts) != len(counts):
        raise UserError(f"The text must have one {placeholder} for each of the {len(counts)} files or pictures.")
    return images, [re.sub(re.escape(placeholder), lambda _: placeholder * counts.pop(0), one) for one in prompts]


def fetch_images(images: Any) -> Any:
    if isinstance(images, list | tuple):
        return [fetch_images(image) for image in images]
    if isinstance(images, str):
        page, *others = fetch_pages(images)
        if others:
            raise UserError(f"{images:.200} has {len(others) + 1} pages, where one picture is expected.")
        return page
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

    def markers(self, indices: Sequence[int]) -> list[float]:
        return [index / self.fps for index in indices]

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """[H,W,3] uint8 each."""
        return (np.array(fetch_images(self.pictures[index])) for index in indices)


def is_still(item: Any) -> bool:
    return bool(STILL.search(item)) if isinstance(item, str) else isinstance(item, Image.Image)


def with_stills(videos: Any) -> Any:
    """Every list of pictures, however deep, becomes one video."""
    if not isinstance(videos, list | tuple):
        return videos
    if not videos or not all(map(is_still, videos)):
        return list(map(with_stills, videos))
    is_animation = isinstance(videos[0], str) and moves(readable(videos[0]))  # under a picture's suffix
    return videos if is_animation else Stills.of(videos)


def fetch_video(source: str) -> Footage | Stills:
    return source if isinstance(source, Stills) else open_footage(readable(source))


def open_footage(file: File) -> Footage:
    """Pillow reads the animations, since FFmpeg lacks WebP's. FFmpeg reads all else."""
    with suppress(UnidentifiedImageError), open_picture(file) as image:
        if not is_jpeg_stream(image):
            return Animation(file)
    from .video import Video  # only here, since it needs PyAV

    return Video(file)


def read_picture(file: File, page: int = 0, show: Show = viewable) -> Image.Image:
    """FFmpeg reads the formats that Pillow lacks, such as OpenEXR and DPX."""
    with suppress(UnidentifiedImageError):
        return read_page(file, page, show)
    return Image.fromarray(next(open_footage(file).frames([0])))
