"""Has a model write the answers that a prepared set lacks. The result is a prepared set too."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from vlm_merger.data.derived import write_manifest
from vlm_merger.data.sample import BadRow
from vlm_merger.data.store import Store, row_name, sample_at, write_table
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.questions import Question
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import digest
from vlm_merger.support.ownership import ANSWERED_SET, claimed, require_ours
from vlm_merger.support.reuse import Kept
from vlm_merger.support.terminal import log

ANSWER_LIMIT = 256  # tokens


@dataclass
class Labeller:
    answerer: Answerer
    batch_size: int = 64
    max_new_tokens: int = ANSWER_LIMIT
    cut: int = field(default=0, init=False)  # answers in the set that the limit ended

    def label(self, splits: list[Store], out: Path) -> int:
        """Returns how many rows could not be answered, which are left out. Only what is new is asked."""
        store, kept = splits[0], Kept(out / ".answers")
        used = np.unique(np.concatenate([split.index for split in splits]), axis=0)
        parts, failed, self.cut = [], set(), 0
        with claimed(out, ANSWERED_SET):
            for number in range(len(store.parts)):
                offsets = used[used[:, 0] == number, 1].tolist()
                table = self.answered_part(store, number, offsets, kept)
                parts.append(out / "parts" / f"{digest(store.parts[number]['name'], table.to_pylist())}.arrow")
                if not parts[-1].exists():
                    write_table(table, parts[-1])
                rejected = table["reason"].is_valid().to_pylist()
                failed |= {(number, offset) for offset in offsets if rejected[offset]}

            usable = {
                split.split: split.index[[tuple(row) not in failed for row in split.index.tolist()]] for split in splits
            }
            if not len(usable["train" if len(store) else "held_out"]):
                raise UserError(f"No {'training row' if len(store) else 'row'} of {store.folder} could be answered.")
            before = Store(out).parts if (out / "manifest.json").exists() else []
            if {part["name"] for part in before} - {part.name for part in parts}:
                log.print(f"{out} had other rows or answers. Those stay on disk, for when they are asked for again.")
            # In format 1, nothing says which answers are a model's.
            write_manifest(store, parts, usable, out, answered_by=self.answerer.source.name, turns_marked=True)
        return len(failed)

    def answered_part(self, store: Store, number: int, offsets: list[int], kept: Kept) -> pa.Table:
        """A part, with the open answers of some rows filled in. Each follows the answers before it."""
        table, file = store.tables[number], store.parts[number]["file"]
        records = table.to_pylist()
        samples = {offset: sample_at(table, offset) for offset in offsets}
        title = f"Answering part {number + 1} of {len(store.parts)}"

        def reject(offset: int, fault: BadRow) -> None:
            record = records[offset]
            record |= {"sample": None, "reason": str(fault), "marks": None}
            log.print(f"Left out {row_name(store.files[file]['name'], record['row'], record['line'])}: {fault}")
            del samples[offset]

        while waiting := {offset: sample for offset, sample in samples.items() if sample.open_answers}:
            asked = [sample.first(sample.open_answers[0]) for sample in waiting.values()]
            questions = [Question(sample, store.roots[file], self.max_new_tokens) for sample in asked]
            outcomes = ask_all(self.answerer, questions, self.batch_size, title, kept)
            for (offset, sample), outcome in zip(waiting.items(), outcomes, strict=True):
                if not outcome.text:
                    reject(offset, outcome.fault or BadRow("nothing to supervise", "the model's answer is empty"))
                    continue
                turn = sample.turns[sample.open_answers[0]]
                turn.parts, turn.by_model = [outcome.text], True
                turn.cut_at = self.max_new_tokens if outcome.cut else None
        for offset, sample in samples.items():
            records[offset] |= {"sample": sample.to_json(), "characters": sample.characters, "unanswered": False}
            self.cut += sum(bool(turn.cut_at) for turn in sample.turns)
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
