"""Random models of the 4B recipe's proportions, mixed data, and timing."""

import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from vlm_merger.checkpoints.tiny import write_random_qwen3_vl
from vlm_merger.data.synthetic.scenes import WORDS
from vlm_merger.data.synthetic.sets import write_video
from vlm_merger.families.shapes import Shapes, TextShapes, VisionShapes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLI = [sys.executable, "-m", "vlm_merger"]


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def best_times(works: dict[Any, Callable[[], object]], repeats: int) -> dict[Any, float]:
    """The rivals take turns, so that a busy moment does not fall on one alone."""
    times: dict[Any, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            began = time.perf_counter()
            work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
    return {name: min(found) for name, found in times.items()}


def measured(*command: object, **variables: object) -> tuple[float, float]:
    """Seconds, and the peak memory in GB of the process and its children, with shared pages counted once."""
    environment = os.environ | {key: str(value) for key, value in variables.items()}
    with tempfile.TemporaryFile("w+") as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
                process.wait(0.25)
        if process.wait():
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-4000:]}")
        return time.perf_counter() - began, peak / 1e9


def scaled_4b(narrower: int, shallower: int) -> Shapes:
    """The ViT, the LM's layers and its head keep the shares of the work that they have at 4B."""
    vision, text = VisionShapes(), TextShapes()
    depth = vision.depth // shallower
    widths = "hidden_size", "intermediate_size"
    vision = replace(
        vision,
        depth=depth,
        deepstack_visual_indexes=[depth * quarter // 4 - 1 for quarter in (1, 2, 3)],
        **{key: getattr(vision, key) // narrower for key in (*widths, "num_heads", "out_hidden_size")},
    )
    text = replace(
        text,
        num_hidden_layers=text.num_hidden_layers // shallower,
        vocab_size=text.vocab_size // (narrower * shallower),
        **{key: getattr(text, key) // narrower for key in (*widths, "num_attention_heads", "num_key_value_heads")},
    )
    return Shapes(vision, text)


def write_stock(folder: Path, shapes: Shapes, dtype: torch.dtype) -> None:
    with DEVICE:
        write_random_qwen3_vl(folder, [" ".join(WORDS * 2)], asdict(shapes.vision), asdict(shapes.text), dtype=dtype)


def photo(rng: random.Random, width: int, height: int) -> Image.Image:
    coarse = np.random.RandomState(rng.getrandbits(32)).randint(0, 256, (height // 8, width // 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_mix(folder: Path, rows: int, scale: int = 1, only_images: bool = False) -> Path:
    """Images, image sets and videos at about 5:1:2, as in the paper's second stage, with short text.

    Sides are multiples of 96 pixels, so that 2×2 and 3×3 see exactly the same picture.
    """
    rng, lines = random.Random(0), []
    folder.mkdir(parents=True)
    for row in range(rows):
        kind = (
            "image" if only_images else ["image", "video", "image", "set", "image", "video", "image", "image"][row % 8]
        )
        width, height = (96 * scale * rng.randint(2, 6 if kind == "image" else 4) for _ in range(2))
        if kind == "video":
            files, base = [folder / f"{row}.mp4"], photo(rng, width, height)
            write_video(files[0], [base.rotate(turn) for turn in range(8 * scale * rng.randint(1, 4))], fps=4)
        else:
            files = [folder / f"{row}-{number}.jpg" for number in range(rng.randint(2, 4) if kind == "set" else 1)]
            for file in files:
                photo(rng, width, height).save(file)
        tag = "video" if kind == "video" else "image"
        question, answer = (" ".join(rng.choices(WORDS, k=rng.randint(4, most * scale))) for most in (12, 30))
        messages = [
            {"role": "user", "content": f"<{tag}>" * len(files) + question},
            {"role": "assistant", "content": answer},
        ]
        lines.append(json.dumps({"messages": messages, f"{tag}s": list(map(str, files))}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    measured(*CLI, "data", "prepare", folder / "rows.jsonl", "--out", folder)
    return folder


def table(rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(map(str, row.values())) for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
