"""Preparing and loading data. Usage: python -m benchmarks.data_speed [annotations headers video workers parquet]"""

import io
import json
import random
import sys
import time
import zipfile
from pathlib import Path

import av
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from benchmarks.common import CLI, best_times, measured, photo, scratch, table
from vlm_merger.checkpoints.tiny import write_random_qwen3_vl
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic.scenes import WORDS
from vlm_merger.evaluation.answering import question_about
from vlm_merger.families.qwen.encoder import QwenEncoder
from vlm_merger.families.qwen.tiny import small_tokenizer
from vlm_merger.model.sizing import Resolution
from vlm_merger.training.config import load_config
from vlm_merger.training.job import Job


def jpeg(seed: int, width: int = 448, height: int = 336) -> bytes:
    photo(random.Random(seed), width, height).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def row(text: str, **media: object) -> dict[str, object]:
    return {"conversations": [{"from": "human", "value": "Describe it."}, {"from": "gpt", "value": text}], **media}


def write_annotations(folder: Path, rows: int) -> list[Path]:
    """Three fifths as one indented JSON array, the rest as JSON Lines; three rounds and about 1 KB a row."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(5, 80))) for _ in range(1000)]
    turns = [[{"from": ("human", "gpt")[n % 2], "value": rng.choice(texts)} for n in range(6)] for _ in range(1000)]
    indented, flat = (
        [json.dumps({"id": "@", "conversations": t}, indent=indent) for t in turns] for indent in (2, None)
    )
    files = [folder / f"{rows}.json", folder / f"{rows}.jsonl"]
    with files[0].open("w") as array, files[1].open("w") as lines:
        array.writelines(",["[n == 0] + indented[n % 1000].replace("@", f"{n:09}") for n in range(rows * 3 // 5))
        array.write("]")
        lines.writelines(flat[n % 1000].replace("@", str(n)) + "\n" for n in range(rows * 2 // 5))
    return files


def annotations(folder: Path) -> None:
    results = []
    for rows in (140_000, 1_400_000):
        files = write_annotations(folder, rows)
        command = *CLI, "data", "prepare", *files, "--out", folder / str(rows)
        (seconds, memory), (again, _) = measured(*command), measured(*command)
        assert len(Store(folder / str(rows))) == rows
        size = f"{sum(file.stat().st_size for file in files) / 1e9:.2f}"
        found = {"seconds": f"{seconds:.0f}", "µs a row": f"{seconds / rows * 1e6:.0f}", "peak GB": f"{memory:.2f}"}
        results.append({"rows": f"{rows:,}", "GB of JSON": size, **found, "seconds when unchanged": f"{again:.1f}"})
    table(results)


def headers(folder: Path, count: int = 40_000) -> None:
    pictures, results = [jpeg(seed) for seed in range(50)], []
    (folder / "loose").mkdir()
    with zipfile.ZipFile(folder / "images.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number in range(count):
            (folder / f"loose/{number}.jpg").write_bytes(pictures[number % 50])
            archive.writestr(f"{number}.jpg", pictures[number % 50])
    (folder / "rows.json").write_text(json.dumps([row("a", image=f"{number}.jpg") for number in range(count)]))
    for root in ("loose", "images.zip"):
        options = "--media-root", folder / root, "--strict", "--out", folder / f"from-{root}"
        seconds, _ = measured(*CLI, "data", "prepare", folder / "rows.json", *options)
        results.append({"media root": root, "headers a second, start-up included": f"{count / seconds:,.0f}"})
    table(results)


def video(folder: Path) -> None:
    """From a file to 64 resized frames. Ours also cuts them into patches."""
    from qwen_vl_utils import vision_process

    vision_process.FORCE_QWENVL_VIDEO_READER = "decord"
    encoder, results = QwenEncoder(small_tokenizer([]), Resolution(), 16, 2), []
    for width, height, seconds in [(640, 360, 40), (1280, 720, 40), (640, 360, 180)]:
        scene, path = photo(random.Random(0), 2 * width, height), folder / f"{height}-{seconds}.mp4"
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", rate=30, options={"preset": "veryfast"})
            stream.width, stream.height = width, height
            for number in range(30 * seconds):  # a slow pan
                left = abs(number % (2 * width) - width)
                container.mux(stream.encode(av.VideoFrame.from_image(scene.crop((left, 0, left + width, height)))))
            container.mux(stream.encode())
        layout = encoder.layout(question_about("?", videos=[str(path)]))
        (view,) = layout.views
        request = {
            "video": str(path),
            "nframes": view.frames,
            "resized_height": view.height,
            "resized_width": view.width,
        }
        works = {
            "ours": lambda layout=layout: encoder.encode(layout, Reader()),
            "theirs": lambda request=request: vision_process.fetch_video(request, image_patch_size=16),
        }
        times = best_times(works, repeats=3)
        found = {"ours, s": f"{times['ours']:.2f}", "qwen-vl-utils with decord, s": f"{times['theirs']:.2f}"}
        results.append(
            {"H.264 clip": f"{height}p, {seconds} s", **found, "ratio": f"{times['theirs'] / times['ours']:.1f}×"}
        )
    table(results)


def workers(folder: Path, rows: int = 1_000_000, steps: int = 600) -> None:
    """Four loader workers over a million rows, of which every eighth has a picture."""
    (folder / "a.jpg").write_bytes(jpeg(0, 192, 96))
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row(f"Number {n}", image=None if n % 8 else "a.jpg")) + "\n" for n in range(rows))
    measured(*CLI, "data", "prepare", folder / "rows.jsonl", "--out", folder / "data")
    write_random_qwen3_vl(folder / "model")
    job = Job(load_config("stage1", [f"data={folder / 'data'}", f"model={folder / 'model'}"]), ranks=1)
    loader = DataLoader(range(steps), None, collate_fn=lambda step: job.batch(step, rank=0), num_workers=4)
    found = {}
    for step, _ in enumerate(loader, start=1):
        if step in (steps // 6, steps // 2, steps - 1):
            # Anonymous memory: the store's mapped pages are the file cache's, which the kernel takes back at need.
            memories = [child.memory_info() for child in psutil.Process().children()]
            found[f"MB a worker after {step * 128:,} samples"] = f"{max(m.rss - m.shared for m in memories) / 1e6:.0f}"
    table([found])


def parquet(folder: Path) -> None:
    """A picture is read from its row group, so the time follows the group's size."""
    pictures, results = [jpeg(seed, 896, 672) for seed in range(20)], []
    rows = [row("a", image={"bytes": pictures[n % 20] + str(n).encode(), "path": None}) for n in range(1000)]
    for group in (100, 1000):
        pq.write_table(
            pa.Table.from_pylist(rows), folder / f"{group}.parquet", row_group_size=group, write_batch_size=1
        )
        measured(*CLI, "data", "prepare", folder / f"{group}.parquet", "--out", folder / str(group))
        store, began = Store(folder / str(group)), time.perf_counter()
        for found in map(store.__getitem__, random.Random(0).sample(range(1000), 50)):
            found.roots.open(found.sample.media[0].places[0])
        name = f"{group} pictures of {len(pictures[0]) // 1000} KB"
        results.append({"row group": name, "ms to fetch a random one": f"{(time.perf_counter() - began) * 20:.0f}"})
    table(results)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads")
    for part in (annotations, headers, workers, parquet, video):  # decord last: it hangs across a fork
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with scratch() as empty:
                part(empty)
