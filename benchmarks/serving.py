"""What fewer tokens gain in a running vLLM. At 4B on a GPU; scaled down on a CPU.

VLLM=DIR python -m benchmarks.serving
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
from openai import OpenAI

from benchmarks.common import DEVICE, photo, scaled_4b, scratch, table, write_stock
from benchmarks.vllm_server import BIN, fetch, requests_in_cache, serving
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import data_url
from vlm_merger.data.synthetic.sets import write_video
from vlm_merger.model.sizing import Resolution

ON_GPU = DEVICE.type == "cuda"
SHAPES = scaled_4b(1, 1) if ON_GPU else scaled_4b(4, 6)
ALONE, TOGETHER = (8, 64) if ON_GPU else (3, 4)  # requests that are sent one by one, and all at once
ANSWER = 32  # tokens
MODELS: dict[str, dict[str, Any]] = {
    "stock 2×2": {"merger": "mlp", "size": 2},
    "TTR+conv 3×3": {"merger": "ttr_conv", "size": 3},
    "stock, smaller pictures": {"merger": "mlp", "size": 2, "shrink": 1.5},
}
FLAGS = [
    "--dtype=bfloat16", "--max-model-len=8192", "--max-num-batched-tokens=8192", f"--max-num-seqs={TOGETHER}",
    "--served-model-name=model", "--worker-extension-cls=benchmarks.vllm_timers.Timers",
]  # fmt: skip
if not ON_GPU:
    FLAGS.append("--enforce-eager")


def write_media(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """No two are alike, so no cache helps. Their sides are whole blocks at both sizes."""
    rng, parts = random.Random(0), {"a page of 1152×1536": [], "64 frames of 384×384": []}
    for _ in range(1 + ALONE + TOGETHER):
        photo(rng, 1152, 1536).save(page := folder / "page.jpg")
        frame = photo(rng, 384, 384)
        write_video(clip := folder / "clip.mp4", [frame.rotate(turn) for turn in range(64)], fps=2)
        for found, file, kind in zip(parts.values(), (page, clip), ("image/jpeg", "video/mp4"), strict=True):
            key = f"{kind.partition('/')[0]}_url"
            found.append({"type": key, key: {"url": data_url(file.read_bytes(), kind)}})
    return parts


def measure(client: OpenAI, parts: list[dict[str, Any]]) -> dict[str, float]:
    def ask(part: dict[str, Any], tokens: int) -> tuple[float, int]:
        messages: Any = [{"role": "user", "content": [part, {"type": "text", "text": "What does it show?"}]}]
        began = time.perf_counter()
        reply = client.chat.completions.create(
            model="model", messages=messages, max_tokens=tokens, temperature=0, extra_body={"ignore_eos": True}
        )
        return time.perf_counter() - began, reply.usage.prompt_tokens

    _, tokens = ask(parts[0], 2)  # a warm-up
    fetch(client, "collective_rpc", {"method": "start_timers"})
    first = median(ask(part, 1)[0] for part in parts[1 : 1 + ALONE])
    spent = json.loads(fetch(client, "collective_rpc", {"method": "stop_timers"}))["results"][0]

    began = time.perf_counter()
    list(ThreadPoolExecutor(TOGETHER).map(ask, parts[1 + ALONE :], [ANSWER] * TOGETHER))
    rate = TOGETHER / (time.perf_counter() - began)

    prefill, vit = spent["tower"] + spent["lm"], spent["tower"] - spent["mergers"]
    return {
        "tokens": tokens,
        "rate": rate,
        "first": first,
        "fit": requests_in_cache(client, tokens + ANSWER),
        "vit": vit / prefill,
        "mergers": spent["mergers"] / prefill,
    }


def main() -> None:
    found: dict[str, dict[str, dict[str, float]]] = {}
    with scratch() as folder:
        write_stock(folder / "stock", SHAPES, torch.bfloat16)
        torch.cuda.empty_cache()
        source = ModelSource(str(folder / "stock"))
        source.preprocessing.at(**asdict(Resolution(max_pixels=1152 * 1536))).save(folder / "stock", remote_code=False)
        media = write_media(folder)
        for number, (name, settings) in enumerate(MODELS.items()):
            assemble(Assembly(vision=str(folder / "stock"), **settings), model := folder / str(number))
            root = str(Path(__file__).parents[1])
            with serving(BIN / "vllm", "serve", model, *FLAGS, VLLM_SERVER_DEV_MODE="1", PYTHONPATH=root) as client:
                for workload, parts in media.items():
                    found.setdefault(workload, {})[name] = measure(client, parts)
    for workload, models in found.items():
        stock = next(iter(models.values()))
        table([
            {
                workload: name,
                "prompt tokens": f"{m['tokens']:,}",
                "requests a second": f"{m['rate']:.3f} ({m['rate'] / stock['rate']:.2f}×)",
                "first token, s": f"{m['first']:.2f} ({m['first'] / stock['first']:.2f}×)",
                "requests in the KV cache": f"{m['fit']} ({m['fit'] / stock['fit']:.2f}×)",
                "ViT's share of prefill": f"{m['vit']:.0%}",
                "mergers' share": f"{m['mergers']:.1%}",
            }
            for name, m in models.items()
        ])  # fmt: skip


if __name__ == "__main__":
    main()
