"""One question about every picture and video of a folder, as a JSONL or CSV file."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from vlm_merger.data.media_files import Roots
from vlm_merger.data.reading.folders import media_kind, media_names
from vlm_merger.data.reading.media_entries import natural_order
from vlm_merger.data.sample import BadRow
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.chat import with_system
from vlm_merger.evaluation.questions import Outcome, Question
from vlm_merger.evaluation.server import CHECKED_ANSWERS, Server
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import (
    atomic_file,
    candidates,
    csv_bytes,
    digest,
    read_versioned,
    remember,
    stamp,
    write_json,
)
from vlm_merger.support.ownership import claimed_file
from vlm_merger.support.reuse import Kept, kept_beside, key_of, set_aside
from vlm_merger.support.terminal import log

FORMAT_VERSION = 2  # of the record beside the file
COLUMNS = "file", "answer", "cut", "error"


class FileAnswer(TypedDict):
    file: str  # below the folder
    answer: str | None
    cut: bool  # by the length limit
    error: NotRequired[str]  # why there is no answer


class ForEach(NamedTuple):
    text: str
    system: str | None
    limit: int  # of an answer, in tokens

    def about(self, file: Path) -> Question:
        images, videos = ([file], []) if media_kind(file) == "image" else ([], [file])
        sample = question_about(self.text, images, videos)
        return Question(with_system(sample, self.system), Roots(), self.limit)


def as_jsonl(rows: Iterable[FileAnswer]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(errors="backslashreplace")


def as_csv(rows: Iterable[FileAnswer]) -> bytes:
    return csv_bytes([COLUMNS, *(list(map(row.get, COLUMNS)) for row in rows)])


Render = Callable[[Iterable[FileAnswer]], bytes]
FORMATS: dict[str, Render] = {".jsonl": as_jsonl, ".csv": as_csv}


def files_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    names = media_names(folder)
    if not names:
        raise UserError(f"{folder} has no pictures or videos.")
    return names


def answer_files(
    answerer: Answerer | Server,
    folder: Path,
    names: Sequence[str],
    asked: ForEach,
    batch_size: int,
    kept: Kept | None = None,
) -> dict[str, Outcome]:
    """By name. Each file that gets no answer is named."""
    questions, outcomes = {}, {}
    for name in names:
        try:
            questions[name] = asked.about(folder.absolute() / name)
        except BadRow as fault:
            outcomes[name] = Outcome(fault=fault)
    outcomes.update(zip(questions, ask_all(answerer, list(questions.values()), batch_size, kept=kept), strict=True))
    for name in names:
        if outcomes[name].fault:
            log.print(f"No answer for {name}: {outcomes[name].fault}")
    return {name: outcomes[name] for name in names}


def row_of(name: str, outcome: Outcome) -> FileAnswer:
    if outcome.fault:
        return FileAnswer(file=name, answer=None, cut=False, error=str(outcome.fault))
    return FileAnswer(file=name, answer=outcome.text, cut=outcome.cut)


@dataclass
class Line:
    """An answer, with the file that it is about as that was then."""

    row: FileAnswer
    stamp: Sequence[int] | None = None  # while that stays, the file need not be read
    content: str | None = None
    tokens: int = 0

    @classmethod
    def of(cls, row: FileAnswer, folder: Path, tokens: int = 0) -> "Line":
        if "error" in row:
            return cls(row)
        file = folder / row["file"]
        return cls(row, stamp(file), key_of(file), tokens)

    def is_about(self, file: Path) -> bool:
        now = stamp(file)
        if not self.stamp or not now:
            return False
        return tuple(self.stamp) == now or self.content == key_of(file)


def lines_in(record: dict[str, Any], folder: Path) -> dict[str, Line]:
    if record["format_version"] == FORMAT_VERSION:
        return {line["row"]["file"]: Line(**line) for line in record["rows"]}
    # Format 1 knew a file by its name, size and time, and also kept the rows that had left the answers.
    lines = {}
    for key, row in record["rows"].items():
        file = folder / row["file"]
        now = stamp(file)
        if now and key == digest(row["file"], now[:2]):
            lines[row["file"]] = Line.of(row, folder)
    return lines


def format_1_key(answerer: Answerer | Server, asked: ForEach, folder: Path) -> str | None:
    if isinstance(answerer, Server):
        return None
    source, pixels = answerer.source, answerer.preprocessing.pixels
    caps = ", ".join(f"{key}={value!r}" for key, value in pixels.resolution.stored().items())
    described = f"Pixels(resolution=Resolution({caps}), mean={pixels.mean}, std={pixels.std})"
    weights = source.whole_fingerprint, source.settings_fingerprint, answerer.lazy.dtype
    return digest(digest(weights, described, answerer.encoder.size_of), asked, folder.resolve())


def is_unedited(content: bytes, record: dict[str, Any], render: Render) -> bool:
    if record["format_version"] == 1:
        lines = content.splitlines()
        known = render(record["rows"].values()).splitlines()
        return set(lines) <= set(known)
    whole = render(line["row"] for line in record["rows"])
    lost_its_end = whole.startswith(content) and not content.endswith(b"\n")
    return content == whole or lost_its_end or key_of(content) == record["replaced"]


def require_same_folder(folder: Path, record: dict[str, Any], out: Path) -> None:
    if "folder" not in record:
        return
    places = [place.resolve() for place in candidates(record["folder"], out.parent)]
    if folder.resolve() not in places:
        raise UserError(f"{out} has answers about another folder, {places[0]}. Choose another name.")


def require_same_server(server: Server, lines: list[Line], asked: ForEach, folder: Path) -> None:
    longest = sorted(lines, key=lambda line: -line.tokens)[:CHECKED_ANSWERS]
    questions = [asked.about(folder.absolute() / line.row["file"]) for line in longest]
    outcomes = [Outcome(line.row["answer"] or "", line.row["cut"], line.tokens) for line in longest]
    server.require_unchanged(list(zip(questions, outcomes, strict=True)))


def answer_into(
    answerer: Answerer | Server, folder: Path, asked: ForEach, batch_size: int, out: Path
) -> list[FileAnswer]:
    """The same call again asks only about the files that are new, have changed, or had no answer.

    The answers about files that have left the folder stay in `out`, but are not returned.
    """
    render = FORMATS.get(out.suffix.lower())
    if not render:
        raise UserError(f"{out} must end in {' or '.join(FORMATS)}.")
    names, note = files_in(folder), out.with_name(f".{out.name}.json")
    before = out.read_bytes() if out.is_file() else b""
    record = read_versioned(note, FORMAT_VERSION, "asked", "rows") if before and note.exists() else {}

    with claimed_file(out, lambda _: bool(record) and is_unedited(before, record, render)), kept_beside(out) as kept:
        key = key_of(answerer, asked)
        lines = lines_in(record, folder) if record else {}
        new = [name for name in names if name not in lines or not lines[name].is_about(folder / name)]
        changed = [name for name in new if name in lines and "error" not in lines[name].row]
        if record and record["asked"] != key and record["asked"] != format_1_key(answerer, asked, folder):
            raise UserError(f"{out} has answers from another question, model or setting. Choose another name.")
        if len(new) == len(names):  # otherwise the folder has only moved
            require_same_folder(folder, record, out)
        if len(new) < len(names):
            log.print(f"{len(names) - len(new):,} of {len(names):,} files have their answers already.")
            if isinstance(answerer, Server):
                require_same_server(answerer, [lines[name] for name in sorted({*names} - {*new})], asked, folder)

        lines = {name: line for name, line in lines.items() if "error" not in line.row}
        for name, outcome in answer_files(answerer, folder, new, asked, batch_size, kept).items():
            lines[name] = Line.of(row_of(name, outcome), folder, outcome.tokens)
        ordered = [lines[name] for name in sorted(lines, key=natural_order)]
        content = render(line.row for line in ordered)
        if changed or (record.get("format_version") == 1 and set(before.splitlines()) - set(content.splitlines())):
            set_aside(out)
        # The record goes first, and also knows the file that is being replaced, in case of a kill between the two.
        place = remember(folder, out.parent)
        facts = {"asked": key, "folder": place, "replaced": key_of(before), "rows": [vars(line) for line in ordered]}
        write_json(note, {"format_version": FORMAT_VERSION, **facts})
        with atomic_file(out) as scratch:
            scratch.write_bytes(content)
    return [lines[name].row for name in names]
