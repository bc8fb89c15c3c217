"""Turns ChartQA's test questions (Masry et al. 2022) into a prepared set. docs/results.md describes it.

python data_prep/chartqa.py ROOT --out data/chartqa
"""

import json
from pathlib import Path
from typing import Annotated

import typer

from vlm_merger.data.mixture import Mixture, Source
from vlm_merger.data.prepare import Options, prepare
from vlm_merger.data.report import render
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_folder, read_json
from vlm_merger.support.terminal import log
from vlm_merger.support.terminal import out as terminal

HALVES = ("human", "augmented")
# After a shorter instruction, SmolVLM-256M answers most of the augmented questions with a paragraph.
RULES = """For the question below, keep to these rules:
-Answer in as few words as possible.
-Copy text from the chart as it is written.
-Give a number in digits, without its unit.
-If the question is binary, answer Yes or No.
Question: """


def rows_of(file: Path, most: int | None) -> str:
    lines = []
    for number, entry in enumerate(read_json(file)[:most]):
        if not isinstance(entry, dict) or entry.keys() != {"imgname", "query", "label"}:
            raise UserError(f"{file}, row {number}: expected the keys imgname, query and label.")
        if not isinstance(entry["query"], str) or not entry["query"].strip():
            raise UserError(f"{file}, row {number}: the query has no text.")
        lines.append(json.dumps(entry | {"query": RULES + entry["query"]}) + "\n")
    return "".join(lines)


def main(
    root: Annotated[Path, typer.Argument(help="The folder with png/, test_human.json and test_augmented.json.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    each: Annotated[int | None, typer.Option(min=1, help="Use only the first this many of each file.")] = None,
) -> None:
    """Every question is held out."""
    try:
        with atomic_folder(out) as folder:
            for half in HALVES:
                (folder / f"{half}.jsonl").write_text(rows_of(root / f"test_{half}.json", each))
        sources = [Source(path=str(out / f"{half}.jsonl"), name=half, split="held_out") for half in HALVES]
        options = Options(media_root=root / "png", ignore=["<image>", "<video>"])
        terminal.print(render(prepare(Mixture(sources=sources), Path(), out, options)))
    except (UserError, OSError) as error:
        log.print(f"Error: {error}")
        raise typer.Exit(1) from None


if __name__ == "__main__":
    typer.run(main)
