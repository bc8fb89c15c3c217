"""Seeded synthetic sets, written and prepared."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
from PIL import Image

from vlm_merger.data.mixture import Mixture, Source
from vlm_merger.data.prepare import prepare
from vlm_merger.data.report import Report
from vlm_merger.data.synthetic import scenes
from vlm_merger.data.synthetic.scenes import FPS, Rounds, Scene, sheets
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_folder, read_json, write_json
from vlm_merger.support.terminal import log

KINDS: dict[str, Callable[[random.Random], Scene]] = {
    "words": scenes.words,
    "charts": scenes.charts,
    "pairs": scenes.pairs,
    "videos": scenes.videos,
    "numbers": scenes.numbers,
    "tables": scenes.tables,
    "bars": scenes.bars,
    "sheets": sheets,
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


def sources_of(folder: Path, name: str) -> list[Source]:
    train = Source(path=str(folder / "train.jsonl"), name=name)
    return [train, Source(path=str(folder / "held_out.jsonl"), name=name, split="held_out")]


def synthesise(
    kind: str, rows: int, out: Path, held_out: int | None = None, seed: int = 0, captions: bool = False
) -> Report:
    """Writes train.jsonl, held_out.jsonl and media/, and prepares them in the same folder. Returns the report.

    A training row asks all of its scene's questions; a held-out row asks one. With `captions`, a row asks
    only for a description, as the first stage's data does.
    """
    if kind not in KINDS:
        raise UserError(f"Unknown kind {kind!r}. Choose from {', '.join(KINDS)}.")
    with atomic_folder(out) as folder:
        (folder / "media").mkdir()
        for split, count in [("train", rows), ("held_out", held_out or max(1, rows // 10))]:
            with (folder / f"{split}.jsonl").open("w") as file:
                for number in range(count):
                    rng = random.Random(f"{kind} {seed} {split} {number}")
                    scene = sheets(rng, split == "held_out") if kind == "sheets" else KINDS[kind](rng)
                    asked = [("Describe.", scene.caption)] if captions else scene.rounds
                    rounds = rng.sample(asked, len(asked)) if split == "train" else [asked[number % len(asked)]]
                    file.write(write_row(scene, rounds, folder, f"{split}-{number}"))
    return prepare(Mixture(sources=sources_of(out, kind), shuffle=False, overlap="allow"), Path(), out)


def synthesise_mixture(
    out: Path, rows: dict[str, int], held_out: dict[str, int], seed: int = 0, captions: bool = False
) -> None:
    """Prepares several kinds as one set. Each kind is written once, beside `out`."""
    sources = []
    for kind, count in rows.items():
        folder = out.with_name(f"{out.name}-{kind}")
        wanted = [count, held_out[kind], seed, captions]
        if not folder.exists():
            write_json(folder.with_suffix(".json"), wanted)
            synthesise(kind, count, folder, held_out[kind], seed, captions)
        elif read_json(folder.with_suffix(".json")) != wanted:
            raise UserError(f"{folder} has other counts or another seed. Restore them, or choose another out.")
        sources += sources_of(folder, kind)
    report = prepare(Mixture(sources=sources, overlap="allow"), Path(), out)
    log.print(f"{report['train']:,} rows: " + ", ".join(f"{count:,} {kind}" for kind, count in rows.items()))
