"""What a model's prompts cost: their visual tokens, and the measured time to the first token."""

import platform
import random
import time
from collections.abc import Callable, Sequence
from statistics import mean
from typing import TypedDict

import torch

from vlm_merger.data.encoding import Encoded
from vlm_merger.model.vlm import VLM

TIMED_PROMPTS, REPEATS = 8, 3
ENOUGH_SECONDS = 20  # after which a warm-up no longer shows, and no further round begins


class Timing(TypedDict):
    ms: float
    machine: str


class Meter:
    """Keeps an even sample of the prompts that pass. It follows their order alone, so all models keep the same ones."""

    def __init__(self) -> None:
        self.count = self.visual_tokens = 0
        self.chosen: list[Callable[[], Encoded]] = []
        self.random = random.Random(0)

    @property
    def kept(self) -> list[Encoded]:
        return [encode() for encode in self.chosen]

    def note(self, prompt: Encoded) -> None:
        self.note_later(lambda: prompt, prompt.visual_tokens)

    def note_later(self, encode: Callable[[], Encoded], visual_tokens: int) -> None:
        """For a prompt that is encoded only if it is kept."""
        self.count += 1
        self.visual_tokens += visual_tokens
        if len(self.chosen) < TIMED_PROMPTS:
            self.chosen.append(encode)
        elif (place := self.random.randrange(self.count)) < TIMED_PROMPTS:
            self.chosen[place] = encode


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (
        f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    )


def time_prefill(model: VLM, first_token: Callable[[Encoded], object], prompts: Sequence[Encoded]) -> Timing:
    """The mean over the prompts, each alone and at its best. `first_token` must wait for the device."""

    def seconds(prompt: Encoded) -> float:
        began = time.perf_counter()
        first_token(prompt)
        return time.perf_counter() - began

    rounds: list[list[float]] = []
    while len(rounds) < REPEATS and sum(map(sum, rounds)) < ENOUGH_SECONDS:
        rounds.append([seconds(prompt) for prompt in prompts])
    return {"ms": 1000 * mean(map(min, zip(*rounds, strict=True))), "machine": machine(model.device)}
