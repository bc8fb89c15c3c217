"""Media as transformers' processors are given them."""

import base64
import io
import os
from typing import IO, TYPE_CHECKING, Any
from urllib.request import urlopen

from PIL import Image

from .pictures import viewable

if TYPE_CHECKING:
    from .video import Video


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


def fetch_video(source: str) -> "Video":
    try:
        from .video import Video
    except ImportError as error:
        raise ImportError("Reading a video file needs PyAV: pip install av") from error
    return Video(readable(source))
