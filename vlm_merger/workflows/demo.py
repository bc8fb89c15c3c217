"""The demos whose mergers start from noise: assemble, both stages, export, evaluate."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vlm_merger.checkpoints.assemble import Assembly, assemble
from vlm_merger.checkpoints.export import export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODEL, write_random_model
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic.sets import synthesise_mixture
from vlm_merger.engine.ranks import fast_dtype
from vlm_merger.estimates.budget import budget
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.result import Evaluation
from vlm_merger.evaluation.scoring import Protocol, evaluate
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.reports.budget import render
from vlm_merger.support.files import read_json, require_empty, write_json
from vlm_merger.support.settings import Settings, find_config, merge, read_yaml, validate
from vlm_merger.support.terminal import log, out
from vlm_merger.training.config import StageConfig
from vlm_merger.training.train import train


class DemoStage(Settings):
    rows: dict[str, int]  # by kind of synthetic set
    captions: bool = False
    changes: dict[str, Any]  # to the paper's config


class Demo(Settings):
    model: Assembly
    held_out: dict[str, int]
    stage1: DemoStage
    stage2: DemoStage


@dataclass
class Headings:
    began: float

    def __call__(self, text: str) -> None:
        log.print(f"\n[{time.monotonic() - self.began:4.0f} s] {text}", style="bold")


def begin_or_resume(folder: Path, settings: dict[str, Any]) -> None:
    """The folder must be empty, or hold a demo with these very settings."""
    if not (note := folder / "demo.json").exists() or read_json(note) != settings:
        require_empty(folder)
        write_json(note, settings)


def began_from_scratch(folder: Path) -> bool:
    note = folder / "demo.json"
    return note.exists() and read_json(note).get("model", {}).get("llm") is not None


def run_demo(folder: Path, tiny: bool) -> Evaluation:
    """The same call again goes on where it stopped."""
    path, heading = find_config("demo/tiny" if tiny else "demo/small"), Headings(time.monotonic())
    demo = validate(Demo, read_yaml(path), path)
    begin_or_resume(folder, demo.model_dump())
    dtype = "float32" if tiny else fast_dtype()

    heading("Assembling the model")
    model = folder / "model"
    if demo.model.vision == RANDOM_MODEL:
        demo.model.vision = str(folder / RANDOM_MODEL)
        write_random_model(Path(demo.model.vision))
    if not model.exists():
        assemble(demo.model, model)

    for seed, (name, stage) in enumerate([("stage1", demo.stage1), ("stage2", demo.stage2)]):
        heading(f"Making the data for {name}")
        synthesise_mixture(data := folder / "data" / name, stage.rows, demo.held_out, seed, stage.captions)
        heading(f"Training {name}")
        places = {"model": str(model), "data": str(data), "out": str(folder / name), "dtype": dtype}
        changes = stage.changes | places | {"caps": "model"}
        train(validate(StageConfig, merge(read_yaml(find_config(name)), changes), path))
        model = folder / name
        if not (checkpoint := ModelSource(str(model)).checkpoint) or not checkpoint.finished:
            raise UserError("The demo was stopped. The same command resumes it.")

    heading("Exporting")
    if not (folder / "export").exists():
        export(ModelSource(str(model)), folder / "export")
    heading("Evaluating the export on held-out rows")
    answerer = Answerer(ModelSource(str(folder / "export")), getattr(torch, dtype))
    result = evaluate(answerer, Store(data, "held_out"), Protocol(batch_size=32, max_new_tokens=8, blind=True))
    write_json(folder / "eval.json", result)
    heading("Done")
    show(result, folder)
    return result


def show(result: Evaluation, folder: Path) -> None:
    for source, scores in result["sources"].items():
        out.print(f"{source}: {scores['accuracy']:.2f} on {scores['questions']} questions")
        for row in [row for row in result["rows"] if row["source"] == source][:3]:
            verdict = "right" if row["exact_match"] else f"wrong: {row['reference']}"
            out.print(f"  {row['question']} → {row['answer']} ({verdict})")
    out.print(
        f"accuracy {result['accuracy']:.3f}; with the media shuffled between rows, {result['blind_accuracy']:.3f}"
    )
    out.print("\nAt the 4B model's shapes, a picture of 1152×1152 costs:")
    workload = Workload.of([[parse_size("1152x1152", "image", 0)]])
    out.print(render(budget(workload, Shapes(), Resolution())))
    picture = folder / "data" / "stage2-words" / "media" / "held_out-0-0.png"
    out.print(f'\nTry: vlm-merger ask {folder / "export"} --image {picture} "What word?"')
