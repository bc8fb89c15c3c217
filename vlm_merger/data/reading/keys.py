"""Accounts for a row's keys. Each is used, known to be harmless, reported, or a reason to reject the row."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from posixpath import basename
from typing import Any

from vlm_merger.data.sample import SPLITS, BadRow, Media
from vlm_merger.model.errors import UserError

# The keys that serve each role, the preferred one first.
ROLES = {
    "messages": ("messages", "conversations", "conversation", "texts"),
    "system": ("system", "system_prompt"),
    "question": ("question", "query", "prompt", "problem"),
    "hint": ("hint", "context"),
    "options": ("options", "choices"),
    "answer": ("answer", "response", "output", "completion", "answers", "label", "caption", "captions"),
    "image": (
        "images", "image", "imgs", "img", "image_path", "image_paths", "image_file", "image_url", "img_path",
        "imgname", "file_name", "file_names",
    ),
    "video": ("videos", "video", "video_path", "video_file", "video_url"),
    "start": ("video_start", "start_time"),
    "end": ("video_end", "end_time"),
    "fps": ("sample_fps", "fps"),
}  # fmt: skip
# In a path, or in a sheet's name.
OTHER_SPLITS = re.compile(r"(^|[/_.-])(test|val|valid|validation|dev|held_out)([/_.-]|$)")
HARMLESS = re.compile(r"(.*_)?(id|idx|uid|uuid)|index|(data_)?source|dataset|split|licen[sc]e|width|height")
# These describe a row, whatever else their names hold.
DESCRIBES = re.compile(r".*_(type|count|score|ratings?|min|max|width|height|size|version|length)|(num|n|has)_.*")
MEDIA_WORDS = {
    "image", "images", "img", "imgs", "imgname", "picture", "pictures", "photo", "photos", "video", "videos", "frames",
}  # fmt: skip
STEERING_WORDS = {
    "mask", "masks", "masked", "loss", "weight", "weights", "train", "trainable", "system", "reasoning", "thinking",
    "tool", "tools", "function", "functions", "audio", "audios",
}  # fmt: skip
TIME_WORDS = {"start", "end", "segment", "segments", "span", "timestamp", "timestamps", "fps"}
MEDIA_FILE = re.compile(
    r"\.(jpe?g|png|webp|bmp|gif|tiff?|hei[cf]|avif|mp4|mkv|webm|avi|mov|wav|mp3|flac)(\?\S*)?$", re.I
)
INLINE_PICTURE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]{40}")  # JPEG, PNG, GIF and WebP in base64
NAMES_MEDIA, STEERS = "name media", "change what is learned"  # what an unread key may do


class Located(dict[str, Any]):
    """A place that a container's reader found itself. A row's own JSON cannot forge one."""


@lru_cache(maxsize=4096)
def plain(key: object) -> str:
    """A spreadsheet's `Image Path` is image_path."""
    return "_".join(str(key).lower().split())


@dataclass
class Reading:
    """How the user wants rows to be read."""

    unanswered: bool = False  # admits open answers
    ignore: Sequence[str] = ()  # keys at any depth, and placeholders that are to stay text
    columns: Mapping[str, str] = field(default_factory=dict)  # by role, a key; for media, several with commas
    prompt: str | None = None  # for rows without a question
    keep_sources: bool = True  # whether a row of `data export` keeps the source that it states
    any_source: bool = False  # whether every other row does too, be it a text or a number
    files: Sequence[str] | None = None  # of a folder, those that become rows; None for all its pictures and videos

    def __post_init__(self) -> None:
        self.ignore = sorted(set(map(plain, self.ignore)))
        self.columns = {role_named(role): plain(key) for role, key in sorted(self.columns.items())}


def column_keys(keys: str) -> list[str]:
    """Of `--column image=front, back`, which `plain` has made front,_back."""
    return [key.strip("_") for key in keys.split(",")]


def lacking_column(role: str, key: str) -> str:
    """The subject of a note."""
    return f"there is no {key!r} for the {role}"


def is_exported_row(content: Mapping[Any, Any]) -> bool:
    """Whether it has the keys of `data export`. In other rows, a source, a split or references may mean anything."""
    return "split" in content and content["split"] in SPLITS and "messages" in content


