"""The default demo: TTR+conv goes into a pretrained model, which then answers about a photograph from fewer tokens."""

import json
import math
import random
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import torch

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.mixture import Mixture, mixture_of
from vlm_merger.data.prepare import Options, prepare
from vlm_merger.data.sample import Sample
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic import scenes
from vlm_merger.data.synthetic.sets import sources_of
from vlm_merger.engine.ranks import Ranks
from vlm_merger.evaluation.answering import Answerer, question_about
from vlm_merger.evaluation.labelling import Labeller
from vlm_merger.evaluation.scoring import Protocol
from vlm_merger.reports.arms import Arm, by_arms, caveats_of
from vlm_merger.reports.compare import summarise
from vlm_merger.reports.page import write_report
from vlm_merger.reports.results import read_result
from vlm_merger.reports.summary import Comparison
from vlm_merger.reports.tables import overview
from vlm_merger.support.files import atomic_folder, read_json, write_json
from vlm_merger.support.ownership import COMPARISON, claimed, claimed_file, is_result
from vlm_merger.support.settings import Settings, find_config, override, read_yaml, validate
from vlm_merger.support.terminal import log, out
from vlm_merger.workflows.demo import begin_or_resume, stage_of
from vlm_merger.workflows.steps import Action, Labelling, Runner, Scoring, Step
from vlm_merger.workflows.training import Training

PHOTOGRAPH = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")  # the US Navy's, in the public domain
DESCRIBE = "Describe this picture briefly."
QUESTIONS = {
    "What colour?": "What color is the text?",
    "What word?": "What word is written above the number?",
    "What number?": "What number is written?",
    "Which bar is tallest?": "What color is the tallest bar?",
    "How many bars?": "How many bars are there?",
}
BRIEFLY = " Give a very brief answer."


class PhotoDemo(Settings):
    model: Assembly
    rows: dict[str, int]  # by split
    description_tokens: int
    stage1: dict[str, Any]
    stage2: dict[str, Any]
    teraflops: float
    seconds: float


def teraflops_a_second(dtype: torch.dtype) -> float:
    """Of one of the ViT's matrix products."""
    device = Ranks.from_environment().device
    x, weight = (torch.randn(rows, 768, dtype=dtype, device=device) for rows in (1024, 3072))
    times = []
    for _ in range(10):
        began = time.perf_counter()
        torch.nn.functional.linear(x, weight)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * 1024 * 768 * 3072 / min(times) / 1e12


def draw_pictures(folder: Path, counts: dict[str, int]) -> None:
    """Writes rows that ask for a description, which the stock model will give, and rows with short questions."""
    rows: dict[str, list[dict[str, str]]] = {"described": [], **{split: [] for split in counts}}
    for split, count in counts.items():
        for number in range(count):
            draw = scenes.charts if number % 3 == 2 else scenes.words
            scene, name = draw(random.Random(f"{split} {number}")), f"{split}-{number}.png"
            scene.pictures[0].save(folder / name)
            asked = [
                {"image": name, "question": QUESTIONS[question] + BRIEFLY, "answer": f"{answer.capitalize()}."}
                for question, answer in scene.rounds
            ]
            rows[split] += [asked[number // 3 % len(asked)]] if split == "train" else asked
            if split == "train":
                rows["described"].append({"image": name, "question": DESCRIBE})
    for name, lines in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))


def make_data(demo: PhotoDemo, folder: Path) -> None:
    pictures = folder / "pictures"
    if not pictures.exists():
        with atomic_folder(pictures) as scratch:
            draw_pictures(scratch, demo.rows)
    prepare(Mixture(sources=sources_of(pictures, "drawn pictures")), Path(), folder / "data" / "stage2")
    prepare(*mixture_of([str(pictures / "described.jsonl")]), folder / "data" / "unanswered", Options(unanswered=True))


