"""How far a mean score would move on other rows of the same kind."""

import numpy as np

DRAWS = 10_000


def resampled_means(
    rows: np.ndarray, values: np.ndarray, random: np.random.Generator, draws: int = DRAWS
) -> np.ndarray:
    """[Q] → [draws]. Questions about one picture are drawn together."""
    _, row_of = np.unique(rows, return_inverse=True)
    totals = np.stack([np.bincount(row_of, values), np.bincount(row_of)], axis=1)
    # Scores take few distinct values, so drawing how often each comes is far cheaper than drawing rows.
    kinds, counts = np.unique(totals, axis=0, return_counts=True)
    drawn = np.concatenate(
        [random.multinomial(len(totals), counts / len(totals), size=draws // 100) @ kinds for _ in range(100)]
    )
    return drawn[:, 0] / drawn[:, 1]


def interval(draws: np.ndarray) -> list[float]:
    return np.percentile(draws, [2.5, 97.5]).tolist()
