"""Small copies of a sample's media, which a page can carry inside itself."""

import base64
import io

from PIL import Image

from vlm_merger.data.media import Reader
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Sample

PICTURES, THUMBNAIL = 4, (320, 240)


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thumbnails_of(sample: Sample, roots: Roots) -> list[str]:
    urls = []
    for media in sample.media[:PICTURES]:
        for frame in Reader(roots).decode(media, min(media.frames, PICTURES), Image.fromarray)[0]:
            frame.thumbnail(THUMBNAIL)
            frame.save(buffer := io.BytesIO(), "JPEG", quality=85)
            urls.append(data_url(buffer.getvalue(), "jpeg"))
    return urls[:PICTURES]
