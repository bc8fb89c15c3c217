"""Our models, and stock Qwen3-VL as their baseline, inside lmms-eval."""

import io
import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from lmms_eval.api.model import lmms
from PIL import Image, ImageFile

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import Encoded
from vlm_merger.data.locate import with_frames
from vlm_merger.data.media import Reader
from vlm_merger.data.media_entries import media_of
from vlm_merger.data.sample import BadRow, Media, Sample, Turn
from vlm_merger.errors import UserError
from vlm_merger.evaluation.answering import Answerer, batches
from vlm_merger.model.pictures import viewable
from vlm_merger.terminal import progress_bar

DEFAULT_NEW_TOKENS = 1024


def media_in(part: dict[str, Any]) -> Media:
    source = part.get("url")
    clipped = isinstance(source, dict) or part.get("start_time") is not None or part.get("end_time") is not None
    if part["type"] not in ("image", "video") or clipped:
        raise BadRow("unsupported content", "only text, pictures and whole videos are read")
    if not isinstance(source, Image.Image):
        return with_frames(media_of(part["type"], source), Path())
    viewable(source).save(buffer := io.BytesIO(), "BMP")
    return Media("image", [{"data": buffer.getvalue()}])


def sample_of(messages: list[dict[str, Any]]) -> Sample:
    sample = Sample([])
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        sample.turns.append(Turn(message["role"], [part["text"] if part["type"] == "text" else None for part in parts]))
        sample.media += [media_in(part) for part in parts if part["type"] != "text"]
    return Sample(sample.turns, [Reader().measure(media) for media in sample.media])


class Adapter(lmms):
    is_simple = False

    def __init__(
        self,
        pretrained: str | Answerer,
        batch_size: int | str = 16,
        device: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
        max_new_tokens: int | None = None,
        **resolution: Any,
    ) -> None:
        """`resolution` takes an elastic model's size and video_size, and the fields of `Resolution`."""
        super().__init__()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("The adapter runs in one process. To use several GPUs, give each its own tasks.")
        if not isinstance(pretrained, Answerer):
            source = ModelSource(str(pretrained), trust_remote_code)
            pretrained = Answerer(source, getattr(torch, dtype) if dtype else None, device, **resolution)
        self.answerer, self.batch_size, self.device = pretrained, int(batch_size), pretrained.model.device
        self.max_new_tokens = max_new_tokens and int(max_new_tokens)  # in place of each task's own
        self.cut = 0  # answers that hit the limit

    def generate_until(self, requests: list[Any]) -> list[str]:
        answers = []
        with progress_bar() as progress:
            bar = progress.add_task("Answering", total=len(requests))
            for settings, alike in groupby(requests, lambda request: request.args[2]):
                if settings.get("do_sample") and settings.get("temperature") != 0:
                    raise UserError("This task samples its answers, and the adapter is greedy. Pass do_sample=False.")
                # lmms-eval adds the blank line as a stop by itself; it would cut off a chat model's reasoning.
                stops = settings.get("until") or []
                stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop and stop != "\n\n"]
                for batch in batches(self.prompts(alike), self.batch_size):
                    prompts = [prompt for _, prompt in batch]
                    limit = self.max_new_tokens or settings.get("max_new_tokens", DEFAULT_NEW_TOKENS)
                    for answer, cut in self.answerer.reply(prompts, [limit] * len(prompts)):
                        answers.append(min([answer, *(answer.partition(stop)[0] for stop in stops)], key=len))
                        self.cut += cut and answers[-1] == answer
                    progress.advance(bar, len(batch))
        return answers

    def prompts(self, requests: Iterator[Any]) -> Iterator[tuple[None, Encoded]]:
        for request in requests:
            ImageFile.LOAD_TRUNCATED_IMAGES = True  # as lmms-eval has it for its tasks' pictures; our reader undoes it
            _, to_messages, _, doc_id, task, split = request.args
            try:
                yield None, self.answerer.encode(sample_of(to_messages(self.task_dict[task][split][doc_id])))
            except BadRow as fault:
                raise UserError(f"{task}, row {doc_id}: {fault}") from None

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise UserError("The adapter writes answers; it does not run tasks that rank them by likelihood.")

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise UserError("The adapter does not run multi-round tasks.")
