"""Documents as one stream of tokens on disk. Each source file is tokenised once, into a part of its own."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from unittest.mock import patch

import numpy as np
from transformers import PreTrainedTokenizerFast

from vlm_merger.language.recipe import LMConfig
from vlm_merger.language.texts import new_tokenizer, open_tokenizer, read_texts, text_files, vocabulary_fingerprint
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_file, atomic_folder, digest, read_json, read_versioned, write_json
from vlm_merger.support.locks import locked
from vlm_merger.support.terminal import log, progress_bar

FORMAT_VERSION = 1
TOKEN = np.dtype("<u4")
BATCH_CHARACTERS = 2**23


def corpus_folder(config: LMConfig) -> Path:
    """Runs on other text may share `prepared`."""
    home = Path(config.prepared).expanduser() if config.prepared else Path(config.out) / "tokens"
    return home / digest(config.data, config.column, config.tokenizer)[:12]


def prepare(config: LMConfig, most_bytes: int | None = None) -> None:
    """Tokenises the files that are new or have changed, unless they hold more than `most_bytes`."""
    folder = corpus_folder(config)
    files = text_files(config.data)
    with locked(folder, wait=True):
        parts = [(file, note_of(file, folder)) for file in files]
        missing = [(file, note) for file, note in parts if not is_current(file, note)]
        if most_bytes is not None and sum(file.stat().st_size for file, _ in missing if file) > most_bytes:
            raise UserError("The other ranks cannot wait while so much text is tokenised. Run `lm prepare` first.")
        if not (folder / "tokenizer").exists():
            texts = chain.from_iterable(read_texts(file, config.column) for file in files)
            tokenizer = open_tokenizer(config.tokenizer) if config.tokenizer else new_tokenizer(texts)
            with atomic_folder(folder / "tokenizer") as scratch:
                tokenizer.save_pretrained(scratch)
        if missing:
            log.print(f"Tokenising {len(missing):,} of {len(files):,} sources into {folder}.")
            tokenizer = open_tokenizer(folder / "tokenizer")
            with progress_bar() as progress, patch.dict(os.environ, TOKENIZERS_PARALLELISM="true"):
                for file, note in progress.track(missing, description="Tokenising"):
                    write_part(file, config.column, tokenizer, note)
        notes = [read_json(note) for _, note in parts]
        write_json(folder / "corpus.json", {"format_version": FORMAT_VERSION, "parts": notes})
    empty = [file for file, note in zip(files, notes, strict=True) if not note["tokens"]]
    if empty:
        log.print(f"Warning: {len(empty):,} of the files hold no text, {empty[0]} among them.")


def changed_at(file: Path | None) -> int | None:
    """It moves even where a copy has put the old modification time back."""
    return file.stat().st_ctime_ns if file else None


def note_of(file: Path | None, folder: Path) -> Path:
    """The JSON file that describes its part."""
    key = digest(file.resolve(), (file.stat().st_size, file.stat().st_mtime_ns)) if file else digest(None, None)
    return folder / f"{key}.json"


def is_current(file: Path | None, note: Path) -> bool:
    tokens = note.with_suffix(".bin")
    if not (note.exists() and tokens.exists()):
        return False
    part = read_json(note)
    unchanged = "changed_at" not in part or part["changed_at"] == changed_at(file)  # the first releases kept none
    return unchanged and tokens.stat().st_size == part["tokens"] * TOKEN.itemsize


def in_batches(texts: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, characters = [], 0
    for item in texts:
        batch.append(item)
        characters += len(item[0])
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def write_part(source: Path | None, column: str, tokenizer: PreTrainedTokenizerFast, note: Path) -> None:
    backend = tokenizer.backend_tokenizer
    backend.encode_special_tokens = True  # a document that spells one out is still only text
    path = note.with_suffix(".bin")
    content = hashlib.sha256()
    count = 0
    changed = changed_at(source)
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        for batch in in_batches(read_texts(source, column)):
            ids = []
            for encoded, (_, ends) in zip(backend.encode_batch_fast([text for text, _ in batch]), batch, strict=True):
                ids += encoded.ids
                if ends:
                    ids.append(tokenizer.eos_token_id)
            tokens = np.array(ids, TOKEN)
            file.write(tokens.data)
            content.update(tokens.data)
            count += len(tokens)
    write_json(note, {"file": path.name, "tokens": count, "content": content.hexdigest()[:24], "changed_at": changed})


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parts = read_versioned(folder / "corpus.json", FORMAT_VERSION)["parts"]
        self.starts = [0, *accumulate(part["tokens"] for part in self.parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return open_tokenizer(self.folder / "tokenizer")

    @property
    def vocabulary(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @property
    def fingerprint(self) -> str:
        return digest([part["content"] for part in self.parts], vocabulary_fingerprint(self.tokenizer))

    def read(self, start: int, count: int) -> list[int]:
        tokens: list[int] = []
        while len(tokens) < count:
            at, wanted = start + len(tokens), count - len(tokens)
            part = bisect_right(self.starts, at) - 1
            path = self.folder / self.parts[part]["file"]
            found = np.fromfile(path, TOKEN, wanted, offset=(at - self.starts[part]) * TOKEN.itemsize)
            if len(found) != min(wanted, self.starts[part + 1] - at):
                raise UserError(f"{path} has changed during the run. The same command mends it, and resumes.")
            tokens += found.tolist()
        return tokens
