"""The decord reader, behind the interface of `Video`."""

from collections.abc import Iterator
from typing import IO

import numpy as np


class DecordVideo:
    def __init__(self, file: str | IO[bytes]) -> None:
        import decord  # only here, after any fork: decord hangs across one

        self.reader = decord.VideoReader(file, num_threads=1)
        self.fps = float(self.reader.get_avg_fps())
        starts = self.reader.get_frame_timestamp(range(len(self.reader)))[:, 0].astype(float)
        self.times = (starts - starts[0]).round(5).tolist()  # decord's times are float32

    def frames(self, indices: list[int]) -> Iterator[np.ndarray]:
        """The frames at the rising `indices`, one at a time, [H,W,3] uint8."""
        return (self.reader[index].asnumpy() for index in indices)
