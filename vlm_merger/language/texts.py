"""Users' documents, and the tokenizer that reads them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from vlm_merger.data.reading.containers import PREFERENCE, find_files, read_rows
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import row_name
from vlm_merger.language.needles import essays, wording
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import digest

GENERATED = "generated"  # as a source, it names our filler prose
GENERATED_ESSAYS = 2000
KINDS = [*PREFERENCE[:-1], (".txt",), PREFERENCE[-1]]  # a table beside text files usually only lists them
PIECE = 2**20  # characters of a text file that are read at a time
NOT_UTF8 = re.compile(r"[\ud800-\udfff]")  # what "surrogateescape" makes of such bytes

# Of a new tokenizer.
END = "<|endoftext|>"
VOCABULARY = 4096
LEARNED_CHARACTERS = 2**24


def text_files(sources: Sequence[str]) -> list[Path | None]:
    """None stands for the generated prose."""
    found = ([(None, None)] if source == GENERATED else find_files(source, Path(), KINDS) for source in sources)
    return [file for files in found for file, _ in files]


def read_texts(file: Path | None, column: str) -> Iterator[tuple[str, bool]]:
    """Texts, each with whether it ends its document. A .txt file is one document, and so is a row of any other."""
    if file is None:
        yield from ((essay, True) for essay in essays(GENERATED_ESSAYS, "training"))
    elif file.suffix.lower() == ".txt":
        yield from read_plain(file)
    else:
        for number, (line, row) in enumerate(read_rows(file)):
            try:
                text = text_of(row, column)
            except BadRow as fault:
                raise UserError(f"{row_name(file, number, line)}: {fault}") from None
            if text.strip():
                yield text, True


def read_plain(file: Path) -> Iterator[tuple[str, bool]]:
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as opened:
        line = 1
        text = opened.read(PIECE) + opened.readline(PIECE)
        while text:
            fault = NOT_UTF8.search(text)
            if fault:
                line += text.count("\n", 0, fault.start())
                raise UserError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
            following = opened.read(PIECE) + opened.readline(PIECE)
            yield text, not following
            line += text.count("\n")
            text = following


def text_of(row: Any, column: str) -> str:
    if isinstance(row, BadRow):
        raise row
    if not isinstance(row, dict) or column not in row:
        has = ", ".join(map(str, row)) if isinstance(row, dict) else "no columns"
        raise BadRow(f"no {column!r}", f"it has {has}. Set column to the one that holds the text.")
    text = "" if row[column] is None else row[column]
    if not isinstance(text, str):
        raise BadRow(f"{column!r} is not text", repr(text))
    if NOT_UTF8.search(text):
        raise BadRow("this is not UTF-8 text")
    return text


def leading(texts: Iterable[tuple[str, bool]], characters: int) -> Iterator[str]:
    for text, _ in texts:
        yield text[:characters]
        characters -= len(text)
        if characters <= 0:
            return


def new_tokenizer(texts: Iterable[tuple[str, bool]]) -> PreTrainedTokenizerFast:
    """A small byte-level BPE, in which each digit is a token."""
    trained = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\p{N}"), "isolated"), words])
    trained.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=words.alphabet(), show_progress=False
    )
    trained.train_from_iterator(chain(leading(texts, LEARNED_CHARACTERS), wording()), trainer)
    return plain_tokenizer(trained, END)


def open_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    """tokenizer.json as it stands. AutoTokenizer would rebuild it, but alone knows the end token of older models."""
    name = os.path.expanduser(source)
    try:
        given = PreTrainedTokenizerFast.from_pretrained(name)
        end = given.eos_token or AutoTokenizer.from_pretrained(name, trust_remote_code=False).eos_token
    except (OSError, ValueError) as error:
        raise UserError(f"{source} is not a folder or a hub id with a tokenizer.json that can be read.") from error
    if end is None:
        raise UserError(f"The tokenizer of {source} names no eos_token, which must stand between the documents.")
    return plain_tokenizer(given.backend_tokenizer, end)


def vocabulary_fingerprint(tokenizer: PreTrainedTokenizerFast) -> str:
    return digest(sorted(tokenizer.get_vocab().items()))


def plain_tokenizer(backend: Tokenizer, end: str) -> PreTrainedTokenizerFast:
    """It adds no token of its own to a text, as in training."""
    backend.post_processor = None
    backend.no_truncation()
    backend.no_padding()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end, padding_side="left")
