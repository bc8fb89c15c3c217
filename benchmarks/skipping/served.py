"""What a plan gains in a running vLLM, on real media, beside the stock model and its cheaper settings.

VLLM=DIR python -m benchmarks.skipping.served --charts chartqa/ --model HuggingFaceTB/SmolVLM-256M-Instruct

Without --model it has Qwen3-VL-4B's shapes and random weights: whole on a GPU, and scaled down on a CPU.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from openai import OpenAI

import vlm_merger
from benchmarks.common import DEVICE, best_times, scaled_4b, scratch, table, write_stock
from benchmarks.skipping.measure import frames
from benchmarks.skipping.sets import SCORES, SETS, Item, drawn, sample_of
from benchmarks.vllm_server import BIN, requests_in_cache, serving
from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media_files import Roots
from vlm_merger.evaluation.agreement import agreement
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.messages import messages_of
from vlm_merger.evaluation.questions import Question
from vlm_merger.model.sizing import Resolution

ON_GPU = DEVICE.type == "cuda"
ANSWER, FRAMES = 24, 8
VIDEO_SETS = ("clips", "cameras")


@dataclass(frozen=True)
class Way:
    """Each request carries its settings, so one server measures several."""

    name: str
    boldness: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # of the processor
    frames: int = FRAMES

    def body(self, is_video: bool) -> dict[str, Any]:
        options = self.options | ({"boldness": self.boldness} if self.boldness else {})
        sampling = {"media_io_kwargs": {"video": frames(self.frames)}} if is_video else {}
        return {"mm_processor_kwargs": options or None, **sampling}


def ways_of(name: str, family: str, levels: list[int]) -> list[Way]:
    """The stock one comes first."""
    if name == "photos":
        return [Way("stock"), Way("boldness 2", 2)]
    if name in VIDEO_SETS:
        cheaper = [Way(f"{FRAMES // 2} frames", frames=FRAMES // 2)]
    elif family == "smolvlm":
        cheaper = [Way(f"{edge} px", options={"size": {"longest_edge": edge}}) for edge in (1536, 1024)]
    else:
        cheaper = [Way("512² pixels", options={"size": {"shortest_edge": 256**2, "longest_edge": 512**2}})]
    return [Way("stock"), *(Way(f"boldness {level}", level) for level in levels), *cheaper]


@dataclass
class Reply:
    text: str
    first: float  # seconds to its first token
    tokens: int  # of the prompt


def request(client: OpenAI, messages: Any, body: dict[str, Any]) -> Reply:
    began, times, text = time.perf_counter(), [], ""
    options: Any = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "extra_body": body}
    for chunk in client.chat.completions.create(model="model", messages=messages, max_tokens=ANSWER, **options):
        times.append(time.perf_counter() - began)  # vLLM sends nothing before the first token
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
    return Reply(text.strip(), times[0], chunk.usage.prompt_tokens)


def measure(client: OpenAI, way: Way, items: list[Item], together: int, is_random: bool) -> dict[str, Any]:
    """Each item's first question is timed, so no cache helps. Its other questions count only for the score."""
    questions = [[item.describe] if item.describe else list(item.questions) for item in items]
    asked = [
        [messages_of(Question(sample_of(item.file, text), Roots(), ANSWER)) for text in texts]
        for item, texts in zip(items, questions, strict=True)
    ]
    send = partial(request, client, body=way.body(items[0].file.suffix == ".mp4") | {"ignore_eos": is_random})
    with ThreadPoolExecutor(together) as pool:
        began = time.perf_counter()
        replies = list(pool.map(send, [own[0] for own in asked]))
        rate = len(replies) / (time.perf_counter() - began)
    others = [[] if is_random else [send(messages).text for messages in own[1:]] for own in asked]
    tokens = np.mean([reply.tokens for reply in replies])
    return {
        "rate": rate,
        "first": np.percentile([reply.first for reply in replies], [50, 95]),
        "tokens": tokens,
        "fit": requests_in_cache(client, round(tokens) + ANSWER),
        "answers": [[reply.text, *more] for reply, more in zip(replies, others, strict=True)],
    }


def score_of(name: str, items: list[Item], answers: list[list[str]], stock: list[list[str]]) -> float:
    """Against the labels, or for a description, against the stock model's."""
    scores = []
    for item, own, theirs in zip(items, answers, stock, strict=True):
        if item.describe:
            scores.append(agreement(item.describe, own[0], theirs[0]))
        else:
            scores += map(SCORES[name], own, item.questions.values())
    return 100 * float(np.mean(scores))


