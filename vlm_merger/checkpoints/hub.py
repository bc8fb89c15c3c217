"""Model folders, local or on the hub. Only safetensors weights are ever fetched or read."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open
from transformers.dynamic_module_utils import get_relative_import_files

from vlm_merger.checkpoints import custom, lora
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import digest, read_json
from vlm_merger.support.terminal import say_once

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.py", "tokenizer.model"]
DECIDING = ["tokenizer.json", "chat_template.jinja", "chat_template.json", custom.FILE_NAME, lora.JOINED_CONFIG]
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")  # with a revision or without
COMMIT = re.compile(r"[0-9a-f]{40}")
WAIT_SECONDS = 10  # for the hub's word on a model that is here already


def in_cache(repository: str, revision: str, patterns: list[str]) -> Path | None:
    """None unless those files are all here."""
    try:
        found = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, local_files_only=True
        )
    except FileNotFoundError:
        return None
    # Older releases of the client return a folder that has only some of the files.
    lacks_weights = "*.safetensors" in patterns and not any(Path(found).glob("*.safetensors"))
    return None if lacks_weights else Path(found)


@cache
def commit_of(repository: str, revision: str) -> str:
    """The hub is asked once in a process, and not for long if the model is here. A commit needs no asking."""
    if COMMIT.fullmatch(revision):
        return revision
    cached = in_cache(repository, revision, ["config.json"])
    if cached:
        try:
            if huggingface_hub.model_info(repository, revision=revision, timeout=WAIT_SECONDS).sha == cached.name:
                return cached.name
        except Exception:  # the hub client raises its HTTP library's errors too
            return cached.name
    # This also notes the branch's commit in the cache, for when there is no network.
    newest = huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=SMALL_FILES)
    return Path(newest).name


def pinned(source: str) -> str:
    """A hub id as ORG/NAME@COMMIT, which names the same files for good. A folder stays as it is."""
    if Path(source).expanduser().exists():
        return source
    if "://" in source:  # it is not repeated, since it may hold a key
        raise UserError("Only `ask` and `eval` take a server's URL. Give a model's folder, or its hub id.")
    if not HUB_ID.fullmatch(source):
        raise UserError(f"{source} does not exist. Give a model's folder, or its hub id.")
    repository, _, revision = source.partition("@")
    with blaming_hub(source):
        return f"{repository}@{commit_of(repository, revision or 'main')}"


@contextmanager
def blaming_hub(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        advice = f"For a machine with no network, run `vlm-merger fetch {source}` ahead."
        raise UserError(f"{source} does not exist here, and the hub does not serve it: {error} {advice}") from None


def download(source: str, patterns: list[str]) -> Path:
    repository, _, commit = pinned(source).partition("@")
    with blaming_hub(source):
        folder = in_cache(repository, commit, patterns)
        if not folder:
            folder = Path(huggingface_hub.snapshot_download(repository, revision=commit, allow_patterns=patterns))
    if Path(source).parent.is_dir():
        say_once(f"{source} is not in your folder {Path(source).parent}, so it is the hub's.")
    return folder


def fetch(source: str | Path, patterns: list[str]) -> Path:
    folder = Path(source).expanduser()
    if not folder.exists():
        folder = download(str(source), patterns)
    if (folder / lora.CONFIG).is_file():
        base = lora.base_named_by(folder)
        try:
            folder = lora.joined_folder(folder, fetch(base, patterns) if base else folder)
        except (UserError, RecursionError) as error:
            raise UserError(f"{source} is a LoRA adapter, and needs the base model that it names. {error}") from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{source} is not a model: it has no config.json.")
    return folder


def stored_type(source: str | Path) -> str:
    """Of a model on the hub, no weights are fetched."""
    config = read_json(fetch(source, SMALL_FILES) / "config.json")
    if not isinstance(config, dict):
        return "unknown"
    if config.get("quantization_config") or config.get("quantization"):
        raise UserError(f"{source} is quantised. Give the model that it was made from, in bfloat16 or float32.")
    return str(config.get("model_type", "unknown"))


def model_folder(source: str | Path, weights: bool = True) -> Path:
    if not weights:
        return fetch(source, SMALL_FILES)
    folder = fetch(source, [*SMALL_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        raise UserError(f"{source} has no safetensors weights. Pickled weights (.bin, .pt) are never loaded.")
    index = folder / "model.safetensors.index.json"
    if index.exists():
        for name in set(read_json(index)["weight_map"].values()):
            if not name.endswith(".safetensors") or not (folder / name).is_file():
                raise UserError(f"{index} names {name}, which is missing or is not a safetensors file.")
    return folder


def carry(files: Iterable[Path], folder: Path) -> None:
    """Copies these files of model/ into an export, with all that transformers will look for beside them."""
    for file in files:
        for needed in [file, *map(Path, get_relative_import_files(file))]:
            shutil.copyfile(needed, folder / needed.name)


def add_card(folder: Path, card: str) -> None:
    """Also opens the weights to whoever may read the card: safetensors makes them private to the user."""
    (folder / "README.md").write_text(card, encoding="utf-8")
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "README.md", file)


def weights_fingerprint(folder: Path, pattern: str = "*.safetensors") -> str:
    """Tells models apart in a moment, from every tensor's name, shape and first values."""
    samples = {}
    for file in folder.glob(pattern):
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    tensor = tensors.get_slice(name)
                    first = tensor[:1] if len(tensor.get_shape()) > 1 else tensors.get_tensor(name)
                    samples[name] = tensor.get_shape(), first.flatten()[:64].float().tolist()
        except SafetensorError as error:
            raise UserError(f"{file} is damaged or cut short: {error}") from None
    return hashlib.sha256(repr(sorted(samples.items())).encode()).hexdigest()[:24]


def settings_fingerprint(folder: Path) -> str:
    """Of what decides a model's answers beside its weights and its resolution."""
    config = read_json(folder / "config.json")
    config = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    files = [folder / name for name in DECIDING]
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
    return digest(json.dumps(config, sort_keys=True), hashes)