def report_on(scorings: dict[str, Scoring], folder: Path) -> Comparison:
    with claimed_file(folder / "eval.json", is_result):
        write_json(folder / "eval.json", read_json(scorings["TTR+conv"].file))
    arms = [Arm(name, [read_result(step.file, "exact_match")]) for name, step in scorings.items()]
    summary = summarise(arms, "exact_match", "stock")
    caveats = by_arms({arm.name: caveats_of(arm.facts) for arm in arms})
    summary["warnings"] = [text.partition(" --max-new-tokens")[0] for text in caveats]  # the demo has no such flag
    summary["warnings"].append("These few questions are about drawn words and bars, as TTR+conv's training was.")
    with claimed(folder, COMPARISON):
        write_report(summary, arms, folder)
    table = overview(summary)
    for part in (table.plain(), table.note, *(f"Warning: {text}" for text in summary["warnings"])):
        out.print(part)
    out.print(f"Open {folder / 'report.html'}.")
    return summary


def answer(name: str, answerer: Answerer, sample: Sample) -> None:
    prompt = answerer.encode(sample)
    (reply,) = answerer.reply([prompt], [100])
    out.print(f"\n{name}, from {prompt.visual_tokens} visual tokens:", style="bold")
    out.print(f"{reply.text} …" if reply.cut else reply.text)


def run_photo_demo(
    folder: Path, image: Path | None = None, question: str | None = None, overrides: Sequence[str] = ()
) -> None:
    """The same call again goes on where it stopped. The photograph is never trained on."""
    path, image, question = find_config("demo/photo"), image or PHOTOGRAPH, question or DESCRIBE
    demo = validate(PhotoDemo, override(read_yaml(path), overrides), path)
    sample = question_about(question, [image])
    begin_or_resume(folder, demo.model_dump(exclude={"teraflops", "seconds"}))

    data, cache = folder / "data", FeatureCache(folder=str(folder / "features"), max_gb=2)
    alike = {"teacher": demo.model.vision, "feature_cache": cache.model_dump()}
    stages = {name: stage_of(name, getattr(demo, name) | alike, data / name, folder) for name in ("stage1", "stage2")}
    training = Training("Training: the merger from descriptions, then the LM too", folder, demo.model, stages)
    dtype = getattr(torch, stages["stage1"].dtype)
    if not training.export.exists():
        minutes = math.ceil((demo.seconds + demo.teraflops / teraflops_a_second(dtype)) / 60)
        log.print(
            f"On this machine it takes about {minutes} minutes, in {stages['stage1'].dtype}, and a download of 0.5 GB."
        )
    caps = demo.model.model_dump(include={"max_pixels"}, exclude_none=True)
    stock = Answerer(ModelSource(demo.model.vision), dtype, cache=cache, **caps)

    def steps() -> Iterator[Step]:
        if not training.began:
            yield Action("Drawing pictures", partial(make_data, demo, folder))
            yield Labelling(
                Labeller(stock, max_new_tokens=demo.description_tokens), data / "unanswered", data / "stage1"
            )
        yield training
        ours = Answerer(ModelSource(str(training.export)), dtype, cache=cache, **caps)
        smaller = stock.at(shrink=ours.source.config.block_size / stock.source.config.block_size)
        test = Store(data / "stage2", "held_out"), Protocol(batch_size=32, max_new_tokens=8, blind=True)
        models = {"stock": stock, "smaller pictures": smaller, "TTR+conv": ours}
        scorings = {name: Scoring(model, test, folder / "evaluations", name) for name, model in models.items()}
        yield from scorings.values()
        yield Action("The scores", partial(report_on, scorings, folder))
        yield Action(f"{image.name}: {question}", partial(answer, "The stock model", stock, sample))
        answer("With TTR+conv", ours, sample)

    Runner().run(steps())
    shutil.rmtree(cache.folder, ignore_errors=True)
    out.print(f"\nGo on with: vlm-merger ask {shlex.quote(str(training.export))} --image YOUR.jpg")
