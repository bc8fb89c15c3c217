"""The paper's ten benchmarks and its scores on them (Yang et al., arXiv 2610.31574). None is our measurement."""

from typing import NamedTuple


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

# At 4B, from 0 to 100, in the order above.
PAPER_SCORES = {
    "mlp 2×2": (76.63, 49.93, 64.44, 46.22, 75.49, 62.80, 41.72, 70.64, 26.20, 35.25),
    "ttr 2×2": (76.89, 53.94, 63.40, 45.44, 76.94, 62.90, 43.74, 73.04, 26.90, 36.00),
    "ttr_conv 2×2": (75.86, 52.26, 66.93, 45.67, 76.65, 63.80, 44.33, 72.52, 26.30, 36.00),
    "mlp 3×3": (74.74, 50.89, 64.31, 44.44, 74.68, 55.90, 35.16, 63.60, 26.00, 33.00),
    "ttr 3×3": (76.46, 52.40, 65.62, 45.89, 75.23, 58.70, 38.27, 67.16, 26.80, 36.50),
    "ttr_conv 3×3": (76.63, 51.16, 65.88, 47.44, 75.16, 60.00, 39.70, 67.16, 28.90, 36.50),
}


def task_names(names: str) -> list[str]:
    """`names` has commas between tasks, and `paper` stands for the ten."""
    return [task for name in map(str.strip, names.split(",")) for task in (PAPER_TASKS if name == "paper" else [name])]
