"""A question as the messages of OpenAI's chat API, with its media inside them."""

import io
import mimetypes
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image

from vlm_merger.data import limits
from vlm_merger.data.media import Reader, data_url
from vlm_merger.data.media_files import blaming, describe
from vlm_merger.data.sample import BadRow, Media
from vlm_merger.evaluation.questions import Question
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import File, is_picture, open_picture, opened, orientation
from vlm_merger.support.terminal import say_once

SENT_AS_THEY_ARE = ("JPEG", "PNG", "WEBP")
MOST_ENCODED_PIXELS = 2**29  # in all the frames of a video that has to be written anew
OWN_RATE = "Some rows give a rate at which to read their video. The server chooses frames by its own."


def messages_of(question: Question) -> list[dict[str, Any]]:
    """A file that cannot be read raises `BadRow`."""
    reader = Reader(question.roots)
    media_parts = (part_of(media, reader) for media in question.sample.media)
    messages = []
    for turn in question.sample.turns:
        parts = [next(media_parts) if text is None else {"type": "text", "text": text} for text in turn.parts]
        is_plain = turn.role != "user" and None not in turn.parts  # some servers take only a string there
        messages.append({"role": turn.role, "content": turn.text if is_plain else parts})
    return messages


def part_of(media: Media, reader: Reader) -> dict[str, Any]:
    with blaming(media.places[0]):
        kind, content = picture_file(media, reader) if media.kind == "image" else video_file(media, reader)
    key = f"{media.kind}_url"
    return {"type": key, key: {"url": data_url(content, kind)}}


def content_of(file: File) -> bytes:
    with opened(file) as stream:
        content = stream.read(limits.MAX_BYTES + 1)
    if len(content) > limits.MAX_BYTES:
        raise UserError(f"it is over {limits.MAX_BYTES:,} bytes, which is the most that is sent to a server")
    return content


def picture_file(media: Media, reader: Reader) -> tuple[str, bytes]:
    """The file itself if every server reads it alike, and otherwise a PNG of what a viewer shows."""
    (shown,), _ = reader.decode(media, 1, Image.fromarray)  # which also refuses a damaged or changed file
    file = reader.roots.open(media.places[0])
    if is_picture(file):
        with open_picture(file) as image:
            is_plain = image.mode in ("RGB", "L", "P") and not image.has_transparency_data and orientation(image) == 1
            if is_plain and image.format in SENT_AS_THEY_ARE:
                return Image.MIME[image.format], content_of(file)
    content = io.BytesIO()
    shown.save(content, "PNG", compress_level=1)
    return "image/png", content.getvalue()


def video_file(media: Media, reader: Reader) -> tuple[str, bytes]:
    """The file itself, unless it is a list of frames, an animation or a segment."""
    if media.rate:
        say_once(OWN_RATE)
    place = media.places[0]
    file = reader.roots.open(place)
    if media.stills or media.start is not None or media.end is not None or is_picture(file):
        return "video/mp4", encoded(media, reader)
    reader.decode(media, 1, lambda frame: None)
    kind = mimetypes.guess_type(describe(place))[0] or ""
    return kind if kind.startswith("video/") else "video/mp4", content_of(file)


def encoded(media: Media, reader: Reader) -> bytes:
    """All its frames without loss, so that the server chooses among them as it would in any file."""
    if media.frames * media.height * media.width > MOST_ENCODED_PIXELS:
        size = f"{media.frames:,} frames of {media.width}×{media.height}"
        raise BadRow("too many pixels", f"{describe(media.places[0])}: {size}. Save them as a video file of their own")
    content = io.BytesIO()
    with av.open(content, "w", "mp4") as container:
        rate = Fraction(media.fps).limit_denominator(1001)
        stream: Any = container.add_stream("libx264rgb", rate=rate, options={"crf": "0", "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = media.width, media.height, "rgb24"

        def write(pixels: np.ndarray) -> None:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))

        reader.decode(media, media.frames, write)
        container.mux(stream.encode())
    return content.getvalue()
