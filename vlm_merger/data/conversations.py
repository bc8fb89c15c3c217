"""A row of any supported layout, recognised by its keys, as a `Sample` whose media are not yet measured."""

import re
from collections.abc import Iterator
from typing import Any, cast

from vlm_merger.data import limits
from vlm_merger.data.sample import BadRow, Kind, Media, Place, Role, Sample, Turn

ROLES: dict[str, Role] = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
PART_KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
# The line break beside a tag only sets it off; a chat template puts none there.
TAG = re.compile(r"(?:\r?\n)?<(image|video)>(?:\r?\n)?")
STILLS_FPS = 2.0  # the rate of LLaVA-Video's frame folders, and qwen-vl-utils' default

Message = tuple[Any, Any, bool]  # role, content, and whether it may be supervised


class Slot:
    """Where a media item goes. A typed part may bring its own."""

    def __init__(self, kind: Kind, media: Media | None = None) -> None:
        self.kind, self.media = kind, media


def to_sample(row: Any, unanswered: bool = False) -> tuple[Sample, bool]:
    """The sample, and whether its media had no tags and were put first. `unanswered` admits open answers."""
    if not isinstance(row, dict):
        raise BadRow("not an object", f"found {type(row).__name__}")
    if row.get("audios") or row.get("audio"):
        raise BadRow("audio is not supported")
    messages = [(role_of(role), content, loss) for role, content, loss in messages_of(row, unanswered)]
    if messages and messages[-1][:2] == ("assistant", None):
        messages[-1] = "assistant", "", messages[-1][2]
    drafts = [(role, list(parts_of(role, content)), loss) for role, content, loss in messages]
    speakers = [role for role, _, _ in drafts if role != "system"]
    if speakers[:1] == ["assistant"]:
        raise BadRow("begins with the assistant")
    if unanswered and speakers[-1:] == ["user"]:
        drafts.append(("assistant", [], True))
    elif "assistant" not in speakers:
        raise BadRow("nothing to supervise", "there is no answer; see --unanswered")

    first_question = next(parts for role, parts, _ in drafts if role == "user")
    slots = [part for _, parts, _ in drafts for part in parts if isinstance(part, Slot)]
    untagged = fill(slots, listed_media(row))
    first_question[:0] = untagged

    turns = [
        Turn(role, [part if isinstance(part, str) else None for part in parts], role == "assistant" and loss)
        for role, parts, loss in drafts
    ]
    media = [part.media for _, parts, _ in drafts for part in parts if isinstance(part, Slot) and part.media]
    return checked(Sample(turns, media), unanswered), bool(untagged)


def checked(sample: Sample, unanswered: bool) -> Sample:
    if not sample.answers:
        raise BadRow("nothing to supervise", "every answer has its loss turned off")
    if sample.open_answers and not unanswered:
        raise BadRow("nothing to supervise", f"the answer in turn {sample.open_answers[0]} is empty")
    if len(sample.media) > limits.MAX_MEDIA:
        raise BadRow("too many media", f"{len(sample.media):,}; the limit is {limits.MAX_MEDIA:,}")
    if sample.characters > limits.MAX_TEXT_CHARACTERS:
        raise BadRow("too much text", f"the limit is {limits.MAX_TEXT_CHARACTERS:,} characters")
    return sample.first(sample.answers[-1] + 1)


def messages_of(row: dict[str, Any], unanswered: bool) -> list[Message]:
    system: list[Message] = [("system", row["system"], False)] if row.get("system") else []
    for key in ("messages", "conversations", "conversation"):
        if row.get(key) is not None:
            messages = turns_of(row[key], key)
            return messages if messages and messages[0][0] == "system" else system + messages
    if row.get("texts") is not None:
        return system + turns_of(row["texts"], "texts")
    if row.get("completion") is not None or (unanswered and row.get("prompt")):
        prompt, completion = row.get("prompt"), row.get("completion")
        asked = turns_of(prompt, "prompt") if isinstance(prompt, list) else [("user", prompt, False)]
        answered = turns_of(completion, "completion") if isinstance(completion, list) else [("gpt", completion, True)]
        return system + [(role, content, False) for role, content, _ in asked] + answered

    if "query" in row:
        last = [row["query"], row.get("response")]
    elif "instruction" in row:
        last = ["\n".join(text_of(row[key]) for key in ("instruction", "input") if row.get(key)), row.get("output")]
    else:
        raise BadRow("unknown layout", f"no conversation among the keys {', '.join(map(str, row))}")
    rounds = [*as_list(row.get("history")), last]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise BadRow("malformed turn", "history must list [question, answer] pairs")
    return system + [message for asked, said in rounds for message in (("user", asked, False), ("gpt", said, True))]


