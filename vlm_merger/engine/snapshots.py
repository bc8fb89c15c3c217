"""Saves and restores an engine as whole, named float32 tensors in safetensors files.

So a checkpoint holds no pickle, and does not depend on the number of ranks or the ZeRO stage.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from vlm_merger.checkpoints.record import Record
from vlm_merger.checkpoints.runs import Checkpoint, checksum, commit, scratch_of
from vlm_merger.engine.optimizer import Engine
from vlm_merger.engine.ranks import Ranks
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import sync

MOMENTS = ("exp_avg", "exp_avg_sq")
FILE_BYTES = 2**31  # what a rank holds in host memory at a time
Parameters = dict[str, nn.Parameter]


def write_in_turns(folder: Path, kind: str, tensors: Iterator[tuple[str, Tensor]], ranks: Ranks) -> str | None:
    """The ranks take turns to keep a tensor. A failure is returned, since the others still need this rank to gather."""
    loads = [0] * ranks.count
    failure = None
    held: dict[str, Tensor] = {}

    def flush() -> None:
        nonlocal failure
        try:
            if held and failure is None:
                path = folder / f"{kind}-{ranks.rank}-{loads[ranks.rank]}.safetensors"
                save_file(held, path, {name: checksum(tensor) for name, tensor in held.items()})
                path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to the user
                sync(path)
        except (OSError, SafetensorError) as error:
            failure = str(error)
        held.clear()

    for name, tensor in tensors:
        writer = loads.index(min(loads))
        loads[writer] += tensor.nbytes
        if writer == ranks.rank:
            held[name] = tensor.to("cpu", copy=True).contiguous()
            if sum(kept.nbytes for kept in held.values()) >= FILE_BYTES:
                flush()
    flush()
    return failure


def save(engine: Engine, parameters: Parameters, folder: Path, record: Record, ranks: Ranks) -> None:
    """`parameters` are those that differ from the base model's. All ranks call this."""
    scratch = scratch_of(folder)
    states = engine.adam_states()
    updates = int(states[0]["step"]) if states and record.step < record.steps else 0  # nothing resumes from the end
    weights = ((name, engine.whole(parameter)) for name, parameter in parameters.items())
    moments = (
        (f"{name}:{moment}", engine.whole(parameter, moment))
        for name, parameter in parameters.items()
        for moment in MOMENTS
        if parameter.requires_grad and updates
    )
    try:
        with ranks.together():
            scratch.mkdir(exist_ok=True)
        weights_failure = write_in_turns(scratch, "weights", weights, ranks)
        optimizer_failure = write_in_turns(scratch, "optimizer", moments, ranks)
        with ranks.together():
            if weights_failure or optimizer_failure:
                raise UserError(weights_failure or optimizer_failure)
        with ranks.together():
            if ranks.first:
                sync(folder.parent / "metrics.jsonl")
                commit(folder, record.model_copy(update={"updates": updates, "tensors": list(parameters)}))
    except UserError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise UserError(
            f"Could not save {folder}: {error}. If the disk is full, free some space and run the same command again. "
            "The earlier checkpoints are intact."
        ) from None


@torch.no_grad()
def load_weights(parameters: Parameters, checkpoint: Checkpoint) -> None:
    """Before the engine takes the model."""
    if set(checkpoint.record.tensors) != parameters.keys():
        raise UserError(f"{checkpoint.folder} holds other tensors than this run trains.")
    for name, tensor in checkpoint.tensors("weights"):
        parameters[name].copy_(tensor)


def load_optimizer(engine: Engine, parameters: Parameters, checkpoint: Checkpoint, ranks: Ranks) -> None:
    """After one idle step, which makes Adam create the states that this overwrites."""
    for state in engine.adam_states():
        state["step"].fill_(checkpoint.record.updates)
    for name, tensor in checkpoint.tensors("weights"):
        if parameters[name].requires_grad:
            engine.put(parameters[name], tensor.to(ranks.device))
    for key, tensor in checkpoint.tensors("optimizer"):
        name, _, moment = key.partition(":")
        engine.put(parameters[name], tensor.to(ranks.device), moment)
