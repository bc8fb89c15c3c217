"""Writes the annotation files of docs/sweep-results.md, from public sets in their own layouts."""

import argparse
import json
from pathlib import Path

from benchmarks.skipping.sets import FIGHT, charts, clips, drawn, photos, receipts


def rows_of(name: str, folder: Path) -> list[dict[str, object]]:
    """In a seeded order. Only the charts have labels."""
    if name == "clips":
        return [
            {"video": str(item.file), "question": "Describe this video in one sentence."}
            for item in drawn(clips(folder))
        ]
    if name == "fights":
        rows = map(json.loads, (folder / "labels.jsonl").read_text().splitlines())
        return [{"video": str(folder / row["video"]), "question": FIGHT, "source": row["source"]} for row in rows]
    if name == "charts":
        return [
            {"image": str(item.file), "question": question, "answer": label}
            for item in drawn(charts(folder))
            for question, label in item.questions.items()
        ]
    items, question = {
        "receipts": (receipts, "What is the total on this receipt? Answer briefly."),
        "photos": (photos, "Describe this picture in one sentence."),
    }[name]
    return [{"image": str(item.file), "question": question} for item in drawn(items(folder))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["charts", "receipts", "clips", "fights", "photos"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    rows = rows_of(options.set, options.folder.resolve())[options.first :][: options.rows]
    with options.out.open("x") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
