"""Turns the SROIE receipts (ICDAR 2019, Huang et al.) into a prepared set. docs/results.md describes it.

python data_prep/sroie.py ROOT --out data/receipts
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations, zip_longest
from pathlib import Path
from statistics import mean
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from rapidfuzz.fuzz import ratio

from vlm_merger.data.mixture import Mixture, Source
from vlm_merger.data.prepare import prepare
from vlm_merger.data.report import render
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_folder, digest, read_json
from vlm_merger.support.terminal import log
from vlm_merger.support.terminal import out as terminal

BAND_ROWS, MARGIN = 5, 3  # printed rows; pixels
TRANSCRIBE = "Transcribe the text in this image."
FIELDS = {
    "company": "Which company issued this receipt?",
    "date": "What is the date on this receipt?",
    "address": "What is the address on this receipt?",
    "total": "What is the total on this receipt?",
}
ILLEGIBLE = "***"  # SROIE's label for such text
COMMON_WORDS = r"\b(SDN|BHD|S/B|THE|RESTORAN|RESTAURANT|KEDAI|PASARAYA|SYARIKAT|PERNIAGAAN)\b"


@dataclass(frozen=True)
class Box:
    top: int
    bottom: int
    left: int
    text: str

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


@dataclass(frozen=True)
class Receipt:
    picture: Path
    boxes: list[Box]
    fields: dict[str, str]


def read_boxes(file: Path) -> Iterator[Box]:
    """A line is four corners and then the text, whose commas are not quoted."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError as error:
        raise UserError(f"{file} is not UTF-8: {error}") from None
    if not any(map(str.strip, lines)):
        raise UserError(f"{file} is empty.")
    for number, line in enumerate(lines, start=1):
        if found := re.fullmatch(r"((?:\s*-?\d+\s*,){8})(.*)", line):
            corners = [int(value) for value in found[1].split(",")[:8]]
            yield Box(min(corners[1::2]), max(corners[1::2]), min(corners[::2]), found[2].strip())
        elif line.strip():
            raise UserError(f"{file}, line {number}: expected eight whole numbers and a text, with commas between.")


def read_receipts(root: Path) -> Iterator[Receipt]:
    if not (pictures := sorted((root / "img").glob("[!.]*.[jJ][pP][gG]"))):
        raise UserError(f"{root} has no img/N.jpg. It needs those, each with box/N.csv and key/N.json.")
    for picture in pictures:
        fields = read_json(key := root / "key" / f"{picture.stem}.json")
        if not isinstance(fields, dict) or not fields.get("company") or fields.keys() - FIELDS.keys():
            raise UserError(f"{key} must have a company, and no other keys than {', '.join(FIELDS)}.")
        if not all(isinstance(value, str) for value in fields.values()):
            raise UserError(f"{key}: every field must be text, as it is printed.")
        yield Receipt(picture, list(read_boxes(root / "box" / f"{picture.stem}.csv")), fields)


def printed_rows(boxes: list[Box]) -> list[list[Box]]:
    """A box joins a row if its middle lies within the row's mean extent."""
    rows: list[list[Box]] = []
    for box in sorted(boxes, key=lambda box: box.middle):
        if rows and box.middle < mean(other.bottom for other in rows[-1]):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [sorted(row, key=lambda box: box.left) for row in rows]


def bands(boxes: list[Box]) -> Iterator[tuple[int, int, str]]:
    """Each one's top, bottom and text. The rows are shared out evenly, so that the last band is no stub."""
    rows = printed_rows(boxes)
    for numbers in np.array_split(range(len(rows)), max(1, round(len(rows) / BAND_ROWS))) if rows else []:
        band = [box for number in numbers for box in rows[number]]
        text = "\n".join(" ".join(box.text for box in rows[number]) for number in numbers)
        yield min(box.top for box in band) - MARGIN, max(box.bottom for box in band) + MARGIN, text


