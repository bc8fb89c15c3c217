"""Has a model write the answers that a prepared set lacks. The result is a prepared set too."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from vlm_merger.data.derived import write_manifest
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import BadRow, Sample
from vlm_merger.data.store import Store, read_part, row_name, sample_at, write_table
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.asking import ask_all, progress_beside
from vlm_merger.evaluation.questions import Question
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import digest
from vlm_merger.support.ownership import ANSWERED_SET, claimed, require_ours
from vlm_merger.support.terminal import log


@dataclass
class Labeller:
    answerer: Answerer
    batch_size: int = 64
    max_new_tokens: int = 256
    cut: int = field(default=0, init=False)  # answers in the set that the limit ended

    def label(self, splits: list[Store], out: Path) -> int:
        """Returns how many rows could not be answered, which are left out. A finished part is never done again."""
        store, source = splits[0], self.answerer.source
        key = digest(
            source.whole_fingerprint,
            source.settings_fingerprint,
            self.answerer.preprocessing.pixels,
            self.answerer.encoder.size_of,
            self.max_new_tokens,
        )
        used = np.unique(np.concatenate([split.index for split in splits]), axis=0)
        parts, failed, self.cut = [], set(), 0
        with claimed(out, ANSWERED_SET):
            (out / "parts").mkdir(exist_ok=True)
            for number, (part, table) in enumerate(zip(store.parts, store.tables, strict=True)):
                offsets = used[used[:, 0] == number, 1].tolist()
                parts.append(path := out / "parts" / f"{digest(key, part['name'], offsets)}.arrow")
                if not path.exists():
                    file = store.files[part["file"]]["name"], store.roots[part["file"]]
                    title = f"Answering part {number + 1} of {len(store.parts)}"
                    with progress_beside(path) as progress:
                        write_table(self.answered(table, offsets, *file, title, progress), path)
                rejected = read_part(path)["reason"].is_valid().to_pylist()
                failed |= {(number, offset) for offset in offsets if rejected[offset]}
                samples = map(Sample.from_json, read_part(path)["sample"].drop_null().to_pylist())
                self.cut += sum(bool(turn.cut_at) for sample in samples for turn in sample.turns)

            kept = {s.split: s.index[[tuple(row) not in failed for row in s.index.tolist()]] for s in splits}
            if not len(kept["train" if len(store) else "held_out"]):
                raise UserError(f"No {'training ' * bool(len(store))}row of {store.folder} could be answered.")
            # In format 1, nothing says which answers are a model's.
            write_manifest(store, parts, kept, out, answered_by=source.name, turns_marked=True)
        return len(failed)

    def answered(
        self,
        table: pa.Table,
        offsets: list[int],
        file: str,
        roots: Roots,
        title: str = "Answering",
        progress: Path | None = None,
    ) -> pa.Table:
        """A part, with the open answers of some rows filled in. Each follows the answers before it."""
        records = table.to_pylist()
        samples = {offset: sample_at(table, offset) for offset in offsets}

        def reject(offset: int, fault: BadRow) -> None:
            records[offset] |= {"sample": None, "reason": str(fault), "marks": None}
            log.print(f"Left out {row_name(file, records[offset]['row'], records[offset]['line'])}: {fault}")
            del samples[offset]

        while waiting := {offset: sample for offset, sample in samples.items() if sample.open_answers}:
            questions = [Question(s.first(s.open_answers[0]), roots, self.max_new_tokens) for s in waiting.values()]
            outcomes = ask_all(self.answerer, questions, self.batch_size, title, progress)
            for (offset, sample), (answer, cut, _, fault) in zip(waiting.items(), outcomes, strict=True):
                if answer:
                    turn = sample.turns[sample.open_answers[0]]
                    turn.parts, turn.by_model, turn.cut_at = [answer], True, self.max_new_tokens if cut else None
                else:
                    reject(offset, fault or BadRow("nothing to supervise", "the model's answer is empty"))
        for offset, sample in samples.items():
            records[offset] |= {"sample": sample.to_json(), "characters": sample.characters, "unanswered": False}
        content = {b"content": digest([record["sample"] for record in records])}
        return pa.Table.from_pylist(records, table.schema.with_metadata(table.schema.metadata | content))


def open_splits(data: str, out: Path, media_root: str | None) -> list[Store]:
    """Refuses what would fail later, before a model is loaded."""
    splits = [Store(data, "train", media_root), Store(data, "held_out", media_root)]
    if not splits[0].unanswered:
        raise UserError(f"{data} lacks no answer. To keep rows without one, prepare it with --unanswered.")
    require_ours(out, ANSWERED_SET)
    splits[0].require_media()
    return splits