def planning_seconds(stock: Answerer, items: list[Item], boldness: int) -> float:
    """What the plan adds to the processor's time, for the mean item."""
    samples = [sample_of(item.file, "What?") for item in items]
    answerers = {level: stock.at(boldness=level, **frames(FRAMES)) for level in (0, boldness)}
    works = {level: lambda own=own: [own.encode(sample) for sample in samples] for level, own in answerers.items()}
    times = best_times(works, 3)
    return (times[boldness] - times[0]) / len(items)


@contextmanager
def server_of(model: Path | str, together: int, warm_up: Item) -> Iterator[OpenAI]:
    flags = ["--served-model-name=model", "--max-model-len=8192", f"--max-num-seqs={together}"]
    flags += ["--trust-request-mm-kwargs", "--limit-mm-per-prompt", '{"image": 1, "video": 1}']
    flags += ["--media-io-kwargs", json.dumps({"video": frames(FRAMES)})]  # so it measures its memory on no more
    if not ON_GPU:
        flags += ["--enforce-eager", f"--dtype={'bfloat16' if torch.cpu._is_avx512_bf16_supported() else 'float32'}"]
    with serving(BIN / "vllm", "serve", model, *flags) as client:
        measure(client, Way("warm-up"), [warm_up], 1, True)
        yield client


def write_models(model: str | None, folder: Path, has_video: bool) -> tuple[str, Path]:
    """The stock model, and the same with a plan."""
    if not model:
        model = str(folder / "random")
        write_stock(Path(model), scaled_4b(1, 1) if ON_GPU else scaled_4b(2, 4), torch.bfloat16)
        torch.cuda.empty_cache()
        ModelSource(model).preprocessing.at(**asdict(Resolution())).save(Path(model), remote_code=False)
    source = ModelSource(model)
    vlm_merger.assemble(model, folder / "plan", skip_repeats=True)
    if has_video:  # vLLM's own SmolVLM takes none, and its own Qwen would read other frames
        export(source, folder / "stock", layout="code")
        return str(folder / "stock"), folder / "plan"
    return str(source.folder(weights=True)), folder / "plan"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SETS:
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER")
    parser.add_argument("--model")
    parser.add_argument("--boldness", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--items", type=int, default=64 if ON_GPU else 8)
    parser.add_argument("--together", type=int, default=16 if ON_GPU else 2)
    options = parser.parse_args()
    sets = {name: drawn(SETS[name](folder)) for name, folder in vars(options).items() if name in SETS and folder}
    warm_up = next(iter(sets.values())).pop()
    sets = {name: items[: options.items] for name, items in sets.items()}

    found: dict[str, dict[str, Any]] = {name: {} for name in sets}
    with scratch() as folder:
        stock, planned = write_models(options.model, folder, any(name in VIDEO_SETS for name in sets))
        answerer = Answerer(ModelSource(stock))
        ways = {name: ways_of(name, answerer.source.family.variant.family, options.boldness) for name in sets}
        for model in (stock, planned):  # one at a time, since each takes a GPU's whole memory
            with server_of(model, options.together, warm_up) as client:
                for name, items in sets.items():
                    for way in ways[name]:
                        if bool(way.boldness) == (model == planned):
                            found[name][way.name] = measure(client, way, items, options.together, not options.model)
                            print(f"{name}, {way.name}: {found[name][way.name]}", file=sys.stderr)
        for name, items in sets.items():
            full, rows = found[name]["stock"], []
            for way in ways[name]:
                own = found[name][way.name]
                planning = planning_seconds(answerer, items, way.boldness) if way.boldness else 0
                rows.append({
                    name: way.name,
                    "prompt tokens": f"{own['tokens']:,.0f}",
                    "requests a second": f"{own['rate']:.3f} ({own['rate'] / full['rate']:.2f}×)",
                    "first token, s": "{:.1f}, 95% in {:.1f}".format(*own["first"]),
                    "in the KV cache": own["fit"],
                    "planning": f"{planning * own['rate']:.1%}" if planning else "",
                    "score": f"{score_of(name, items, own['answers'], full['answers']):.0f}" if options.model else "",
                })  # fmt: skip
            table(rows)


if __name__ == "__main__":
    main()
