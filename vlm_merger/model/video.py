"""Chosen frames of a video file, upright and with their true times, through PyAV."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import av
import numpy as np

from vlm_merger.errors import UserError

MAX_FRAMES = 2_000_000
# Playlists (hls, concat) are left out: they would open other files and hosts.
CONTAINERS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,apng,ivf,h264,hevc,m4v,mpegvideo,yuv4mpegpipe"


def open_video(file: str | IO[bytes]) -> Any:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "file"}
    container = av.open(file, mode="r", container_options=options, metadata_errors="ignore")
    if not container.streams.video:
        container.close()
        raise UserError("it has no video stream")
    return container


def frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def upright(frame: Any) -> np.ndarray:
    """[H,W,3] uint8."""
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


@dataclass
class Video:
    """Lists the frames from the packets, since a header may claim more than there are."""

    file: str | IO[bytes]

    def __post_init__(self) -> None:
        with self._open() as container:
            stream = container.streams.video[0]
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_corrupt)
            listed = [(p.pts, p.dts, p.is_keyframe, p.is_discard) for p in islice(packets, MAX_FRAMES + 1)]
            # AVI and raw streams store no presentation times, so their frames are counted from the start.
            self.seekable = container.format.name != "avi" and all(pts is not None for pts, *_ in listed)
            self.fps, unit = frame_rate(stream), stream.time_base
        stamps = [pts if self.seekable else dts for pts, dts, _, discard in listed if not discard]
        if not 0 < len(stamps) <= MAX_FRAMES:
            raise UserError(f"it has over {MAX_FRAMES:,} frames" if stamps else "it has no frames")
        if None in stamps:
            self.times = [index / self.fps for index in range(len(stamps))]
        else:
            self.stamps = sorted(stamps)
            self.times = [(stamp - self.stamps[0]) * unit.numerator / unit.denominator for stamp in self.stamps]
        self.keyframes = sorted((pts, dts) for pts, dts, key, _ in listed if key) if self.seekable else []

    def _open(self) -> Any:
        if not isinstance(self.file, str):
            self.file.seek(0)
        return open_video(self.file)

    def frames(self, indices: list[int]) -> Iterator[np.ndarray]:
        """The frames at the rising `indices`, one at a time, [H,W,3] uint8."""
        with self._open() as container:
            container.streams.video[0].thread_type = "AUTO"
            decoded = self._seeking(container, indices) if self.seekable else enumerate(container.decode(video=0))
            position, frame = -1, None
            for index in indices:
                while position < index:
                    position, frame = next(decoded, (len(self.times), None))
                if position != index or frame is None:
                    raise UserError(f"frame {index} of {len(self.times)} does not decode")
                yield upright(frame)

    def _seeking(self, container: Any, indices: list[int]) -> Iterator[tuple[int, Any]]:
        """(index, frame) for at least the wanted frames, decoding as few others as the codec allows."""
        stream = container.streams.video[0]
        wanted = {self.stamps[index]: index for index in indices}
        key_stamps = [pts for pts, _ in self.keyframes]
        runs: dict[int, list[int]] = {}  # by the keyframe that they follow
        for stamp in wanted:
            runs.setdefault(max(0, bisect_right(key_stamps, stamp) - 1), []).append(stamp)

        def decode() -> Iterator[Any]:
            for packet in container.demux(stream):
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                yield from packet.decode()

        frames, reached = decode(), 0
        for key, stamps in runs.items():
            if key > reached:
                pts, dts = self.keyframes[key]
                # MPEG streams seek by decoding time, and would land after the keyframe.
                by_dts = dts is not None and container.format.name in ("mpeg", "mpegts")
                container.seek(dts if by_dts else pts, stream=stream)
                frames = decode()
            for frame in frames:
                if frame.pts in wanted:
                    yield wanted[frame.pts], frame
                if frame.pts is not None and frame.pts >= stamps[-1]:
                    break
            reached = key
