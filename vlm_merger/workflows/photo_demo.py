"""The default demo: TTR+conv goes into a pretrained model, which then answers about a photograph from fewer tokens."""

import json
import math
import random
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import torch

from vlm_merger.api import making
from vlm_merger.api.results import Compared
from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.mixture import Mixture
from vlm_merger.data.prepare import Options, mixture_of, prepare
from vlm_merger.data.sample import Sample
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic import scenes
from vlm_merger.data.synthetic.sets import sources_of
from vlm_merger.engine.ranks import Ranks, fast_dtype
from vlm_merger.evaluation.answering import question_about
from vlm_merger.evaluation.labelling import Labeller
from vlm_merger.evaluation.scoring import Protocol
from vlm_merger.model.errors import UserError
from vlm_merger.reports.arms import Arm, by_arms, caveats_of
from vlm_merger.reports.compare import summarise
from vlm_merger.reports.page import write_report
from vlm_merger.reports.results import read_result
from vlm_merger.support.files import atomic_folder, read_json, write_json
from vlm_merger.support.ownership import COMPARISON, claimed, claimed_file, is_result
from vlm_merger.support.settings import Settings, find_config, override, read_yaml, validate
from vlm_merger.support.terminal import log, out
from vlm_merger.workflows.demo import Headings, begin_or_resume
from vlm_merger.workflows.scorer import Loader, Scorer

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
            rows["described"] += [{"image": name, "question": DESCRIBE}] * (split == "train")
    for name, lines in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))


@dataclass
class Steps:
    """Each passes over what is already done."""

    demo: PhotoDemo
    folder: Path
    dtype: str

    def __post_init__(self) -> None:
        self.cache = FeatureCache(folder=str(self.folder / "features"), max_gb=2)
        self.stock, self.load = ModelSource(self.demo.model.vision), Loader(getattr(torch, self.dtype), self.cache, 1)
        self.caps = self.demo.model.model_dump(include={"max_pixels"}, exclude_none=True)

    def make_data(self) -> None:
        data, pictures = self.folder / "data", self.folder / "pictures"
        if not pictures.exists():
            with atomic_folder(pictures) as scratch:
                draw_pictures(scratch, self.demo.rows)
        if not (data / "stage1" / "manifest.json").exists():
            prepare(Mixture(sources=sources_of(pictures, "drawn pictures")), Path(), data / "stage2")
            prepare(*mixture_of([str(pictures / "described.jsonl")]), data / "unanswered", Options(unanswered=True))
            labeller = Labeller(self.load(self.stock, self.caps), max_new_tokens=self.demo.description_tokens)
            labeller.label([Store(data / "unanswered"), Store(data / "unanswered", "held_out")], data / "stage1")
            self.load.release()

    def train(self, stage: str, model: str) -> None:
        places = {"model": self.folder / model, "data": self.folder / "data" / stage, "out": self.folder / stage}
        alike = {"teacher": self.stock.name, "dtype": self.dtype, "feature_cache": self.cache.model_dump()}
        if not making.train(stage, **getattr(self.demo, stage) | places | alike).finished:
            raise UserError("The demo was stopped. The same command resumes it.")

    def judge(self, ours: ModelSource) -> Compared:
        store = Store(self.folder / "data" / "stage2", "held_out")
        smaller = {"shrink": ours.config.block_size / self.stock.config.block_size}
        models = {"stock": (self.stock, {}), "smaller pictures": (self.stock, smaller), "TTR+conv": (ours, {})}
        scorer = Scorer(store, self.folder / "evaluations", Protocol(32, 8, blind=True), self.load)
        files = {name: scorer.result(source, self.caps | way) for name, (source, way) in models.items()}
        with claimed_file(self.folder / "eval.json", is_result):
            write_json(self.folder / "eval.json", read_json(files["TTR+conv"]))
        arms = [Arm(name, [read_result(file, "exact_match")]) for name, file in files.items()]
        summary = summarise(arms, "exact_match", "stock")
        caveats = by_arms({arm.name: caveats_of(arm.facts) for arm in arms})
        summary["warnings"] = [text.partition(" --max-new-tokens")[0] for text in caveats]  # the demo has no such flag
        summary["warnings"].append("These few questions are about drawn words and bars, as TTR+conv's training was.")
        with claimed(self.folder, COMPARISON):
            write_report(summary, arms, self.folder)
        return Compared(self.folder, summary)

    def answer(self, name: str, source: ModelSource, sample: Sample) -> None:
        answerer = self.load(source, self.caps)
        (reply,) = answerer.reply([prompt := answerer.encode(sample)], [100])
        out.print(f"\n{name}, from {prompt.visual_tokens} visual tokens:", style="bold")
        out.print(reply.text + " …" * reply.cut)


def run_photo_demo(
    folder: Path, image: Path | None = None, question: str | None = None, overrides: Sequence[str] = ()
) -> Compared:
    """The same call again goes on where it stopped. The photograph is never trained on."""
    path, heading = find_config("demo/photo"), Headings(time.monotonic())
    demo = validate(PhotoDemo, override(read_yaml(path), overrides), path)
    sample = question_about(question := question or DESCRIBE, [image := image or PHOTOGRAPH])
    begin_or_resume(folder, demo.model_dump(exclude={"teraflops", "seconds"}))
    steps = Steps(demo, folder, fast_dtype())
    if not (folder / "export").exists():
        minutes = math.ceil((demo.seconds + demo.teraflops / teraflops_a_second(getattr(torch, steps.dtype))) / 60)
        log.print(f"On this machine it takes about {minutes} minutes, in {steps.dtype}, and a download of 0.5 GB.")
        heading(f"Putting TTR+conv into {demo.model.vision}")
        if not (folder / "model").exists():
            assemble(demo.model, folder / "model")
        heading("Drawing pictures, which the stock model describes")
        steps.make_data()
        heading("Stage 1: the merger learns from the descriptions")
        steps.train("stage1", "model")
        heading("Stage 2: the merger and the language model learn from questions")
        steps.train("stage2", "stage1")
        making.export(folder / "stage2", folder / "export")
    heading("Scoring it beside the stock model and smaller pictures")
    compared = steps.judge(ours := ModelSource(str(folder / "export")))
    out.print(repr(compared))
    heading(f"{image.name}: {question}")
    steps.answer("The stock model", steps.stock, sample)
    steps.answer("With TTR+conv", ours, sample)
    shutil.rmtree(steps.cache.folder, ignore_errors=True)
    heading("Done")
    out.print(f"Go on with: vlm-merger ask {shlex.quote(str(folder / 'export'))} --image YOUR.jpg")
    return compared
