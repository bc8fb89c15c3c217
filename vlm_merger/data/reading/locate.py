"""Decides where a row's paths point: to a file, an archive's member or a folder of frames."""

import os
import posixpath
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from vlm_merger.data import limits
from vlm_merger.data.archives import Archives
from vlm_merger.data.media import kind_of
from vlm_merger.data.reading.media_entries import PICTURE, STILLS_FPS
from vlm_merger.data.reading.webdataset import natural_order
from vlm_merger.data.sample import BadRow, Media, Place

USUAL_FOLDERS = ("images", "img", "imgs", "png", "videos")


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


def other_spellings(path: str) -> list[str]:
    """Where a missing file may be: with its accents stored the other way, or in a folder that such sets have."""
    forms = dict.fromkeys([path, normalize("NFC", path), normalize("NFD", path)])
    folders = ["", *(f"{folder}/" for folder in USUAL_FOLDERS if not os.path.isabs(path))]
    return [folder + form for folder in folders for form in forms][1:]


class Locator:
    """Touches the disk only for paths that an archive also has: the workers find out what is missing."""

    def __init__(self, root: Path) -> None:
        self.root, self.archives = root, Archives(root)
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
