"""Processes that hold a copy of a model, one for each further GPU.

They are started as this module, since multiprocessing would import the user's own script again.
"""

import os
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.engine.ranks import ignore_stops
from vlm_merger.evaluation.answering import Answerer, LazyModel
from vlm_merger.evaluation.questions import Outcome, Question
from vlm_merger.model.errors import UserError, is_users
from vlm_merger.model.sizing import Resolution
from vlm_merger.support.processes import exit_without_teardown


@dataclass(frozen=True)
class Request:
    name: str
    fixed_size: int | None
    base_folder: str | None
    dtype: torch.dtype
    device: str
    cache: FeatureCache | None
    size: int
    video_size: int | None
    resolution: Resolution
    questions: list[Question]
    batch_size: int

    def answerer(self) -> Answerer:
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
        # The first process has already accepted whatever code the model carries.
        source = ModelSource(self.name, True, self.fixed_size, self.base_folder)
        return Answerer(source, self.dtype, self.device, self.size, self.video_size, cache=self.cache)


class Worker:
    """It ends with this object, or with this process."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.connection, theirs = Pipe()
        with theirs:
            command = sys.executable, "-m", __name__, str(theirs.fileno())
            alike = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | alike)
        self.stop = weakref.finalize(self, end, self.process)

    def answer(self, like: Answerer, questions: list[Question], batch_size: int) -> list[Outcome]:
        request = Request(
            name=like.source.name,
            fixed_size=like.source.size,
            base_folder=like.source.base_folder,
            dtype=like.lazy.dtype,
            device=self.device,
            cache=like.lazy.cache,
            size=like.preprocessing.size,
            video_size=like.preprocessing.video_size,
            resolution=like.preprocessing.pixels.resolution,
            questions=questions,
            batch_size=batch_size,
        )
        try:
            self.connection.send(request)
            reply = self.connection.recv()
        except (EOFError, OSError):
            raise UserError(
                f"The process that answers on {self.device} ended with status {self.process.wait()}. If memory ran "
                "out, lower --batch-size or --ranks. The same command resumes."
            ) from None
        if isinstance(reply, str):
            raise UserError(reply)
        return reply


def end(process: subprocess.Popen[Any]) -> None:
    process.kill()
    process.wait()


def workers_of(lazy: LazyModel, wanted: int) -> list[Worker]:
    """The other ranks, which start only once there is work for them."""
    own = torch.device(lazy.device)
    devices = ["cpu"] * lazy.ranks
    if own.type == "cuda":
        index = torch.cuda.current_device() if own.index is None else own.index
        devices = [f"cuda:{number}" for number in range(torch.cuda.device_count()) if number != index]
    devices = devices[: min(max(wanted, 0), lazy.ranks - 1)]
    lazy.workers.extend(Worker(device) for device in devices[len(lazy.workers) :])
    return lazy.workers[: len(devices)]


def serve(connection: Connection) -> None:
    answerer = None
    while True:
        request: Request = connection.recv()
        try:
            answerer = answerer or request.answerer()
            if answerer.preprocessing.pixels.resolution != request.resolution:
                answerer = answerer.at(**vars(request.resolution))
            connection.send(answerer.answer_group(request.questions, request.batch_size))
        except Exception as error:
            if not is_users(error):
                raise
            connection.send(str(error))


if __name__ == "__main__":
    ignore_stops()
    with exit_without_teardown(), suppress(EOFError, ConnectionError):  # by which the first process has gone
        serve(Connection(int(sys.argv[1])))
