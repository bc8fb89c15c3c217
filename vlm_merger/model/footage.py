"""A video or an animation on an even clock, so that frames chosen by number are spaced by time."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy as np
from PIL import ImageSequence

from .errors import UserError
from .pictures import File, is_animation, open_picture, turn_pages, upright_size, viewable

MAX_FRAMES = 2_000_000
TICK_RATES = 10, 240  # the least and the most ticks a second, for a variable frame rate
ROUNDING = 1e-3  # seconds. Matroska stores whole milliseconds
SHORTEST_DELAY = 10  # milliseconds. Browsers show an animation's frame with no longer a delay than this
USUAL_DELAY = 100  # for this long


class Footage(ABC):
    """At a constant frame rate, each tick is a frame. At a variable one, a tick shows the frame that is on screen."""

    size: tuple[int, int]  # height and width
    fps: float  # ticks a second
    times: list[float]  # of the ticks
    shown: Sequence[int]  # the number of each tick's frame
    starts: list[float]  # when each frame appears

    @abstractmethod
    def decode(self, numbers: list[int]) -> Iterator[np.ndarray]:
        """The frames with those rising numbers, one at a time, [H,W,3] uint8."""

    def set_times(self, starts: list[float], last_length: float, stated_fps: float) -> None:
        """`starts` begin at 0, and the last frame stays for `last_length` seconds."""
        self.starts = starts
        count = len(starts)
        period = starts[-1] / (count - 1) if starts[-1] else 1 / stated_fps
        is_even = np.abs(starts - np.arange(count) * period).max() < period / 2
        if not starts[-1] or (is_even and last_length < 2.5 * period):
            # A header's rate is the more exact, where it is about right.
            self.fps = stated_fps if abs(count / stated_fps - count * period) < 1.5 * period else 1 / period
            self.times = starts
            self.shown = range(count)
            return
        end = starts[-1] + last_length
        usual = 1 / max(float(np.median(np.diff(starts))), ROUNDING)
        self.fps = float(min(max(round(usual), TICK_RATES[0]), TICK_RATES[1], MAX_FRAMES / end))
        ticks = max(round(end * self.fps), math.ceil((starts[-1] - ROUNDING) * self.fps) + 1)
        times = np.arange(ticks) / self.fps
        self.times = times.tolist()
        self.shown = (np.searchsorted(starts, times + ROUNDING, side="right") - 1).tolist()

    def frames(self, ticks: Sequence[int]) -> Iterator[np.ndarray]:
        """What is on screen at the rising `ticks`, one at a time, [H,W,3] uint8."""
        repeats = Counter(self.shown[tick] for tick in ticks)
        for frame, count in zip(self.decode(list(repeats)), repeats.values(), strict=True):
            yield from [frame] * count

    def markers(self, ticks: Sequence[int]) -> list[float]:
        """The times that a prompt states: when each frame appeared, or the tick's own while a frame stays."""
        markers, before = [], None
        for tick in ticks:
            number = self.shown[tick]
            markers.append(self.times[tick] if before in (None, number) else self.starts[number])
            before = number
        return markers


class Animation(Footage):
    """A still picture is one frame."""

    def __init__(self, file: File) -> None:
        self.file = file
        lengths = []
        with open_picture(file) as image:
            self.size = upright_size(image)
            self.moves = is_animation(image)
            self.first = int(image.info.get("default_image", False))  # an APNG's stand-in for viewers that cannot play
            if self.moves:
                for frame in islice(ImageSequence.Iterator(image), self.first, MAX_FRAMES + 1):
                    frame.load()  # WebP and AVIF state the delay only then
                    delay = frame.info.get("duration", 0)
                    lengths.append(delay if delay > SHORTEST_DELAY else USUAL_DELAY)
            elif len(list(islice(turn_pages(image), 2))) > 1:
                raise UserError("it has several pages. Give it as a picture")
        if len(lengths) > MAX_FRAMES:
            raise UserError(f"it has over {MAX_FRAMES:,} frames")
        lengths = lengths or [USUAL_DELAY]
        starts = [start / 1000 for start in accumulate(lengths[:-1], initial=0)]
        self.set_times(starts, lengths[-1] / 1000, 1000 * len(lengths) / sum(lengths))

    def decode(self, numbers: list[int]) -> Iterator[np.ndarray]:
        with open_picture(self.file) as image:
            for number in numbers:
                if self.moves:
                    image.seek(self.first + number)
                yield np.array(viewable(image))
