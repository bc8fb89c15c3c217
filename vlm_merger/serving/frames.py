"""A video's frames and their times in vLLM, as training reads them.

vLLM's own decoder allows for no variable frame rate and no pixel's shape, and finds no frame in a clip of one.
"""

import io
from typing import Any

import numpy as np
from vllm.multimodal.video import VideoBackend

from vlm_merger.model.sizing import Resolution, spread
from vlm_merger.model.smolvlm_processing import chosen_frames
from vlm_merger.model.sources import open_footage

MOST_FRAMES = 768  # as in vLLM's loader for Qwen


class Frames(VideoBackend):
    @staticmethod
    def choose(frames: int, rate: float, fps: float, least: int, most: int) -> list[int]:
        """Which of a video's `frames`, shot at `rate`, the family reads."""
        raise NotImplementedError

    @classmethod
    def indices(cls, frames: int, rate: float, fps: float, least: int, most: int) -> list[int]:
        if rate <= 0 or fps <= 0:
            raise ValueError("This model reads a video by its frame rate. Give fps and max_frames, and not num_frames.")
        found = cls.choose(frames, rate, fps, least, most)
        if not 0 < len(found) <= MOST_FRAMES:
            raise ValueError(f"That would read {len(found):,} frames of the video, and 1 to {MOST_FRAMES} are allowed.")
        return found

    @classmethod
    def compute_frames_index_to_sample(cls, source: Any, target: Any, **kwargs: Any) -> list[int]:
        least, most = kwargs["min_frames"], kwargs["max_frames"]
        return cls.indices(source.total_frames_num, source.original_fps, target.fps, least, most)

    @classmethod
    def load_bytes(cls, data: bytes, num_frames: int = -1, fps: float = -1, **options: Any) -> tuple[Any, Any]:
        """[frames,H,W,3], and their timing. Any option of vLLM's decoders, such as `backend`, hands over to them."""
        if options.keys() - {"min_frames", "max_frames"}:
            return super().load_bytes(data, num_frames, fps, **options)
        try:
            video = open_footage(io.BytesIO(data))
            chosen = cls.indices(len(video.times), video.fps, fps, options["min_frames"], options["max_frames"])
            frames = np.stack(list(video.frames(chosen)))
        except Exception as error:  # decoders raise many kinds, and vLLM tells the client only of this one
            raise ValueError(f"The video cannot be read: {error}") from error
        # A prompt's time is index / fps. On a clock of seconds that is the true time, to the last digit.
        seconds = len(video.times) / video.fps
        timing = {"fps": 1.0, "frames_indices": video.markers(chosen), "total_num_frames": int(seconds)}
        return frames, timing | {"duration": seconds, "video_backend": "pyav", "do_sample_frames": False}


class QwenFrames(Frames):
    @staticmethod
    def choose(frames: int, rate: float, fps: float, least: int, most: int) -> list[int]:
        return spread(frames, Resolution(fps=fps, min_frames=least, max_frames=most).frame_count(frames, rate))


class SmolFrames(Frames):
    @staticmethod
    def choose(frames: int, rate: float, fps: float, least: int, most: int) -> list[int]:
        return list(chosen_frames(frames, rate, fps, least, most))


LOADERS = {"vlm_merger_qwen": QwenFrames, "vlm_merger_smolvlm": SmolFrames}
