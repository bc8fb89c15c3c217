"""What a row says of its pictures and videos: where they are, and which part of a video at which rate."""

import math
import re
from typing import Any, cast

from vlm_merger.data import limits
from vlm_merger.data.reading.keys import INLINE_PICTURE, ROLES, Fields, Located
from vlm_merger.data.sample import BadRow, Kind, Media, Place
from vlm_merger.model.sources import STILL_SUFFIXES, STILLS_FPS, is_still

# The usual names, for where only a name is at hand. A file's content decides how it is read.
PICTURE = re.compile(rf"\.({STILL_SUFFIXES}|gif|pdf)$", re.I)
VIDEO = re.compile(
    r"\.(mp4|m4v|mkv|webm|avi|mov|qt|3g[p2]|flv|f4v|wmv|asf|mpe?g|m2v|vob|m2?ts|ts|mxf|ogv|dv|y4m|ivf|nut|mjpe?g"
    r"|h26[45]|hevc|rm|rmvb)$",
    re.I,
)
FRAMES_URI = re.compile(r"data:video/jpeg;base64,", re.I)  # vLLM's: JPEG frames, with commas between them


def listed_media(row: dict[str, Any]) -> dict[Kind, list[Media]]:
    row = Fields.of(row)
    videos = as_list(row.take(*ROLES["video"]))
    if not videos and VIDEO.search(str(row.get("file_name", ""))):  # a videofolder
        videos = [row.pop("file_name")]
    images = as_list(row.take(*ROLES["image"][: 2 if videos else None]))
    if len(videos) > 1 and all(isinstance(name, str) and is_still(name) for name in videos):
        videos = [videos]  # one video's frames, without the outer list
    return {"image": [media_of("image", item) for item in images], "video": [media_of("video", v) for v in videos]}


def media_of(kind: Kind, value: Any, fps: Any = None) -> Media:
    uri = value.get("url") if isinstance(value, dict) else value
    if kind == "video" and isinstance(uri, str) and FRAMES_URI.match(uri):
        value = [f"data:image/jpeg;base64,{frame}" for frame in uri.split(",")[1:]]
    if kind == "video" and isinstance(value, list):
        if not 0 < len(value) <= limits.MAX_STILLS:
            raise BadRow("bad frame list", f"{len(value):,} frames; expected 1 to {limits.MAX_STILLS:,}")
        rate = STILLS_FPS if fps is None else rate_of(fps)
        return Media(kind, [place_of(frame) for frame in value], stills=True, frames=len(value), fps=rate)
    return Media(kind, [place_of(value)])


def time_videos(fields: Fields, videos: list[Media]) -> None:
    """Gives them the rate and the segment that a row or a part states."""
    if isinstance(settings := fields.get("chat_template_kwargs"), dict):  # ms-swift's place for them
        del fields["chat_template_kwargs"]
        time_videos(fields.within(settings), videos)
    if (fps := fields.take(*ROLES["fps"])) is not None:
        rates = fps if isinstance(fps, list) and len(fps) == len(videos) else [fps] * len(videos)
        for video, rate in zip(videos, map(rate_of, rates), strict=True):
            video.fps, video.rate = (rate, None) if video.stills else (video.fps, rate)
    if len(videos) == 1:
        for side in ("start", "end"):
            if (time := fields.take(*ROLES[side])) is not None:
                setattr(videos[0], side, seconds_of(time))


def number_of(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def rate_of(value: Any) -> float:
    if not 1e-6 < (rate := number_of(value)) < 1e6:
        raise BadRow("bad frame rate", f"expected frames a second, found {value!r:.60}")
    return rate


def seconds_of(value: Any) -> float:
    """From 75.5, or from 1:15.5."""
    seconds = sum(number_of(part) * 60**place for place, part in enumerate(reversed(str(value).split(":", 2))))
    if not 0 <= seconds < math.inf:
        raise BadRow("bad segment", f"expected seconds or H:MM:SS, found {value!r:.60}")
    return seconds


def place_of(value: Any) -> Place:
    if isinstance(value, Located):
        return cast(Place, dict(value))
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), str) and value["bytes"]:
            return {"base64": value["bytes"]}
        if unread := [key for key in value if key not in ("bytes", "path", "url", "detail") and value[key] is not None]:
            raise BadRow("bad media entry", f"expected a path, or only bytes, path or url; found {unread[0]!r:.60}")
        return place_of(value.get("bytes") or value.get("path") or value.get("url"))
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadRow("bad media entry", f"expected a path, found {value!r:.60}")
    if value.startswith(("http://", "https://")):
        return {"url": value}
    if value.startswith("data:"):
        return {"base64": value.partition(",")[2]}
    if INLINE_PICTURE.match(value) and "." not in value:
        return {"base64": value}
    return {"path": value.removeprefix("file://")}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or value == "" else [value]