def turns_of(turns: Any, key: str) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow("malformed turn", f"{key} must be a list of objects")
    messages: list[Message] = []
    for turn in turns:
        if turn.get("tool_calls"):
            raise BadRow("tool calls are not supported")
        if "assistant" in turn:  # a whole round
            messages += [("user", turn.get("user", turn.get("human")), False), ("gpt", turn["assistant"], True)]
        else:
            muted = turn.get("loss") in (False, "false") or turn.get("loss_weight") == 0
            messages.append((turn.get("role") or turn.get("from"), first_set(turn, "content", "value"), not muted))
    return messages


def role_of(name: Any) -> Role:
    if (role := ROLES.get(str(name).strip().lower())) is None:
        raise BadRow("unsupported role", repr(name))
    return role


def parts_of(role: Role, content: Any) -> Iterator[str | Slot]:
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            yield from split_tags(role, text_of(part))
        elif (label := str(part.get("type") or next(iter(part), None)).strip().lower()) == "text":
            yield from split_tags(role, text_of(first_set(part, "text", "value")))
        elif label not in PART_KINDS:
            raise BadRow("unsupported content", f"a part of type {label!r}")
        elif role == "assistant":
            raise BadRow("unsupported content", "media in an answer")
        elif part.get("video_start") or part.get("video_end"):
            raise BadRow("unsupported content", "video_start and video_end; cut the clip first")
        else:
            kind = PART_KINDS[label]
            payload = first_set(part, kind, f"{kind}_url", "url", "path", "value")
            yield Slot(kind, None if payload is None else media_of(kind, payload, part.get("sample_fps")))


def split_tags(role: Role, text: str) -> Iterator[str | Slot]:
    pieces = [text] if role == "assistant" else TAG.split(text)
    for position, piece in enumerate(pieces):
        if position % 2:
            yield Slot(PART_KINDS[piece])
        elif piece:
            yield piece


def text_of(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRow("malformed turn", f"expected text, found {value!r:.60}")
    return str(value)


def listed_media(row: dict[str, Any]) -> dict[Kind, list[Media]]:
    images = as_list(row.get("images") or row.get("image"))
    videos = as_list(row.get("videos") or row.get("video"))
    if len(videos) > 1 and all(re.search(r"\.(jpe?g|png|webp|bmp)$", str(name), re.I) for name in videos):
        videos = [videos] if isinstance(videos[0], str) else videos  # one video's frames, without the outer list
    return {"image": [media_of("image", item) for item in images], "video": [media_of("video", v) for v in videos]}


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
        for slot, item in zip(tags, media, strict=False):
            slot.media = item
    return untagged


def media_of(kind: Kind, value: Any, fps: Any = None) -> Media:
    if kind == "video" and isinstance(value, list):
        if not 0 < len(value) <= limits.MAX_STILLS:
            raise BadRow("bad frame list", f"{len(value):,} frames; expected 1 to {limits.MAX_STILLS:,}")
        rate = float(fps) if isinstance(fps, int | float) and fps > 0 else STILLS_FPS
        return Media(kind, [place_of(frame) for frame in value], stills=True, frames=len(value), fps=rate)
    return Media(kind, [place_of(value)])


class Located(dict[str, Any]):
    """A place that a container's reader found itself. A row's own JSON cannot forge one."""


def place_of(value: Any) -> Place:
    if isinstance(value, Located):
        return cast(Place, dict(value))
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), str) and value["bytes"]:
            return {"base64": value["bytes"]}
        return place_of(value.get("bytes") or value.get("path") or value.get("url"))
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadRow("bad media entry", f"expected a path, found {value!r:.60}")
    if value.startswith(("http://", "https://")):
        return {"url": value}
    if value.startswith("data:"):
        return {"base64": value.partition(",")[2]}
    return {"path": value.removeprefix("file://")}


def first_set(entry: dict[str, Any], *keys: str) -> Any:
    """Arrow gives every entry every key, with null for those that it lacks."""
    return next((entry[key] for key in keys if entry.get(key) is not None), None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