def role_named(name: str) -> str:
    for role, keys in ROLES.items():
        if plain(name) in (role, *keys):
            return role
    raise UserError(f"A column's role is one of {', '.join(ROLES)}, and not {name!r}.")


class Fields(dict[str, Any]):
    """The keys of a row, a turn or a part that no reader has taken yet. Arrow's nulls are not among them."""

    def __init__(self, entry: Mapping[Any, Any], reading: Reading, row: "Fields | None" = None) -> None:
        self.reading = reading
        self.notes: dict[str, Any] = {} if row is None else row.notes  # what to report, each with an example
        self.inner: list[Fields] = [] if row is None else row.inner
        self.is_exported: bool = is_exported_row(entry) if row is None else row.is_exported
        for key, value in entry.items():
            name = plain(key)
            if value is not None and name not in reading.ignore:
                self[name if name not in self else f"{key} (again)"] = value
        if row is not None:
            self.inner.append(self)
        elif reading.columns:
            self.rename()

    def within(self, entry: Mapping[Any, Any]) -> "Fields":
        return Fields(entry, self.reading, self)

    def rename(self) -> None:
        """Gives the keys of `--column` their roles."""
        chosen = {}
        for role, keys in self.reading.columns.items():
            names = column_keys(keys) if role in ("image", "video") and "," in keys else [keys]
            values = [self.pop(name) for name in names if name in self]
            if values:
                chosen[role] = values[0] if len(values) == 1 else values
            else:
                self.notes[lacking_column(role, keys)] = list(self)
        for role, value in chosen.items():
            self.notes |= {f"the key {key!r} is not read": self.pop(key) for key in ROLES[role] if key in self}
            self[ROLES[role][0]] = value

    def take(self, *keys: str) -> Any:
        """The first that holds anything."""
        for key in keys:
            if key in self:
                value = self.pop(key)
                if not is_empty(value):
                    return value
        return None

    def settle(self, media: Sequence[Media]) -> None:
        """Accounts for what is left. `media` are those that were read."""
        for fields in (self, *self.inner):
            for key, value in fields.items():
                if is_empty(value):
                    continue
                risk = risk_of(key, value, media)
                if risk:
                    way_out = f"--column image={key} or --column video={key} reads it. " if risk == NAMES_MEDIA else ""
                    raise BadRow("unread key", f"{key!r} may {risk}. {way_out}--ignore {key} leaves it out")
                if not HARMLESS.fullmatch(key):
                    self.notes[f"the key {key!r} is not read"] = value


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in ([], {}, None) or value != value


@lru_cache(maxsize=4096)
def words_of(key: str) -> frozenset[str]:
    return frozenset() if DESCRIBES.fullmatch(key) else frozenset(re.findall("[a-z]+", key))


def risk_of(key: str, value: Any, media: Sequence[Media]) -> str | None:
    words = words_of(key)
    if not media and words & MEDIA_WORDS:
        return NAMES_MEDIA
    if HARMLESS.fullmatch(key):
        return None
    if not all(is_among(file, media) for file in files_in(value)):
        return NAMES_MEDIA
    if isinstance(value, dict):
        return next(filter(None, (risk_of(plain(k), v, media) for k, v in value.items() if not is_empty(v))), None)
    if words & STEERING_WORDS or (words & TIME_WORDS and any(item.kind == "video" for item in media)):
        return STEERS
    return None


def files_in(value: Any) -> Iterator[str | Located]:
    if isinstance(value, str):
        if MEDIA_FILE.search(value[-300:]) or value.startswith("data:image") or INLINE_PICTURE.match(value):
            yield value
    elif isinstance(value, Located):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from files_in(item)


def is_among(file: str | Located, media: Sequence[Media]) -> bool:
    """Tables often give a picture's former name or address beside the picture itself."""
    if not isinstance(file, str) or not MEDIA_FILE.search(file[-300:]):
        return False
    paths = [item.places[0].get("path") for item in media]
    return any(path is None or file.startswith("http") or basename(path) == basename(file) for path in paths)
