"""Marks that stay the same when a picture is saved again with other tags, or in another lossless format."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from vlm_merger.data.hashes import hash_of
from vlm_merger.data.media import Reader, blaming, header_of
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import BadRow, Media
from vlm_merger.model.pictures import is_picture
from vlm_merger.model.video import main_stream, open_video

FRAMES = 16  # of an animation or a list of frames
PACKETS = 300  # of a video file, from its start


def frame_hash(frame: np.ndarray) -> tuple[tuple[int, ...], int]:
    return frame.shape, hash_of(frame.tobytes())


def pixel_hash(media: Media, roots: Roots) -> int:
    """A video file counts by its coded frames, which a copy keeps, and which need no decoding."""
    if media.kind == "video" and not media.stills:
        file = roots.open(media.places[0])
        if not is_picture(file):
            header = header_of(file)
            with open_video(file) as container:
                packets = [
                    hash_of(bytes(packet)) for packet in islice(container.demux(main_stream(container)), PACKETS)
                ]
            return hash_of(repr((header.height, header.width, header.frames, packets)).encode())
    whole = replace(media, start=None, end=None, content_hash=None)
    return hash_of(repr(Reader(roots).decode(whole, FRAMES, frame_hash)[0]).encode())


class PixelHashes:
    """Decodes a file once, however many rows are about it."""

    def __init__(self) -> None:
        self.known: dict[int | None, int] = {}

    def of(self, media: Media, roots: Roots) -> int:
        if media.content_hash is None or media.content_hash not in self.known:
            self.known[media.content_hash] = (
                media.content_hash or 0
            )  # a file that does not decode is reported when it is used
            with suppress(BadRow), blaming(media.places[0]):
                self.known[media.content_hash] = pixel_hash(media, roots)
        return self.known[media.content_hash]
