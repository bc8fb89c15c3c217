"""What a row says of its pictures and videos: where they are, and which part of a video at which rate."""

import math
import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from unicodedata import normalize

from vlm_merger.data import limits
from vlm_merger.data.archives import Archives
from vlm_merger.data.probing import kind_of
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
USUAL_FOLDERS = ("images", "img", "imgs", "png", "videos")


def named_kind(name: str) -> Kind | None:
    """What its name claims. A file that does not live up to that is a damaged picture or video, and no other file."""
    if PICTURE.search(name):
        return "image"
    return "video" if VIDEO.search(name) else None


def natural_order(name: str) -> list[Any]:
    """Puts img2 before img10."""
    return [int(piece) if position % 2 else piece for position, piece in enumerate(re.split(r"([0-9]+)", name))]


def listed_media(row: Fields) -> dict[Kind, list[Media]]:
    videos = as_list(row.take(*ROLES["video"]))
    if not videos and VIDEO.search(str(row.get("file_name", ""))):  # a videofolder
        videos = [row.pop("file_name")]
    image_keys = ("images", "image") if videos else ROLES["image"]  # beside a video, the others may be its cover
    images = as_list(row.take(*image_keys))
    if len(videos) > 1 and all(isinstance(name, str) and is_still(name) for name in videos):
        videos = [videos]  # one video's frames, without the outer list
    return {"image": [media_of("image", item) for item in images], "video": [media_of("video", v) for v in videos]}


def media_of(kind: Kind, value: Any) -> Media:
    uri = value.get("url") if isinstance(value, dict) else value
    if kind == "video" and isinstance(uri, str) and FRAMES_URI.match(uri):
        value = [f"data:image/jpeg;base64,{frame}" for frame in uri.split(",")[1:]]
    if kind == "video" and isinstance(value, list):
        if not 0 < len(value) <= limits.MAX_STILLS:
            raise BadRow("bad frame list", f"{len(value):,} frames; expected 1 to {limits.MAX_STILLS:,}")
        return Media(kind, [place_of(frame) for frame in value], stills=True, frames=len(value), fps=STILLS_FPS)
    return Media(kind, [place_of(value)])


def time_videos(fields: Fields, videos: list[Media]) -> None:
    """Gives them the rate and the segment that a row or a part states."""
    if isinstance(fields.get("chat_template_kwargs"), dict):  # ms-swift's place for them
        time_videos(fields.within(fields.pop("chat_template_kwargs")), videos)
    fps = fields.take(*ROLES["fps"])
    if fps is not None:
        rates = fps if isinstance(fps, list) and len(fps) == len(videos) else [fps] * len(videos)
        for video, rate in zip(videos, map(rate_of, rates), strict=True):
            if video.stills:
                video.fps = rate
            else:
                video.rate = rate
    if len(videos) == 1:
        for side in ("start", "end"):
            time = fields.take(*ROLES[side])
            if time is not None:
                setattr(videos[0], side, seconds_of(time))


def number_of(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def rate_of(value: Any) -> float:
    rate = number_of(value)
    if not 1e-6 < rate < 1e6:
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
        unread = [key for key in value if key not in ("bytes", "path", "url", "detail") and value[key] is not None]
        if unread:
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
    if isinstance(value, list):
        return value
    return [] if value is None or value == "" else [value]


def is_frame(path: str, root: Path | None) -> bool:
    """`root` is None for an archive's member, which is known by its name alone."""
    if posixpath.basename(path).startswith("."):
        return False
    return bool(PICTURE.search(path)) or (root is not None and kind_of(root / path) == "image")


def frame_folder(media: Media, places: list[Place], root: Path | None = None) -> Media:
    pictures = [place for place in places if is_frame(place["path"], root)]
    if not 0 < len(pictures) <= limits.MAX_STILLS:
        raise BadRow("bad frame list", f"{media.places[0]['path']} must hold 1 to {limits.MAX_STILLS:,} pictures")
    pictures.sort(key=lambda place: natural_order(place["path"]))
    return replace(media, places=pictures, stills=True, frames=len(pictures), fps=media.rate or STILLS_FPS, rate=None)


def with_frames(media: Media, root: Path) -> Media:
    """A video whose path is a folder on disk becomes that folder's pictures."""
    path = media.places[0].get("path")
    if media.kind == "video" and not media.stills and path and os.path.isdir(root / path):
        return frame_folder(media, [{"path": f"{path}/{name}"} for name in os.listdir(root / path)], root)
    return media


def respell(media: Media, root: Path, watched: list[Place]) -> bool:
    """Points its missing files to where they are, and returns whether any was found.

    A file may have its accents stored the other way, or lie in a folder that such sets have. The places that were
    tried are added to `watched`.
    """
    changed = False
    for position, place in enumerate(media.places):
        if place.keys() != {"path"} or os.path.exists(root / place["path"]):
            continue
        path = place["path"]
        forms = dict.fromkeys([path, normalize("NFC", path), normalize("NFD", path)])
        folders = [""] if os.path.isabs(path) else ["", *(f"{folder}/" for folder in USUAL_FOLDERS)]
        _, *others = [folder + form for folder in folders for form in forms]
        watched += [Place(path=other) for other in others]
        found = [other for other in others if os.path.exists(os.path.join(root, other))]
        if len(found) > 1:
            raise BadRow("ambiguous file", f"it could be {' or '.join(found)}; make one folder the media root")
        if found:
            media.places[position] = {"path": found[0]}
            changed = True
    return changed


class Locator:
    """Decides whether a path means a loose file or an archive's member.

    It touches the disk only for paths that an archive also has: the workers find out what is missing.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.archives = Archives(root)
        self.prefix = f"{os.path.abspath(root)}/"

    def locate(self, media: Media) -> Media:
        media.places = [self.place(place) if place.keys() == {"path"} else place for place in media.places]
        first = media.places[0]
        if media.kind == "video" and not media.stills and first.keys() == {"path"}:
            inside = self.archives.folder(first["path"])
            if inside and not (self.root / first["path"]).exists():
                return frame_folder(media, inside)
        return media

    def place(self, place: Place) -> Place:
        path = posixpath.normpath(place["path"].replace("\\", "/")).removeprefix(self.prefix)
        member = self.archives.find(path) if self.archives.members else None
        return {"path": path} if member is None or os.path.exists(self.prefix + path) else member
