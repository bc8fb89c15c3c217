"""Drawn pictures and videos, with questions whose answers can be read from them and from nowhere else."""

import gzip
import os
import random
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vlm_merger.model.errors import UserError

WIDTH, HEIGHT = 192, 96  # whole blocks at 2×2, 3×3 and 6×6
COLOURS = {
    "red": "#d62020", "green": "#18a038", "blue": "#2040e0", "orange": "#f58a00",
    "purple": "#8a20c0", "black": "#101010", "pink": "#ff6fb5", "brown": "#7a4718",
}  # fmt: skip
WORDS = ["cat", "dog", "sun", "tree", "fish", "book", "star", "moon", "bird", "ship", "milk", "road"]
FPS, SECONDS = 8, 2
DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
NAMES = ["top", "trousers", "sweater", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]  # by label
ITEMS, SIDE = 3, 56  # on a sheet, and their size in pixels

Rounds = list[tuple[str, str]]


@dataclass
class Scene:
    caption: str
    rounds: Rounds
    pictures: list[Image.Image]
    video: bool = False


def blank() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    return picture, ImageDraw.Draw(picture)


def write(draw: ImageDraw.ImageDraw, centre: tuple[float, float], text: str, fill: str, size: int = 40) -> None:
    draw.text(centre, text, fill=fill, font=ImageFont.load_default(size), anchor="mm")


def card(rng: random.Random, lines: list[str], colour: str) -> Image.Image:
    """Lines of text, centred but for a few pixels."""
    picture, draw = blank()
    for position, line in enumerate(lines):
        centre = WIDTH / 2 + rng.randint(-6, 6), HEIGHT * (position + 0.5) / len(lines) + rng.randint(-2, 2)
        write(draw, centre, line, COLOURS[colour])
    return picture


def words(rng: random.Random) -> Scene:
    colour = rng.choice(list(COLOURS))
    word = rng.choice(WORDS)
    number = str(rng.randint(100, 999))
    rounds = [("What colour?", colour), ("What word?", word), ("What number?", number)]
    return Scene(f"{colour} {word} {number}", rounds, [card(rng, [word, number], colour)])


def charts(rng: random.Random) -> Scene:
    bars = rng.randint(2, 5)
    colours = rng.sample(list(COLOURS), bars)
    heights = [88, *(rng.randint(14, 44) for _ in range(bars - 1))]
    picture, draw = blank()
    slot = (WIDTH - 12) / bars
    for place, colour, height in zip(rng.sample(range(bars), bars), colours, heights, strict=True):
        draw.rectangle((10 + place * slot, 92 - height, 2 + (place + 1) * slot, 92), fill=COLOURS[colour])
    draw.line([(4, 2), (4, 93), (WIDTH - 4, 93)], fill="grey")
    rounds = [("Which bar is tallest?", colours[0]), ("How many bars?", str(bars))]
    return Scene(f"{bars} bars, {colours[0]} tallest", rounds, [picture])


def two_cards(rng: random.Random, questions: tuple[str, str]) -> Scene:
    shown = rng.sample(WORDS, 2)
    cards = [card(rng, [word, str(rng.randint(100, 999))], rng.choice(list(COLOURS))) for word in shown]
    return Scene(", then ".join(shown), list(zip(questions, shown, strict=True)), cards)


def pairs(rng: random.Random) -> Scene:
    return two_cards(rng, ("What is the first word?", "What is the second word?"))


def videos(rng: random.Random) -> Scene:
    scene = two_cards(rng, ("Which word comes first?", "Which word comes last?"))
    return replace(scene, pictures=[card for card in scene.pictures for _ in range(FPS * SECONDS // 2)], video=True)


def numbers(rng: random.Random) -> Scene:
    """Two rows of two. They wander by a quarter of a patch, so that no block size has them on its grid."""
    shown = [str(rng.randint(10, 99)) for _ in range(4)]
    picture, draw = blank()
    for place, number in enumerate(shown):
        row, column = divmod(place, 2)
        centre = WIDTH * (column + 0.5) / 2 + rng.randint(-8, 8), HEIGHT * (row + 0.5) / 2 + rng.randint(-4, 4)
        write(draw, centre, number, "black")
    return Scene(" ".join(shown), [("Numbers?", " ".join(shown))], [picture])


def tables(rng: random.Random) -> Scene:
    """Five columns, whose cells straddle the blocks of every size."""
    rows = ["".join(rng.choices("0123456789", k=5)) for _ in range(2)]
    picture, draw = blank()
    width, height = 36, 40
    left, top = rng.randint(3, 8), rng.randint(4, 11)
    for row, digits in enumerate(rows):
        for column, digit in enumerate(digits):
            x, y = left + column * width, top + row * height
            draw.rectangle((x, y, x + width, y + height), outline="grey")
            write(draw, (x + width / 2, y + height / 2), digit, "black", size=32)
    return Scene(" / ".join(rows), list(zip(("Top row?", "Bottom row?"), rows, strict=True)), [picture])


def bars(rng: random.Random) -> Scene:
    """Five bars of 1 to 5 units, on grid lines."""
    heights = [rng.randint(1, 5) for _ in range(5)]
    picture, draw = blank()
    left, floor = rng.randint(6, 14), rng.randint(88, 93)
    for level in range(6):
        draw.line([(2, floor - 17 * level), (WIDTH - 3, floor - 17 * level)], fill="silver")
    for place, (height, colour) in enumerate(zip(heights, rng.sample(list(COLOURS), 5), strict=True)):
        draw.rectangle((left + 36 * place, floor - 17 * height, left + 36 * place + 26, floor), fill=COLOURS[colour])
    answer = "".join(map(str, heights))
    return Scene(answer, [("Heights?", answer)], [picture])


@cache
def read_idx(path: Path, header: int) -> np.ndarray:
    if not path.is_file():
        raise UserError(
            f"{path} does not exist. Run `apt-get install dataset-fashion-mnist`, or set FASHION_MNIST to a folder "
            "with the four files from github.com/zalandoresearch/fashion-mnist."
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def sheets(rng: random.Random, held_out: bool = False) -> Scene:
    """Held-out sheets draw from the test set, so that no item stands on both sides."""
    folder = Path(os.environ.get("FASHION_MNIST", DEBIAN_FOLDER))
    part = "t10k" if held_out else "train"
    items = read_idx(folder / f"{part}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", header=8)
    picture, _ = blank()
    chosen = rng.sample(range(len(items)), ITEMS)
    slot = WIDTH // ITEMS
    for place, item in enumerate(chosen):
        enlarged = Image.fromarray(255 - items[item]).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        picture.paste(enlarged, (place * slot + rng.randint(0, slot - SIDE), rng.randint(0, HEIGHT - SIDE)))
    answer = " ".join(NAMES[labels[item]] for item in chosen)
    return Scene(answer, [("Items?", answer)], [picture])
