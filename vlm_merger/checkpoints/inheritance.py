"""Mergers that start as their source's own: which can, and the record of it that a model's folder keeps."""

from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

import torch

from vlm_merger.families import family_of
from vlm_merger.model.errors import UserError
from vlm_merger.model.merger import MergerSpec
from vlm_merger.model.vlm import VLM, MergerConfig
from vlm_merger.support.files import read_versioned, write_json

FILE = "inheritance.json"
FORMAT_VERSION = 1
USUAL_SCALE = 0.1  # inherited weights of this size learn at `lr`, so at 1e-3 a step is 1% of their size


class Inheritance(TypedDict):
    """It lies beside the config, since a stock config has no place for it."""

    format_version: int
    size: int  # of the source's blocks
    scale: float  # the root mean square of the inherited matrices


class CannotInherit(UserError):
    pass


def hidden_width(config: MergerConfig) -> int | None:
    """Of its mergers' projector. None where that is one linear."""
    with torch.device("meta"):
        merger = next(iter(family_of(config.model_type).new_mergers(config).values()))
    return getattr(getattr(merger, "linear_fc1", None), "out_features", None)


def inheriting_spec(config: MergerConfig, source: MergerConfig) -> MergerSpec:
    """The merger of `config`, with room for that of `source`."""
    spec = config.spec
    theirs = source.spec
    if not theirs.concatenates:
        raise CannotInherit(f"Only an mlp merger can be inherited, and the source has {theirs.kind}.")
    if not spec.concatenates:
        return replace(spec, stock={"size": source.block_size, "projector_width": theirs.projector_width})
    width = hidden_width(config)
    least = hidden_width(source)
    if width and not least:
        raise CannotInherit("The source's merger is one linear, which two layers cannot inherit. Drop projector_width.")
    if not least or (width or 0) >= least:
        return spec
    if spec.projector_width:
        raise CannotInherit(f"To inherit, projector_width must be at least the source's, which is {least}.")
    return replace(spec, projector_width=least)


def is_inherited(name: str, spec: MergerSpec) -> bool:
    """Of a merger's parameter, in a model that inherited."""
    return not spec.stock or ".stock." in name


def inheritance_of(model: VLM, source: MergerConfig) -> Inheritance:
    """What is zero was not inherited, and an MLP's spare hidden units are of about the others' size."""
    matrices = [
        weight.detach().float()
        for merger in model.mergers
        for name, weight in merger.named_parameters(prefix="merger")
        if weight.ndim == 2 and is_inherited(name, model.config.spec)
    ]
    mean_square = sum(float(m.square().sum()) for m in matrices) / sum(int(m.count_nonzero()) for m in matrices)
    return Inheritance(format_version=FORMAT_VERSION, size=source.block_size, scale=float(f"{mean_square**0.5:.3g}"))


def read_inheritance(folder: Path) -> Inheritance | None:
    if not (folder / FILE).exists():
        return None
    return cast(Inheritance, read_versioned(folder / FILE, FORMAT_VERSION, "size", "scale"))


def write_inheritance(folder: Path, inheritance: Inheritance | None) -> None:
    if inheritance:
        write_json(folder / FILE, inheritance)
