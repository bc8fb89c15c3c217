"""lmms-eval's results on one scale."""

import math
from typing import Any

from vlm_merger.errors import UserError
from vlm_merger.evaluation.paper import PAPER_TASKS, Benchmark
from vlm_merger.files import digest

KNOWN_TASKS = PAPER_TASKS | {
    "videomme": Benchmark("Video-MME", "videomme_perception_score,none", 100),
    "mlvu_dev": Benchmark("MLVU", "mlvu_percetion_score,none", 100),
    "longvideobench_val_v": Benchmark("LongVideoBench", "lvb_acc,none"),
}


def score(
    task: str, metrics: dict[str, Any], samples: list[dict[str, Any]], count: int | None = None
) -> dict[str, Any]:
    """`score` runs from 0 to 100. It is None for a task whose scale we do not know. `count` rows ran."""
    numbers = {
        key: float(value)
        for key, value in metrics.items()
        if "," in key and "stderr" not in key and isinstance(value, int | float) and math.isfinite(value)
    }
    scaled = None
    if benchmark := KNOWN_TASKS.get(task):
        if benchmark.key not in numbers:
            raise UserError(f"lmms-eval gave no {benchmark.key} for {task}.")
        scaled = numbers[benchmark.key] * 100 / benchmark.top
        if task == "ocrbench":  # lmms-eval divides by 1,000, however many rows it ran
            scaled *= 1000 / (count or len(samples) or 1000)
    names = {key.partition(",")[0] for key in numbers}
    rows = [
        {"doc_id": sample["doc_id"], "answer": sample["filtered_resps"], "reference": sample["target"]}
        | {"question": sample.get("input") or next(iter(sample.get("arguments") or []), "")}
        | {name: sample[name] for name in sorted(names) if name in sample}
        | {"hashes": [digest(media) for media in sample.get("input_media", ())]}  # paths or data, where it logs them
        for sample in samples
    ]
    return {"score": scaled, "metrics": numbers, "rows": rows}


def row_score(entry: Any) -> float | None:
    """A row's own score, from what its task stored under the metric's name. None where only the total is known."""
    if isinstance(entry, dict):
        entry = entry.get("score", entry.get("is_correct"))
    return float(entry) if isinstance(entry, int | float) and 0 <= entry <= 1 else None
