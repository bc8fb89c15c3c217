"""A row of any supported layout as a `Sample` whose media are not yet measured."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vlm_merger.data import limits
from vlm_merger.data.reading.answers import answer_of, text_of
from vlm_merger.data.reading.json_rows import require_shallow
from vlm_merger.data.reading.keys import MEDIA_FILE, Fields, Reading, is_exported_row
from vlm_merger.data.reading.layouts import messages_of
from vlm_merger.data.reading.media_entries import as_list, listed_media, media_of, time_videos
from vlm_merger.data.sample import BadRow, Box, Kind, Media, Role, Sample, Turn

SPEAKERS: dict[str, Role] = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
PART_KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
# The line break beside a tag only sets it off; a chat template puts none there.
TAG = re.compile(r"(?:\r?\n)?<(image|video|audio|image \d{1,3}|img>[^<>]+</img)>(?:\r?\n)?")
NUMBERED = re.compile(r"image_(\d{1,3})")  # MMMU's columns
REF, BOX = "<ref-object>", "<bbox>"  # ms-swift's, which are filled from a row's `objects`
BOX_SCALE = 1000  # every family's boxes run from 0 to this along each side
BOX_UNITS = {"real": None, "norm1": 1, "norm1000": 1000}
BOX_SLACK = 0.02  # of a side, by which a drawn box may leave its picture


@dataclass
class ParsedRow:
    sample: Sample
    untagged: bool  # whether some media had no tags, and were put first
    notes: dict[str, Any]  # what to report of the row, each with an example
    source: str | None = None  # this and `split` only in a row of `data export`
    split: str | None = None


@dataclass
class Slot:
    """Where a media item goes. A typed part may bring its own, or the `index` of one in the row's list."""

    kind: Kind
    media: Media | None = None
    index: Any = None


def read_row(content: Any, reading: Reading) -> ParsedRow:
    if isinstance(content, BadRow):
        raise content
    require_shallow(content)
    if not isinstance(content, dict):
        raise BadRow("not an object", f"found {type(content).__name__}")
    if is_exported_row(content) and "ignore" in content:
        reading = replace(reading, ignore=[*reading.ignore, "ignore", *map(str, as_list(content["ignore"]))])
    row = Fields(content, reading)
    if row.take("audios", "audio"):
        raise BadRow("audio is not supported")
    messages = messages_of(row)
    if messages and messages[-1][1] is None and role_of(messages[-1][0]) == "assistant":
        messages[-1] = "assistant", "", messages[-1][2]
    turns = [turn_of(role_of(role), content, loss, row) for role, content, loss in messages]
    speakers = [turn.role for turn in turns if turn.role != "system"]
    if speakers[:1] == ["assistant"]:
        raise BadRow("begins with the assistant")
    if reading.unanswered and speakers[-1:] == ["user"]:
        turns.append(Turn("assistant", [], True))
    elif "assistant" not in speakers:
        raise BadRow("nothing to supervise", "there is no answer; see --unanswered")

    media, untagged = place_media(turns, row)
    videos = [item for item in media if item.kind == "video"]
    if videos:
        time_videos(row, videos)
    boxes = take_objects(row, turns) if any("<" in (part or "") for turn in turns for part in turn.parts) else []
    source = source_of(row) if reading.any_source else None
    row.settle(media)
    parsed = ParsedRow(checked(Sample(turns, media, boxes or ()), reading.unanswered), untagged, row.notes)
    parsed.source = source
    if row.is_exported:
        parsed.source, parsed.split = source or source_of(row), row.get("split")
    return parsed


def source_of(row: Fields) -> str | None:
    source = row.take("source")
    if not isinstance(source, str | int) or not row.reading.keep_sources:
        return None
    return str(source).encode(errors="backslashreplace").decode()


def role_of(name: Any) -> Role:
    role = SPEAKERS.get(str(name).strip().lower())
    if role is None:
        raise BadRow("unsupported role", repr(name))
    return role


def turn_of(role: Role, content: Any, loss: bool, row: Fields) -> Turn:
    """Until `place_media`, its parts hold slots."""
    supervised = role == "assistant" and loss
    if type(content) is str and (role == "assistant" or "<" not in content):
        return Turn(role, [content] if content else [], supervised)
    if role == "assistant" and isinstance(content, list) and not any(isinstance(part, dict) for part in content):
        content = answer_of(content)
    if isinstance(content, Turn):
        return replace(content, supervised=supervised)
    return Turn(role, list(parts_of(role, content, row)), supervised)  # type: ignore[arg-type]


def slots_in(turns: list[Any]) -> list[Slot]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Slot)]


