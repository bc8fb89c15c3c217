"""Our models, and stock Qwen3-VL as their baseline, inside lmms-eval."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lmms_eval.api.model import lmms
from PIL import Image, ImageFile

from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import Reader, thumbnails_of
from vlm_merger.data.media_files import Roots
from vlm_merger.data.reading.media_entries import media_of, with_frames
from vlm_merger.data.sample import BadRow, Media, Sample, Turn
from vlm_merger.evaluation.answering import Answerer, picture_of
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.prefill import some_of
from vlm_merger.evaluation.questions import Question
from vlm_merger.evaluation.statistics import hashes_of
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import spread
from vlm_merger.support.reuse import Kept

DEFAULT_NEW_TOKENS = 1024
WINDOW_BYTES, SHOWN_ROWS = 2**32, 32


def media_in(part: dict[str, Any]) -> Media:
    source = part.get("url")
    clipped = isinstance(source, dict) or part.get("start_time") is not None or part.get("end_time") is not None
    if part["type"] not in ("image", "video") or clipped:
        raise BadRow("unsupported content", "only text, pictures and whole videos are read")
    if isinstance(source, Image.Image):
        return picture_of(source)
    return with_frames(media_of(part["type"], source), Path())


def sample_of(messages: list[dict[str, Any]]) -> Sample:
    sample = Sample([])
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        sample.turns.append(Turn(message["role"], [part["text"] if part["type"] == "text" else None for part in parts]))
        sample.media += [media_in(part) for part in parts if part["type"] != "text"]
    return Reader().measure_sample(sample)


def rows_to_show(requests: list[Any]) -> set[tuple[int, str]]:
    """Some from all over each task, and the same for every model."""
    rows = defaultdict(list)
    for row, task in sorted(request.args[3:5] for request in requests):
        rows[task].append(row)
    return {(found[place], task) for task, found in rows.items() for place in spread(len(found), SHOWN_ROWS)}


def refusal(request: Any, fault: BadRow) -> UserError:
    return UserError(f"{request.args[4]}, row {request.args[3]}: {fault}")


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
        ranks: int | str | None = None,
        progress: str | Path | Kept | None = None,
        system_prompt: str | None = None,
        **resolution: Any,
    ) -> None:
        """`resolution` takes an elastic model's size and video_size, and the fields of `Resolution`.

        Without `ranks` or a `device`, it uses every GPU. Answers are kept in the folder `progress`, and found again.
        """
        super().__init__()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("The adapter starts a process for each GPU by itself. Run it without a launcher.")
        if not isinstance(pretrained, Answerer):
            source = ModelSource(str(pretrained), trust_remote_code)
            if device not in (None, "cuda"):
                ranks = ranks or 1
            ranks = int(ranks) if ranks else None
            pretrained = Answerer(source, getattr(torch, dtype) if dtype else None, device, ranks=ranks, **resolution)
        self.answerer, self.batch_size = pretrained, int(batch_size)
        self.device = torch.device(pretrained.lazy.device)
        self.max_new_tokens = max_new_tokens and int(max_new_tokens)  # in place of each task's own
        self.pictures: dict[str, dict[str, list[str]]] = {}  # by task and row: small copies, for `compare`
        self.hashes: dict[str, dict[str, list[str]]] = {}  # by task and row: what tells its pictures from others
        self.cut = 0  # answers that hit the limit
        self.opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.visual_tokens: list[int] = []  # of each question
        self.timed: list[Question] = []  # some of each window, for the time to the first token
        self.kept = progress if isinstance(progress, Kept) else Kept(Path(progress).expanduser() if progress else None)

    def generate_until(self, requests: list[Any]) -> list[str]:
        for settings in (request.args[2] for request in requests):
            if settings.get("do_sample") and settings.get("temperature") != 0:
                raise UserError("This task samples its answers, and the adapter is greedy. Pass do_sample=False.")
        answers: list[str] = []
        shown = rows_to_show(requests)
        for window in self.windows(requests):
            questions = [question for _, question in window]
            title = f"Answering from {len(answers):,} of {len(requests):,}"
            outcomes = ask_all(self.answerer, questions, self.batch_size, title, self.kept)
            self.visual_tokens += [outcome.tokens for outcome in outcomes]
            self.timed += some_of(questions)
            for (request, question), (answer, cut, _, fault) in zip(window, outcomes, strict=True):
                if fault:
                    raise refusal(request, fault)
                row = request.args[3:5]
                self.hashes.setdefault(row[1], {})[str(row[0])] = hashes_of(question.sample, question.roots)
                if row in shown:
                    self.pictures.setdefault(row[1], {})[str(row[0])] = thumbnails_of(question.sample, Roots())
                # lmms-eval adds the blank line as a stop by itself; it would cut off a chat model's reasoning.
                stops = request.args[2].get("until") or []
                stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop and stop != "\n\n"]
                answers.append(min([answer, *(answer.partition(stop)[0] for stop in stops)], key=len))
                self.cut += cut and answers[-1] == answer
        return answers

    def question(self, request: Any) -> Question:
        ImageFile.LOAD_TRUNCATED_IMAGES = True  # as lmms-eval has it for its tasks' pictures; our reader undoes it
        _, to_messages, settings, doc_id, task, split = request.args
        limit = self.max_new_tokens or settings.get("max_new_tokens", DEFAULT_NEW_TOKENS)
        try:
            messages = to_messages(self.task_dict[task][split][doc_id])
            if messages[0]["role"] != "system":
                messages = self.opening + messages
            return Question(sample_of(messages), Roots(), limit)
        except BadRow as fault:
            raise refusal(request, fault) from None

    def windows(self, requests: list[Any]) -> Iterator[list[tuple[Any, Question]]]:
        """The tasks hand over their pictures decoded, so only some are held at a time."""
        window, held = [], 0
        for request in requests:
            question = self.question(request)
            window.append((request, question))
            held += sum(len(media.places[0].get("data", b"")) for media in question.sample.media)
            if held > WINDOW_BYTES:
                yield window
                window, held = [], 0
        yield window

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise UserError("The adapter writes answers; it does not run tasks that rank them by likelihood.")

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise UserError("The adapter does not run multi-round tasks.")
