"""One question about every picture and video of a folder, as a JSONL or CSV file."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from vlm_merger.data.media_files import Roots
from vlm_merger.data.reading.folders import media_kind, media_names
from vlm_merger.data.sample import BadRow
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.asking import ask_all, progress_beside
from vlm_merger.evaluation.chat import with_system
from vlm_merger.evaluation.questions import Question
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_file, digest, read_versioned, stamp, write_json
from vlm_merger.support.ownership import claimed_file
from vlm_merger.support.spreadsheets import csv_bytes
from vlm_merger.support.terminal import log

FORMAT_VERSION = 1  # of the record beside the file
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


FORMATS = {".jsonl": as_jsonl, ".csv": as_csv}


def files_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    if not (names := media_names(folder)):
        raise UserError(f"{folder} has no pictures or videos.")
    return names


def answer_files(
    answerer: Answerer,
    folder: Path,
    names: Sequence[str],
    asked: ForEach,
    batch_size: int,
    progress: Path | None = None,
) -> list[FileAnswer]:
    """A file that cannot be read is named, and its row says why."""
    questions, rows = {}, {}

    def failed(name: str, fault: BadRow) -> FileAnswer:
        log.print(f"No answer for {name}: {fault}")
        return FileAnswer(file=name, answer=None, cut=False, error=str(fault))

    for name in names:
        try:
            questions[name] = asked.about(folder.absolute() / name)
        except BadRow as fault:
            rows[name] = failed(name, fault)
    outcomes = ask_all(answerer, list(questions.values()), batch_size, progress=progress)
    for name, found in zip(questions, outcomes, strict=True):
        rows[name] = (
            failed(name, found.fault) if found.fault else FileAnswer(file=name, answer=found.text, cut=found.cut)
        )
    return [rows[name] for name in names]


def answer_into(
    load: Callable[[], Answerer], folder: Path, asked: ForEach, batch_size: int, out: Path
) -> list[FileAnswer]:
    """The same call again asks only about the files that are new, have changed, or had no answer."""
    if not (render := FORMATS.get(out.suffix.lower())):
        raise UserError(f"{out} must end in {' or '.join(FORMATS)}.")
    names, note = files_in(folder), out.with_name(f".{out.name}.json")
    before = read_versioned(note, FORMAT_VERSION, "asked", "rows") if note.exists() else {"asked": None, "rows": {}}

    def is_ours(path: Path) -> bool:
        """Every line is one that we wrote, so a file that lost its end still counts."""
        written, (*lines, last) = render(before["rows"].values()).split(b"\n"), path.read_bytes().split(b"\n")
        return bool(before["rows"]) and set(lines) <= set(written) and any(line.startswith(last) for line in written)

    with claimed_file(out, is_ours), progress_beside(out) as progress:
        answerer = load()
        identity = digest(answerer.identity, asked, folder.resolve())
        if before["asked"] != identity and out.exists() and out.stat().st_size:
            raise UserError(f"{out} has answers from another question, folder, model or setting. Choose another name.")
        known: dict[str, FileAnswer] = before["rows"] if before["asked"] == identity else {}
        keys = {name: digest(name, stamp(folder / name)) for name in names}
        if len(new := [n for n in names if keys[n] not in known or "error" in known[keys[n]]]) < len(names):
            log.print(f"{len(names) - len(new):,} of {len(names):,} files have their answers already.")
        known |= {keys[row["file"]]: row for row in answer_files(answerer, folder, new, asked, batch_size, progress)}
        rows = [known[keys[name]] for name in names]
        write_json(note, {"format_version": FORMAT_VERSION, "asked": identity, "rows": known})
        with atomic_file(out) as scratch:
            scratch.write_bytes(render(rows))
    return rows