def place_media(turns: list[Turn], row: Fields) -> tuple[list[Media], bool]:
    """Turns the slots into None. Returns their media, and whether some had no tag."""
    slots = slots_in(turns)
    untagged = fill(slots, listed_media(row)) + place_numbered(slots, row) if row or slots else []
    if not slots and not untagged:
        return [], False
    next(turn for turn in turns if turn.role == "user").parts[:0] = untagged  # type: ignore[assignment]
    media = [slot.media for slot in slots_in(turns) if slot.media]
    for turn in turns:
        turn.parts = [part if isinstance(part, str) else None for part in turn.parts]
    return media, bool(untagged)


def place_numbered(slots: list[Slot], row: Fields) -> list[Slot]:
    """Slots for the columns image_1, image_2, ... that no <image 1> has taken."""
    for slot in slots:
        if isinstance(slot.index, str):
            row.pop(slot.index, None)
    keys = sorted((key for key in row if NUMBERED.fullmatch(key)), key=lambda key: int(key.removeprefix("image_")))
    return [Slot("image", media_of("image", value)) for value in map(row.take, keys) if value is not None]


def checked(sample: Sample, unanswered: bool) -> Sample:
    answers = sample.answers
    if not answers:
        raise BadRow("nothing to supervise", "every answer has its loss turned off")
    if not unanswered and sample.open_answers:
        raise BadRow("nothing to supervise", f"the answer in turn {sample.open_answers[0]} is empty; see --unanswered")
    if len(sample.media) > limits.MAX_MEDIA:
        raise BadRow("too many media", f"{len(sample.media):,}; the limit is {limits.MAX_MEDIA:,}")
    if sample.characters > limits.MAX_TEXT_CHARACTERS:
        raise BadRow("too much text", f"the limit is {limits.MAX_TEXT_CHARACTERS:,} characters")
    whole = answers[-1] + 1 == len(sample.turns)
    return sample if whole else replace(sample.first(answers[-1] + 1), boxes=sample.boxes)


def parts_of(role: Role, content: Any, row: Fields) -> Iterator[str | Slot]:
    parts = content if isinstance(content, list) else [content]
    if sum(not isinstance(part, dict) and not TAG.fullmatch(str(part)) for part in parts) > 1:
        raise BadRow("malformed turn", f"expected one text, found {content!r:.60}")
    for part in parts:
        if not isinstance(part, dict):
            yield from split_tags(role, text_of(part), row)
            continue
        fields = row.within(part)
        label = str(fields.take("type") or next(iter(fields), None)).strip().lower()
        if label == "text":
            yield from split_tags(role, text_of(fields.pop("text" if "text" in fields else "value", None)), row)
        elif label not in PART_KINDS:
            raise BadRow("unsupported content", f"a part of type {label!r}")
        elif role == "assistant":
            raise BadRow("unsupported content", "media in an answer")
        else:
            yield typed_slot(PART_KINDS[label], fields)


def typed_slot(kind: Kind, fields: Fields) -> Slot:
    keys = kind, f"{kind}_url", "url", "path", "value"
    if fields.keys().isdisjoint(keys):
        return Slot(kind, index=fields.pop("index") if type(fields.get("index")) is int else None)
    media = media_of(kind, fields.take(*keys))
    if kind == "video":
        time_videos(fields, [media])
    return Slot(kind, media)


def split_tags(role: Role, text: str, row: Fields) -> Iterator[str | Slot]:
    start = 0
    for tag in [] if role == "assistant" else TAG.finditer(text):
        slot = slot_of(tag[1], row)
        if slot:
            yield from filter(None, (text[start : tag.start()], slot))
            start = tag.end()
    if start < len(text):
        yield text[start:]


def tags_in(turns: list[Turn]) -> list[str]:
    """Those in their text that `read_row` would act on, as `--ignore` names them."""
    questions = [turn for turn in turns if turn.role != "assistant"]
    media_tags = [tag for tag in ("<image>", "<video>", "<audio>", "<img>") if count(questions, tag)]
    return media_tags + [tag for tag in (REF, BOX) if count(turns, tag)]


def slot_of(tag: str, row: Fields) -> Slot | None:
    """None for a tag that is only text."""
    if f"<{tag.partition('>')[0]}>" in row.reading.ignore:
        return None
    if tag in PART_KINDS:
        return Slot(PART_KINDS[tag])
    if tag == "audio":
        raise BadRow("audio is not supported", "--ignore '<audio>' keeps the tag as text")
    if tag.startswith("img>"):  # the first Qwen-VL's
        path = tag.removeprefix("img>").removesuffix("</img").strip()
        return Slot("image", media_of("image", path)) if MEDIA_FILE.search(path) or " " not in path else None
    key = tag.replace(" ", "_")
    if key in row:
        return Slot("image", media_of("image", row[key]), key)
    if any(map(NUMBERED.fullmatch, row)):
        raise BadRow("tags and media differ", f"there is no {key} for <{tag}>")
    return None


