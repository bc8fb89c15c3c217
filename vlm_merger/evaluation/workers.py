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
from typing import TYPE_CHECKING, Any

import torch

from vlm_merger.checkpoints.features import FeatureCache, cache_features, cache_of
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.engine.ranks import ignore_stops
from vlm_merger.evaluation.questions import Outcome, Question
from vlm_merger.model.errors import UserError, is_users
from vlm_merger.model.sizing import Resolution
from vlm_merger.support.processes import exit_without_teardown

if TYPE_CHECKING:
    from vlm_merger.evaluation.answering import Answerer


@dataclass(frozen=True)
class Request:
    model: tuple[str, int | None, str | None, torch.dtype, str]  # its name, fixed size, base folder, dtype and device
    sizes: tuple[int, int | None]
    resolution: Resolution
    cache: FeatureCache | None
    questions: list[Question]
    batch_size: int


class Worker:
    """It ends with this object, or with this process."""

    def __init__(self, device: str) -> None:
        self.device, (self.connection, theirs) = device, Pipe()
        with theirs:
            command = sys.executable, "-m", __name__, str(theirs.fileno())
            alike = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | alike)
        self.stop = weakref.finalize(self, end, self.process)

    def answer(self, like: "Answerer", questions: list[Question], batch_size: int) -> list[Outcome]:
        source, preprocessing = like.source, like.preprocessing
        model = source.name, source.size, source.base_folder, like.model.dtype, self.device
        sizes, resolution = (preprocessing.size, preprocessing.video_size), preprocessing.pixels.resolution
        try:
            self.connection.send(Request(model, sizes, resolution, cache_of(like.model.tower), questions, batch_size))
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


def serve(connection: Connection) -> None:
    from vlm_merger.evaluation.answering import Answerer

    loaded = None
    while True:
        request: Request = connection.recv()
        try:
            if not loaded:
                name, size, base, dtype, device = request.model
                if device != "cpu":
                    torch.cuda.set_device(device)
                # The first process has already accepted whatever code the model carries.
                loaded = Answerer(ModelSource(name, True, size, base), dtype, device, *request.sizes)
            if request.cache and not cache_of(loaded.model.tower):
                cache_features(loaded.model.tower, request.cache)
            if loaded.preprocessing.pixels.resolution != request.resolution:
                loaded = loaded.at(**vars(request.resolution))
            connection.send(loaded.answer_unit(request.questions, request.batch_size))
        except Exception as error:
            if not is_users(error):
                raise
            connection.send(str(error))


if __name__ == "__main__":
    ignore_stops()
    with exit_without_teardown(), suppress(EOFError, ConnectionError):  # by which the first process has gone
        serve(Connection(int(sys.argv[1])))
