"""The measured time from pixels to the first token."""

import platform
import time
from collections.abc import Sequence
from statistics import mean
from typing import TypedDict

import torch

from vlm_merger.checkpoints.features import uncached
from vlm_merger.data.encoding import Encoded
from vlm_merger.data.media import Reader
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.questions import Outcome, Question, SharedMedia
from vlm_merger.model.sizing import spread
from vlm_merger.support.reuse import Kept, key_of

TIMED_PROMPTS = 8
REPEATS = 3
ENOUGH_SECONDS = 20  # after which a warm-up no longer shows, and no further round begins
ENOUGH_FOR_ONE = 2  # the same for a single question


class Timing(TypedDict):
    ms: float
    machine: str


def machine(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU with {instructions}, threads: {torch.get_num_threads()}"


def some_of(questions: Sequence[Question]) -> list[Question]:
    """By their order alone, so that all models are timed on the same ones."""
    return [questions[number] for number in spread(len(questions), min(len(questions), TIMED_PROMPTS))]


def time_prefill(answerer: Answerer, questions: Sequence[Question], kept: Kept) -> Timing | None:
    """The mean over some of the questions, each alone and at its best. All of them must be readable."""
    timed, where = some_of(questions), machine(answerer.lazy.device)

    def seconds(prompt: Encoded) -> float:
        began = time.perf_counter()
        answerer.generate([prompt], 1)  # it waits for the device
        return time.perf_counter() - began

    def measure() -> Timing:
        prompts = [SharedMedia(answerer.encoder).encode(question) for question in timed]
        rounds: list[list[float]] = []
        with uncached(answerer.model.tower):
            while len(rounds) < REPEATS and sum(map(sum, rounds)) < ENOUGH_SECONDS:
                rounds.append([seconds(prompt) for prompt in prompts])
        return Timing(ms=1000 * mean(map(min, zip(*rounds, strict=True))), machine=where)

    return kept.made(key_of("prefill", answerer, timed, where), measure) if timed else None


def answer_timed(answerer: Answerer, question: Question) -> tuple[Outcome, float]:
    """The answer, and the seconds from the question's files to its first token. An unreadable file raises `BadRow`."""
    encoder, decoder = answerer.encoder, answerer.decoder()
    least = 1 if answerer.lazy.device == "cpu" else 2  # a GPU's first call may compile kernels for many seconds
    times: list[float] = []
    while len(times) < least or (len(times) < REPEATS and sum(times) < ENOUGH_FOR_ONE):
        began = time.perf_counter()
        prompt = answerer.encode(question.sample, Reader(question.roots))
        steps = decoder.steps([prompt], [min(question.limit, answerer.room_after(prompt))])
        first = next(steps)
        times.append(time.perf_counter() - began)
    *_, (ids,) = first, *steps
    return Outcome(encoder.written(ids), encoder.end not in ids, prompt.visual_tokens), min(times)
