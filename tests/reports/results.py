"""Result files with chosen scores."""

import json


def write_result(path, scores, merger="mlp", size=2, seed=0, tokens=None, said=None, data="set", **facts):
    """`scores` are by task, one for each question."""
    rows = [
        {"source": task, "position": 10_000 * number + row, "turn": 1, "question": f"Question {row}?"}
        | {"reference": "yes", "answer": said or ("yes" if score else "no"), "exact_match": score, "anls": score / 2}
        for number, (task, found) in enumerate(scores.items())
        for row, score in enumerate(found)
    ]
    resolution = {"max_pixels": 10**6, "shrink": 1}
    settings = {
        "seed": seed,
        "data": data,
        "train": ["mergers"],
        "lora": None,
        "resolution": resolution,
        "max_length": 99,
    }
    stage = {"step": 2, "steps": 2, "batch_size": 8, "lr": 1e-3, "settings": settings, "losses": [[1, 3.0], [2, 2.0]]}
    result = {"format_version": 1, "merger": f"{merger} {size}×{size}", "size": size, "training": [stage]}
    result |= {"resolution": resolution, "visual_tokens": tokens or 3600 / size**2, "rows": rows}
    path.write_text(json.dumps(result | {"prefill": {"ms": 90 / size, "machine": "A CPU"}} | facts))
    return path


def right(count, of=200):
    return [1] * count + [0] * (of - count)
