"""A row of any supported layout as a `Sample` whose media are not yet measured."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlm_merger.data import limits
from vlm_merger.data.reading.answers import Right, answer_of, text_of
from vlm_merger.data.reading.grounding import take_objects
from vlm_merger.data.reading.keys import MEDIA_FILE, Fields, Reading
from vlm_merger.data.reading.layouts import messages_of
from vlm_merger.data.reading.media_entries import listed_media, media_of, time_videos
from vlm_merger.data.sample import BadRow, Kind, Media, Role, Sample, Turn

ROLES: dict[str, Role] = {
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


class Slot:
    """Where a media item goes. A typed part may bring its own, or the `index` of one in the row's list."""

    def __init__(self, kind: Kind, media: Media | None = None, index: Any = None) -> None:
        self.kind, self.media, self.index = kind, media, index


def to_sample(row: Any, unanswered: bool = False) -> tuple[Sample, bool]:
    """The sample, and whether its media had no tags and were put first. `unanswered` admits open answers."""
    return read_row(row, Reading(unanswered))[:2]


def read_row(content: Any, reading: Reading) -> tuple[Sample, bool, dict[str, Any]]:
    """As `to_sample`, and what there is to report of the row."""
    if not isinstance(content, dict):
        raise BadRow("not an object", f"found {type(content).__name__}")
    row = Fields(content, reading)
    if row.take("audios", "audio"):
        raise BadRow("audio is not supported")
    messages = messages_of(row, reading.unanswered)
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
    if videos := [item for item in media if item.kind == "video"]:
        time_videos(row, videos)
    boxes = take_objects(row, turns) if any("<" in (part or "") for turn in turns for part in turn.parts) else []
    row.settle(media)
    return checked(Sample(turns, media, boxes or ()), reading.unanswered), untagged, row.notes


def turn_of(role: Role, content: Any, loss: bool, row: Fields) -> Turn:
    """Until `place_media`, its parts hold slots."""
    supervised = role == "assistant" and loss
    if type(content) is str and (role == "assistant" or "<" not in content):
        return Turn(role, [content] if content else [], supervised)
    if role == "assistant" and isinstance(content, list) and not any(isinstance(part, dict) for part in content):
        content = answer_of(content)
    if isinstance(content, Right):
        return Turn(role, [content.text], supervised, content.references)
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
    keys = sorted((key for key in row if NUMBERED.fullmatch(key)), key=lambda key: int(key[6:]))
    return [Slot("image", media_of("image", value)) for key in keys if (value := row.take(key)) is not None]


def checked(sample: Sample, unanswered: bool) -> Sample:
    if not (answers := sample.answers):
        raise BadRow("nothing to supervise", "every answer has its loss turned off")
    if not unanswered and sample.open_answers:
        raise BadRow("nothing to supervise", f"the answer in turn {sample.open_answers[0]} is empty")
    if len(sample.media) > limits.MAX_MEDIA:
        raise BadRow("too many media", f"{len(sample.media):,}; the limit is {limits.MAX_MEDIA:,}")
    if sample.characters > limits.MAX_TEXT_CHARACTERS:
        raise BadRow("too much text", f"the limit is {limits.MAX_TEXT_CHARACTERS:,} characters")
    whole = answers[-1] + 1 == len(sample.turns)
    return sample if whole else replace(sample.first(answers[-1] + 1), boxes=sample.boxes)


def role_of(name: Any) -> Role:
    if (role := ROLES.get(str(name).strip().lower())) is None:
        raise BadRow("unsupported role", repr(name))
    return role


def parts_of(role: Role, content: Any, row: Fields | None = None) -> Iterator[str | Slot]:
    row, parts = Fields.of(row), content if isinstance(content, list) else [content]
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
        elif fields.keys().isdisjoint(payload_keys(kind := PART_KINDS[label])):
            yield Slot(kind, index=fields.pop("index") if type(fields.get("index")) is int else None)
        else:
            media = media_of(kind, fields.take(*payload_keys(kind)))
            if kind == "video":
                time_videos(fields, [media])
            yield Slot(kind, media)


def payload_keys(kind: Kind) -> tuple[str, ...]:
    return kind, f"{kind}_url", "url", "path", "value"


def split_tags(role: Role, text: str, row: Fields | None = None) -> Iterator[str | Slot]:
    start = 0
    for tag in [] if role == "assistant" else TAG.finditer(text):
        if slot := slot_of(tag[1], Fields.of(row)):
            yield from filter(None, (text[start : tag.start()], slot))
            start = tag.end()
    if start < len(text):
        yield text[start:]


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
    if (key := tag.replace(" ", "_")) in row:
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


def first_set(entry: dict[str, Any], *keys: str) -> Any:
    """Arrow gives every entry every key, with null for those that it lacks."""
    return next((entry[key] for key in keys if entry.get(key) is not None), None)