def letters(text: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", re.sub(COMMON_WORDS, "", text.upper()))


def by_company(receipts: list[Receipt]) -> list[list[Receipt]]:
    """A company is spelled in several ways and has branches. In doubt, two names count as one."""
    keys = [(letters(r.fields["company"]), letters(r.fields.get("address", ""))) for r in receipts]
    group = {name: {name} for name, _ in keys}
    for (a, at), (b, bt) in combinations(set(keys), 2):
        if a[:5] == b[:5] or a in b or b in a or ratio(a, b) > 90 or (at and at == bt):
            merged = group[a] | group[b]
            group |= dict.fromkeys(merged, merged)
    companies: dict[str, list[Receipt]] = {}
    for (name, _), receipt in zip(keys, receipts, strict=True):
        companies.setdefault(min(group[name]), []).append(receipt)
    return list(companies.values())


def split(receipts: list[Receipt], share: float, seed: int, most: int | None) -> dict[str, list[Receipt]]:
    """`share` is of the companies. Under `most`, the receipts are taken from each company in turn."""
    companies = sorted(by_company(receipts), key=lambda company: digest(seed, company[0].picture.stem))
    held = max(1, round(share * len(companies)))
    if held >= len(companies):
        raise UserError(f"Holding out {held} of the {len(companies)} companies leaves none to train on.")
    sides = {"train": (companies[held:], 1 - share), "held_out": (companies[:held], share)}
    return {
        side: list(filter(None, chain(*zip_longest(*own))))[: most and max(1, round(most * part))]
        for side, (own, part) in sides.items()
    }


def row(picture: str, question: str, answer: str) -> str:
    return json.dumps({"image": picture, "question": question, "answer": [answer]}) + "\n"


def write_side(side: str, receipts: list[Receipt], folder: Path) -> None:
    rows: dict[str, list[str]] = {"bands": [], "fields": []}
    illegible = 0
    for receipt in receipts:
        (folder / (whole := f"media/{receipt.picture.name}")).write_bytes(receipt.picture.read_bytes())
        rows["fields"] += [row(whole, FIELDS[key], value) for key, value in receipt.fields.items() if value.strip()]
        with Image.open(receipt.picture) as picture:
            for number, (top, bottom, text) in enumerate(bands(receipt.boxes)):
                if top >= picture.height:
                    raise UserError(f"{receipt.picture} is {picture.height} pixels high, and has a box at {top}.")
                if any(box.text == ILLEGIBLE and top < box.middle < bottom for box in receipt.boxes):
                    illegible += 1
                    continue
                name = f"media/{receipt.picture.stem}-{number}.png"
                picture.crop((0, max(0, top), picture.width, min(bottom, picture.height))).save(folder / name)
                rows["bands"].append(row(name, TRANSCRIBE, text))
    for task, lines in rows.items():
        (folder / f"{task}-{side}.jsonl").write_text("".join(lines))
    log.print(f"{side}: {len(receipts):,} receipts. {illegible:,} bands with illegible text are left out.")


def main(
    root: Annotated[Path, typer.Argument(help="The folder with img/, box/ and key/.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    held_out: Annotated[float, typer.Option(min=0, max=1, help="The share of the companies.")] = 0.2,
    receipts: Annotated[
        int | None, typer.Option(min=2, help="Use only about this many, on both sides together.")
    ] = None,
    seed: int = 0,
    fields: Annotated[bool, typer.Option(help="Whether to ask for the four fields too.")] = True,
) -> None:
    """Bands of about five printed rows to transcribe, and the four fields, held out by company."""
    try:
        sides = split(list(read_receipts(root)), held_out, seed, receipts)
        with atomic_folder(out) as folder:
            (folder / "media").mkdir()
            for side, own in sides.items():
                write_side(side, own, folder)
        sources = [
            Source.model_validate({"path": str(out / f"{task}-{side}.jsonl"), "name": task, "split": side})
            for task in ["bands", "fields"][: 1 + fields]
            for side in sides
        ]
        terminal.print(render(prepare(Mixture(sources=sources, seed=seed, overlap="drop"), Path(), out)))
    except (UserError, OSError) as error:
        log.print(f"Error: {error}")
        raise typer.Exit(1) from None


if __name__ == "__main__":
    typer.run(main)