def fill(slots: list[Slot], listed: dict[Kind, list[Media]]) -> list[Slot]:
    """Deals the row's media to its empty slots. Returns slots for the media of a kind that has no tags."""
    empty = [slot for slot in slots if slot.media is None]
    if listed["video"] and not listed["image"] and all(slot.kind == "image" for slot in empty):
        for slot in empty:  # LLaVA-Video marks its videos with <image>
            slot.kind = "video"
    untagged = []
    for kind, media in listed.items():
        tags = [slot for slot in empty if slot.kind == kind]
        if not any(slot.kind == kind for slot in slots):
            untagged += [Slot(kind, item) for item in media]
        elif tags and len(tags) != len(media):
            raise BadRow("tags and media differ", f"{len(tags)} <{kind}> tags for {len(media)} {kind}s")
        elif not tags and len(media) not in (0, sum(slot.kind == kind for slot in slots)):
            raise BadRow("tags and media differ", f"the turns hold their own {kind}s, and {len(media)} more are listed")
        order = [place if slot.index is None else slot.index for place, slot in enumerate(tags)]
        if sorted(order) != list(range(len(tags))):
            raise BadRow("tags and media differ", f"the parts' indices {order} do not name each {kind} once")
        for slot, place in zip(tags, order, strict=True):
            slot.media = media[place]
    return untagged


def count(turns: list[Turn], tag: str) -> int:
    return sum(part.count(tag) for turn in turns for part in turn.parts if part)


def substitute(turns: list[Turn], tag: str, texts: Iterator[str]) -> None:
    for turn in turns:
        turn.parts = [part and re.sub(tag, lambda _: next(texts), part) for part in turn.parts]


def take_objects(row: Fields, turns: list[Turn]) -> list[Box]:
    """Fills in the names, and returns the boxes, which wait for their pictures' sizes."""
    tags = {tag: 0 if tag in row.reading.ignore else count(turns, tag) for tag in (REF, BOX)}
    if not any(tags.values()) or ("objects" not in row and count(turns, "</bbox>")):  # the latter is plain markup
        return []
    found = row.take("objects")
    objects = row.within(found if isinstance(found, dict) else {})
    names = (objects.take("ref") or []) if tags[REF] else []
    boxes = (objects.take("bbox") or []) if tags[BOX] else []
    for tag, values in ((REF, names), (BOX, boxes)):
        if not isinstance(values, list) or len(values) != tags[tag]:
            raise BadRow(
                "unfilled placeholder",
                f"objects must list one for each of the {tags[tag]} {tag} tags. --ignore '{tag}' keeps them as text",
            )
    if any(turn.references for turn in turns):
        raise BadRow("unfilled placeholder", "a row with placeholders takes one answer")
    if names:
        substitute(turns, REF, map(text_of, names))
    unit = str(objects.take("bbox_type") or "real")
    pictures = objects.take("image_id") or [0] * len(boxes)
    if unit not in BOX_UNITS or not isinstance(pictures, list) or len(pictures) != len(boxes):
        units = ", ".join(BOX_UNITS)
        raise BadRow("bad box", f"bbox_type must be one of {units}, and image_id must list one for each box")
    return [box_of(corners, picture, BOX_UNITS[unit]) for corners, picture in zip(boxes, pictures, strict=True)]


def box_of(corners: Any, picture: Any, unit: int | None) -> Box:
    if not isinstance(corners, list) or len(corners) not in (2, 4) or not set(map(type, corners)) <= {int, float}:
        raise BadRow("bad box", f"expected [x1, y1, x2, y2] or [x, y], found {corners!r:.60}")
    if len(corners) == 4 and (corners[0] > corners[2] or corners[1] > corners[3]):
        raise BadRow("bad box", f"{corners} ends before it begins. Is it [x, y, width, height]?")
    return Box(corners, picture, unit)


def fill_boxes(sample: Sample, pictures: list[Media]) -> None:
    """`pictures` are the row's as it lists them, measured."""

    def text(box: Box) -> str:
        if type(box.picture) is not int or not 0 <= box.picture < len(pictures):
            raise BadRow("bad box", f"it is in picture {box.picture!r:.20}, and the row has {len(pictures)}")
        picture = pictures[box.picture]
        if picture.page is not None:
            raise BadRow("bad box", "its file has several pages, and it does not say which it is on")
        scaled = []
        for value, side in zip(box.corners, [picture.width, picture.height] * 2, strict=False):
            if not -BOX_SLACK <= value / (box.unit or side) <= 1 + BOX_SLACK:
                raise BadRow("bad box", f"{box.corners} is outside its picture of {picture.width}×{picture.height}")
            scaled.append(round(BOX_SCALE * value / (box.unit or side)))
        return json.dumps([min(max(value, 0), BOX_SCALE) for value in scaled])

    substitute(sample.turns, BOX, map(text, sample.boxes))
