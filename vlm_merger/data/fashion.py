"""Sheets of real, labelled pictures from Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence)."""

import gzip
import os
import random
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from vlm_merger.data.scenes import HEIGHT, WIDTH, Scene
from vlm_merger.errors import UserError

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
NAMES = ["top", "trousers", "sweater", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]  # by label
ITEMS, SIDE = 3, 56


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
    folder, part = Path(os.environ.get("FASHION_MNIST", DEBIAN_FOLDER)), "t10k" if held_out else "train"
    items = read_idx(folder / f"{part}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", header=8)
    picture, chosen, slot = (
        Image.new("RGB", (WIDTH, HEIGHT), "white"),
        rng.sample(range(len(items)), ITEMS),
        WIDTH // ITEMS,
    )
    for place, item in enumerate(chosen):
        enlarged = Image.fromarray(255 - items[item]).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        picture.paste(enlarged, (place * slot + rng.randint(0, slot - SIDE), rng.randint(0, HEIGHT - SIDE)))
    answer = " ".join(NAMES[labels[item]] for item in chosen)
    return Scene(answer, [("Items?", answer)], [picture])
