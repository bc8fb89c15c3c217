"""The paper's benchmarks and its scores on them (Yang et al., arXiv 2610.31574). None is our measurement."""

import math
from typing import Any, NamedTuple

from vlm_merger.model.errors import UserError
from vlm_merger.support.files import digest


class Benchmark(NamedTuple):
    title: str
    key: str  # in lmms-eval's results
    top: int = 1  # the best value of that key


# By lmms-eval task. The paper does not say which splits it used.
PAPER_TASKS = {
    "mmbench_en_dev_static": Benchmark("MMBench", "gpt_eval_score,none", 100),  # needs no judge model
    "mmstar": Benchmark("MMStar", "average,none"),
    "realworldqa": Benchmark("RealWorldQA", "exact_match,none"),
    "mmmu_val": Benchmark("MMMU", "mmmu_acc,none"),
    "ai2d": Benchmark("AI2D", "exact_match,flexible-extract"),
    "ocrbench": Benchmark("OCRBench", "ocrbench_accuracy,none"),
    "infovqa_val": Benchmark("InfoVQA", "anls,none"),
    "chartqa": Benchmark("ChartQA", "relaxed_overall,none"),
    "mmsi_bench": Benchmark("MMSI-Bench", "average,none"),
    "erqa": Benchmark("ERQA", "erqa_acc,none"),
}
KNOWN_TASKS = PAPER_TASKS | {
    "videomme": Benchmark("Video-MME", "videomme_perception_score,none", 100),
    "mlvu_dev": Benchmark("MLVU", "mlvu_percetion_score,none", 100),
    "longvideobench_val_v": Benchmark("LongVideoBench", "lvb_acc,none"),
}

# At 4B, from 0 to 100, in the order of PAPER_TASKS.
PAPER_SCORES = {
    "mlp 2×2": (76.63, 49.93, 64.44, 46.22, 75.49, 62.80, 41.72, 70.64, 26.20, 35.25),
    "ttr 2×2": (76.89, 53.94, 63.40, 45.44, 76.94, 62.90, 43.74, 73.04, 26.90, 36.00),
    "ttr_conv 2×2": (75.86, 52.26, 66.93, 45.67, 76.65, 63.80, 44.33, 72.52, 26.30, 36.00),
    "mlp 3×3": (74.74, 50.89, 64.31, 44.44, 74.68, 55.90, 35.16, 63.60, 26.00, 33.00),
    "ttr 3×3": (76.46, 52.40, 65.62, 45.89, 75.23, 58.70, 38.27, 67.16, 26.80, 36.50),
    "ttr_conv 3×3": (76.63, 51.16, 65.88, 47.44, 75.16, 60.00, 39.70, 67.16, 28.90, 36.50),
}
# RULER's needle tasks at 345M, as the mean over 4K to 32K tokens.
PAPER_NEEDLES = {
    "full": 26.32, "window": 6.35, "mean": 29.71, "concat": 39.19, "attention": 39.20, "ttr": 50.92, "ttr_conv": 51.44,
}  # fmt: skip


def task_names(names: str) -> list[str]:
    """`names` has commas between tasks, and `paper` stands for the ten."""
    return [task for name in map(str.strip, names.split(",")) for task in (PAPER_TASKS if name == "paper" else [name])]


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
    if task in KNOWN_TASKS:
        benchmark = KNOWN_TASKS[task]
        if benchmark.key not in numbers:
            raise UserError(f"lmms-eval gave no {benchmark.key} for {task}.")
        scaled = numbers[benchmark.key] * 100 / benchmark.top
        if task == "ocrbench":  # lmms-eval divides by 1,000, however many rows it ran
            scaled *= 1000 / (count or len(samples) or 1000)
    names = sorted({key.partition(",")[0] for key in numbers})
    rows = [
        {
            "doc_id": sample["doc_id"],
            "answer": sample["filtered_resps"],
            "reference": sample["target"],
            "question": sample.get("input") or next(iter(sample.get("arguments") or []), ""),
            **{name: sample[name] for name in names if name in sample},
            "hashes": [digest(media) for media in sample.get("input_media", ())],  # paths or data, where it logs them
        }
        for sample in samples
    ]
    return {"score": scaled, "metrics": numbers, "rows": rows}
