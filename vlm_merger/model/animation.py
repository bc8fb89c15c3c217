"""An animated GIF, PNG, WebP or AVIF as a video, through Pillow."""

from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np
from PIL import ImageSequence

from vlm_merger.errors import UserError

from .footage import MAX_FRAMES, Footage
from .pages import File, is_animation, open_picture, turn_pages
from .pictures import upright_size, viewable

SHORTEST, USUAL = 10, 100  # milliseconds. Browsers show a frame with no longer a delay than the first for the second


class Animation(Footage):
    """A still picture is one frame."""

    def __init__(self, file: File) -> None:
        self.file, lengths = file, []
        with open_picture(file) as image:
            self.size, self.moves = upright_size(image), is_animation(image)
            self.first = int(image.info.get("default_image", False))  # an APNG's stand-in for viewers that cannot play
            if self.moves:
                for frame in islice(ImageSequence.Iterator(image), self.first, MAX_FRAMES + 1):
                    frame.load()  # WebP and AVIF state the delay only then
                    delay = frame.info.get("duration", 0)
                    lengths.append(delay if delay > SHORTEST else USUAL)
            elif len(list(islice(turn_pages(image), 2))) > 1:
                raise UserError("it has several pages. Give it as a picture")
        if len(lengths) > MAX_FRAMES:
            raise UserError(f"it has over {MAX_FRAMES:,} frames")
        lengths = lengths or [USUAL]
        starts = [start / 1000 for start in accumulate(lengths[:-1], initial=0)]
        self.set_times(starts, lengths[-1] / 1000, 1000 * len(lengths) / sum(lengths))

    def decode(self, numbers: list[int]) -> Iterator[np.ndarray]:
        with open_picture(self.file) as image:
            for number in numbers:
                if self.moves:
                    image.seek(self.first + number)
                yield np.array(viewable(image))
