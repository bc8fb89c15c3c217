"""The processor's milliseconds for a page and for 64 frames, as vLLM calls it, beside those of transformers' own.

python -m benchmarks.skipping.processor PAGE VIDEO
"""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from benchmarks.common import best_times, scaled_4b, scratch, table, write_stock
from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.model.pictures import read_page
from vlm_merger.model.sizing import Resolution, spread
from vlm_merger.model.sources import open_footage

FRAMES, REPEATS = 64, 5
AS_IN_VLLM = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # the GPU scales the pixels
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def read_frames(file: str) -> np.ndarray:
    video = open_footage(file)
    return np.stack(list(video.frames(spread(len(video.times), FRAMES))))


def processors_of(source: ModelSource, folder: Path, **caps: Any) -> dict[str, Any]:
    saved: dict[str, Any] = {"transformers": ("auto", 0), "ours": ("code", 0), "planning": ("code", 2)}
    for name, (layout, boldness) in saved.items():
        export(source, folder / name, layout=layout, **caps | {"boldness": boldness})
    return {name: AutoProcessor.from_pretrained(folder / name, trust_remote_code=True) for name in saved}


def process_page(processor: Any, page: Any) -> None:
    if hasattr(processor, "picture"):
        processor.picture(page, {})
    else:
        processor(images=[page], text=processor.image_token, **AS_IN_VLLM)


def process_frames(processor: Any, frames: np.ndarray) -> None:
    if hasattr(processor, "clip"):
        processor.clip(frames, list(range(FRAMES)), FRAMES, {})
    else:
        timing = VideoMetadata(total_num_frames=FRAMES, fps=1.0, duration=FRAMES, frames_indices=list(range(FRAMES)))
        options = {"video_metadata": [timing], "do_sample_frames": False}
        processor(videos=[frames], text=processor.video_token, **options, **AS_IN_VLLM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page")
    parser.add_argument("video")
    options = parser.parse_args()
    inputs = {
        "a page": (partial(read_page, options.page), process_page),
        f"{FRAMES} frames": (partial(read_frames, options.video), process_frames),
    }
    rows = []
    with scratch() as folder:
        write_stock(folder / "model", scaled_4b(8, 6), torch.float32)
        families = {
            "SmolVLM2": processors_of(ModelSource(SMOLVLM2), folder / "smolvlm"),
            "Qwen3-VL": processors_of(ModelSource(str(folder / "model")), folder / "qwen", **asdict(Resolution())),
        }
        for family, processors in families.items():
            for name, (read, process) in inputs.items():
                pixels = read()
                works = {"decoding": read} | {own: partial(process, processors[own], pixels) for own in processors}
                times = best_times(works, REPEATS)
                rows.append({"model": family, "input": name} | {key: f"{1000 * s:.0f}" for key, s in times.items()})
    table(rows)


if __name__ == "__main__":
    main()
