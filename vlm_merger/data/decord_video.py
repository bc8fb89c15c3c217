"""A video whose frames decord decodes. Their times and shape are found as for any other."""

from collections.abc import Iterator

import numpy as np

from vlm_merger.model.video import Display, Video


class DecordVideo(Video):
    def decode(self, numbers: list[int]) -> Iterator[np.ndarray]:
        import decord  # only here, after any fork: decord hangs across one

        if not isinstance(self.file, str):
            self.file.seek(0)
        reader = decord.VideoReader(self.file, num_threads=1)
        # It knows nothing of wide pixels, of mirrors, or of frames that come before the first keyframe.
        if len(reader) != len(self.starts) or self.display != Display(*reader[0].shape[:2]):
            return super().decode(numbers)
        return (reader[number].asnumpy() for number in numbers)
