"""The demos whose mergers start from noise: assemble, both stages, export, evaluate."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vlm_merger.checkpoints.assemble import Assembly
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODEL, write_random_model
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic.sets import synthesise_mixture
from vlm_merger.engine.run_folder import settled
from vlm_merger.estimates.budget import budget
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.result import Evaluation
from vlm_merger.evaluation.scoring import Protocol
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.sizing import Resolution
from vlm_merger.reports.budget import render
from vlm_merger.support.files import read_json, require_empty, write_json
from vlm_merger.support.settings import Settings, find_config, merge, override, read_yaml, validate
from vlm_merger.support.terminal import out
from vlm_merger.training.config import StageConfig
from vlm_merger.workflows.steps import Action, Runner, Scoring, Step
from vlm_merger.workflows.training import Training


class DemoStage(Settings):
    rows: dict[str, int]  # by kind of synthetic set
    captions: bool = False
    changes: dict[str, Any]  # to the paper's config


class Demo(Settings):
    model: Assembly
    held_out: dict[str, int]
    stage1: DemoStage
    stage2: DemoStage


def begin_or_resume(folder: Path, settings: dict[str, Any]) -> None:
    """The folder must be empty, or hold a demo with these very settings."""
    note = folder / "demo.json"
    if not note.exists() or read_json(note) != settings:
        require_empty(folder)
        write_json(note, settings)


def began_from_scratch(folder: Path) -> bool:
    note = folder / "demo.json"
    return note.exists() and read_json(note).get("model", {}).get("llm") is not None


def stage_of(name: str, changes: dict[str, Any], data: Path, out: Path) -> StageConfig:
    """The paper's config of that name, with the demo's changes."""
    path = find_config(name)
    places = {"model": "", "data": str(data), "out": str(out / name), "caps": "model"}
    return settled(validate(StageConfig, merge(read_yaml(path), changes | places), path))


def run_demo(folder: Path, tiny: bool, overrides: Sequence[str] = ()) -> Evaluation:
    """The same call again goes on where it stopped."""
    path = find_config("demo/tiny" if tiny else "demo/small")
    demo = validate(Demo, override(read_yaml(path), overrides), path)
    begin_or_resume(folder, demo.model_dump())
    if demo.model.vision == RANDOM_MODEL:
        demo.model.vision = str(folder / RANDOM_MODEL)
        write_random_model(Path(demo.model.vision))

    def steps() -> Iterator[Step]:
        stages = {}
        for seed, (name, stage) in enumerate([("stage1", demo.stage1), ("stage2", demo.stage2)]):
            data = folder / "data" / name
            draw = partial(synthesise_mixture, data, stage.rows, demo.held_out, seed, stage.captions)
            yield Action(f"Making the data for {name}", draw)
            stages[name] = stage_of(name, stage.changes | ({"dtype": "float32"} if tiny else {}), data, folder)
        yield Training("Training both stages", folder, demo.model, stages)
        answerer = Answerer(ModelSource(str(folder / "export")), getattr(torch, stages["stage2"].dtype))
        protocol = Protocol(batch_size=32, max_new_tokens=8, blind=True)
        yield Scoring(answerer, (Store(data, "held_out"), protocol), folder, name="eval.json")

    Runner().run(steps())
    result = read_json(folder / "eval.json")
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
