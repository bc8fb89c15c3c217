"""Seeded synthetic sets whose answers can be read from the media and from nowhere else."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageDraw, ImageFont

from vlm_merger.data.mixture import Mixture, Source
from vlm_merger.data.prepare import prepare
from vlm_merger.files import atomic_folder

WIDTH, HEIGHT = 192, 96  # whole blocks at 2×2, 3×3 and 6×6
COLOURS = {
    "red": "#d62020", "green": "#18a038", "blue": "#2040e0", "orange": "#f58a00",
    "purple": "#8a20c0", "black": "#101010", "pink": "#ff6fb5", "brown": "#7a4718",
}  # fmt: skip
WORDS = ["cat", "dog", "sun", "tree", "fish", "book", "star", "moon", "bird", "ship", "milk", "road"]
FPS, SECONDS = 8, 2

Rounds = list[tuple[str, str]]


@dataclass
class Scene:
    caption: str
    rounds: Rounds
    pictures: list[Image.Image]
    video: bool = False


def font(size: int) -> Any:
    return ImageFont.load_default(size)


def card(rng: random.Random, lines: list[str], colour: str) -> Image.Image:
    """Lines of text, centred but for a few pixels."""
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    for position, line in enumerate(lines):
        centre = WIDTH / 2 + rng.randint(-6, 6), HEIGHT * (position + 0.5) / len(lines) + rng.randint(-2, 2)
        ImageDraw.Draw(picture).text(centre, line, fill=COLOURS[colour], font=font(40), anchor="mm")
    return picture


def words(rng: random.Random) -> Scene:
    colour, word, number = rng.choice(list(COLOURS)), rng.choice(WORDS), str(rng.randint(100, 999))
    rounds = [("What colour?", colour), ("What word?", word), ("What number?", number)]
    return Scene(f"{colour} {word} {number}", rounds, [card(rng, [word, number], colour)])


def charts(rng: random.Random) -> Scene:
    bars = rng.randint(2, 5)
    colours = rng.sample(list(COLOURS), bars)
    heights = [88, *(rng.randint(14, 44) for _ in range(bars - 1))]
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, slot = ImageDraw.Draw(picture), (WIDTH - 12) / bars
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


KINDS: dict[str, Callable[[random.Random], Scene]] = {
    "words": words,
    "charts": charts,
    "pairs": pairs,
    "videos": videos,
}


def write_video(path: Path, frames: list[Image.Image], fps: int = FPS) -> None:
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", rate=fps, options={"crf": "18", "threads": "1"})
        stream.width, stream.height = frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def write_row(scene: Scene, rounds: Rounds, folder: Path, name: str) -> str:
    """Saves the media, and returns the row in ms-swift's layout."""
    if scene.video:
        tag, files = "video", [f"media/{name}.mp4"]
        write_video(folder / files[0], scene.pictures)
    else:
        tag, files = "image", [f"media/{name}-{number}.png" for number in range(len(scene.pictures))]
        for picture, file in zip(scene.pictures, files, strict=True):
            picture.save(folder / file, compress_level=1)
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text} for pair in rounds for role, text in zip(roles, pair, strict=True)]
    messages[0]["content"] = f"<{tag}>" * len(files) + messages[0]["content"]
    return json.dumps({"messages": messages, f"{tag}s": files}) + "\n"


def sources_of(folder: Path, name: str, **amount: Any) -> list[Source]:
    train = Source(path=str(folder / "train.jsonl"), name=name, **amount)
    return [train, Source(path=str(folder / "held_out.jsonl"), name=name, split="held_out")]


def synthesise(
    kind: str, rows: int, out: Path, held_out: int | None = None, seed: int = 0, captions: bool = False
) -> dict[str, Any]:
    """Writes train.jsonl, held_out.jsonl and media/, and prepares them in the same folder. Returns the report.

    A training row asks all of its scene's questions; a held-out row asks one. With `captions`, a row asks
    only for a description, as the first stage's data does.
    """
    if kind not in KINDS:
        raise ValueError(f"Unknown kind {kind!r}. Choose from {', '.join(KINDS)}.")
    with atomic_folder(out) as folder:
        (folder / "media").mkdir()
        for split, count in [("train", rows), ("held_out", held_out or max(1, rows // 10))]:
            with (folder / f"{split}.jsonl").open("w") as file:
                for number in range(count):
                    rng = random.Random(f"{kind} {seed} {split} {number}")
                    scene = KINDS[kind](rng)
                    asked = [("Describe.", scene.caption)] if captions else scene.rounds
                    rounds = rng.sample(asked, len(asked)) if split == "train" else [asked[number % len(asked)]]
                    file.write(write_row(scene, rounds, folder, f"{split}-{number}"))
    return prepare(Mixture(sources=sources_of(out, kind), shuffle=False), Path(), out)
