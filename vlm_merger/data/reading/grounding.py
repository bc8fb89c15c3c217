"""Fills ms-swift's <ref-object> and <bbox> from a row's `objects`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vlm_merger.data.reading.answers import is_numbers, text_of
from vlm_merger.data.reading.keys import Fields
from vlm_merger.data.sample import BadRow, Box, Media, Sample, Turn

REF, BOX = "<ref-object>", "<bbox>"
SCALE = 1000  # every family's boxes run from 0 to this along each side
UNITS = {"real": None, "norm1": 1, "norm1000": 1000}
SLACK = 0.02  # of a side, by which a drawn box may leave its picture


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
    names, boxes = (objects.take(key) or [] if tags[tag] else [] for key, tag in (("ref", REF), ("bbox", BOX)))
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
    unit, pictures = str(objects.take("bbox_type") or "real"), objects.take("image_id") or [0] * len(boxes)
    if unit not in UNITS or not isinstance(pictures, list) or len(pictures) != len(boxes):
        raise BadRow("bad box", f"bbox_type must be one of {', '.join(UNITS)}, and image_id must list one for each box")
    return [box_of(corners, picture, UNITS[unit]) for corners, picture in zip(boxes, pictures, strict=True)]


def box_of(corners: Any, picture: Any, unit: int | None) -> Box:
    if not (
        isinstance(corners, list)
        and len(corners) in (2, 4)
        and all(is_numbers([c]) and type(c) is not list for c in corners)
    ):
        raise BadRow("bad box", f"expected [x1, y1, x2, y2] or [x, y], found {corners!r:.60}")
    if len(corners) == 4 and (corners[0] > corners[2] or corners[1] > corners[3]):
        raise BadRow("bad box", f"{corners} ends before it begins. Is it [x, y, width, height]?")
    return Box(corners, picture, unit)


def fill_boxes(sample: Sample, pictures: list[Media]) -> None:
    """`pictures` are the row's as it lists them, measured."""

    def text(box: Box) -> str:
        if type(box.picture) is not int or not 0 <= box.picture < len(pictures):
            raise BadRow("bad box", f"it is in picture {box.picture!r:.20}, and the row has {len(pictures)}")
        if pictures[box.picture].page is not None:
            raise BadRow("bad box", "its file has several pages, and it does not say which it is on")
        sides = pictures[box.picture].width, pictures[box.picture].height
        if not all(-SLACK <= value / (box.unit or sides[n % 2]) <= 1 + SLACK for n, value in enumerate(box.corners)):
            raise BadRow("bad box", "{} is outside its picture of {}×{}".format(box.corners, *sides))
        scaled = (round(SCALE * value / (box.unit or sides[n % 2])) for n, value in enumerate(box.corners))
        return json.dumps([min(max(value, 0), SCALE) for value in scaled])

    substitute(sample.turns, BOX, map(text, sample.boxes))
