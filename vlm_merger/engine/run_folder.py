"""A run's folder: whose it is (run.json), and what each step did (metrics.jsonl)."""

import json
import math
from pathlib import Path
from statistics import mean
from typing import Any, TypeVar

from vlm_merger.checkpoints.runs import checkpoint_folders, clear_unfinished, set_damaged_aside
from vlm_merger.engine.config import RunConfig
from vlm_merger.engine.ranks import fast_dtype, usable_gpus
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_file, digest, read_versioned, write_json
from vlm_merger.support.ownership import RUN, require_ours
from vlm_merger.support.settings import merge

Config = TypeVar("Config", bound=RunConfig)
FORMAT_VERSION = 1
CURVE_POINTS = 100
# What a change means, for the keys of an identity that hold a hash.
HASHED = {
    "model": "the model is another",
    "model_settings": "the model's config or tokenizer is another",
    "teacher": "the teacher is another",
    "teacher_settings": "the teacher's config or resolution is another",
    "data": "the data is another",
    "media": "the pictures or videos are others",
}


def read_run(out: Path) -> dict[str, Any]:
    return read_versioned(out / "run.json", FORMAT_VERSION, "identity", "config")


def run_to_resume(out: Path) -> dict[str, Any] | None:
    """Its run.json. Until its first checkpoint a run has nothing to lose, and may start over as another."""
    return read_run(out) if checkpoint_folders(out) and (out / "run.json").exists() else None


def settled(config: Config, dtype: str | None = None) -> Config:
    """What is left to `auto` stays as the run began, under any release. A new run takes `dtype`, or the device's."""
    began = run_to_resume(Path(config.out))
    return config.as_begun(began["config"]) if began else config.with_dtype(dtype or device_dtype())


def device_dtype() -> str:
    usable_gpus()  # it must come before CUDA starts
    return fast_dtype()


def differences(before: Any, now: Any, key: str = "") -> list[str]:
    """In words. A key that only `now` has is no difference: an earlier release did not know it."""
    if isinstance(before, dict) and isinstance(now, dict):
        found = []
        for name in before:
            found += differences(before[name], now.get(name), f"{key}.{name}" if key else name)
        return found
    if before == now:
        return []
    return [HASHED.get(key) or f"{key} was {before} and is now {now}"]


def require_same(out: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """The guard of every run that has a checkpoint."""
    changed = differences(before, now)
    if changed and checkpoint_folders(out):
        raise UserError(f"{out} cannot be resumed: {'; '.join(changed)}. Restore that, or choose another out.")


def claim(out: Path, config: RunConfig, identity: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Refuses another run's folder, and clears what a killed run left half done.

    `defaults` are the values of the keys that an identity may leave out.
    """
    require_ours(out, RUN)
    run = {"format_version": FORMAT_VERSION, "identity": identity, "config": config.model_dump()}
    if (out / "run.json").exists():
        began = read_run(out)
        require_same(out, merge(defaults, began["identity"]), merge(defaults, identity))
        if checkpoint_folders(out) and first_identity(began) != identity:
            run["began_as"] = first_identity(began)
    write_json(out / "run.json", run)
    clear_unfinished(out)
    set_damaged_aside(out)


def first_identity(run: dict[str, Any]) -> dict[str, Any]:
    """Before a later release added to it."""
    return run.get("began_as") or run["identity"]


def tracking_id(out: Path) -> str:
    """The run's id at Weights & Biases."""
    return digest(out.resolve(), first_identity(read_run(out)))


def read_metrics(out: Path) -> list[dict[str, Any]]:
    path = out / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"}\n")]  # a kill may cut the last one short


def loss_curve(out: Path) -> list[tuple[int, float]]:
    """Steps, each with the mean loss since the one before."""
    lines = [line for line in read_metrics(out) if line["loss"] is not None]
    width = max(1, math.ceil(len(lines) / CURVE_POINTS))
    spans = [lines[start : start + width] for start in range(0, len(lines), width)]
    return [(span[-1]["step"], round(mean(line["loss"] for line in span), 5)) for span in spans]


def held_out_curve(out: Path) -> list[tuple[int, float]]:
    """Steps, each with the mean of the sources' validation losses."""
    found = [(line["step"], [*line.get("validation", {}).values()]) for line in read_metrics(out)]
    return [(step, round(mean(losses), 5)) for step, losses in found if losses and None not in losses]


def rewind_metrics(out: Path, step: int) -> None:
    """Drops the steps that will be run again."""
    with atomic_file(out / "metrics.jsonl") as scratch:
        scratch.write_text("".join(json.dumps(line) + "\n" for line in read_metrics(out) if line["step"] <= step))


def append_metrics(out: Path, metrics: dict[str, Any]) -> None:
    with (out / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(metrics, allow_nan=False) + "\n")
