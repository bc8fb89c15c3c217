"""Model folders, local or on the hub. Only safetensors weights are ever fetched or read."""

import hashlib
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from vlm_merger import moved
from vlm_merger.errors import UserError
from vlm_merger.files import read_json

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.py", "tokenizer.model"]


def fetch(source: str | Path, patterns: list[str]) -> Path:
    folder = Path(source).expanduser()
    if not folder.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) or folder.parent.exists():
            raise UserError(f"{source} does not exist. Give a model's folder, or its hub id.")
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(str(source), allow_patterns=patterns))
        except Exception as error:  # the hub client raises its HTTP library's errors too
            raise UserError(f"{source} is not a folder, and the hub does not serve it: {error}") from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{source} is not a model: it has no config.json.")
    return folder


def stored_type(source: str | Path) -> str:
    """Of a model on the hub, only config.json is fetched."""
    config = read_json(fetch(source, ["config.json"]) / "config.json")
    return str(config.get("model_type", "unknown")) if isinstance(config, dict) else "unknown"


def model_folder(source: str | Path, weights: bool = True) -> Path:
    folder = fetch(source, SMALL_FILES + ["*.safetensors"] * weights)
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(f"{source} has no safetensors weights. Pickled weights (.bin, .pt) are never loaded.")
    if weights and (index := folder / "model.safetensors.index.json").exists():
        for name in set(read_json(index)["weight_map"].values()):
            if not name.endswith(".safetensors") or not (folder / name).is_file():
                raise UserError(f"{index} names {name}, which is missing or is not a safetensors file.")
    return folder


def add_card(folder: Path, card: str) -> None:
    """Also opens the weights to whoever may read the card: safetensors makes them private to the user."""
    (folder / "README.md").write_text(card, encoding="utf-8")
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "README.md", file)


def weights_fingerprint(folder: Path, pattern: str = "*.safetensors") -> str:
    """Tells models apart in a moment, from every tensor's name, shape and first values."""
    marks = {}
    for file in folder.glob(pattern):
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    tensor = tensors.get_slice(name)
                    first = tensor[:1] if len(tensor.get_shape()) > 1 else tensors.get_tensor(name)
                    marks[name] = tensor.get_shape(), first.flatten()[:64].float().tolist()
        except SafetensorError as error:
            raise UserError(f"{file} is damaged or cut short: {error}") from None
    return hashlib.sha256(repr(sorted(marks.items())).encode()).hexdigest()[:24]


if not TYPE_CHECKING:
    __getattr__ = moved.names_of(__name__)
