"""Needle problems, and the seeded prose that hides them."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice, product
from random import Random
from typing import NamedTuple
from uuid import UUID

from transformers import PreTrainedTokenizerFast

from vlm_merger.model.errors import UserError

ADJECTIVES = """amber bitter brave calm clever cold crooked dark distant dusty eager empty faint gentle golden heavy
hollow humble idle narrow noisy pale patient plain proud quiet rough rusty shy silver slow warm""".split()  # noqa: SIM905
NOUNS = """anchor baker barn bell bridge candle castle cloud farmer ferry field forest garden harbour hill horse kettle
ladder lamp market meadow mill orchard painter river road sailor shepherd stone tower valley wagon""".split()  # noqa: SIM905
VERBS = "carries crosses faces finds follows guards hides leaves passes reaches remembers watches".split()  # noqa: SIM905
TEMPLATES = (
    "The {a} {n} {v} the {m}.",
    "At dawn the {n} {v} the {a} {m}, and nobody knows why.",
    "In winter the {n} is {a}, but the {m} is not.",
    "People say that the {n} {v} the {m} every year.",
    "There is more than one {a} {n} on the way to the {m}.",
    "When the {n} {v} the {m}, the day grows {a}.",
)
SENTENCES = 40  # in an essay


def essays(count: int, seed: int | str) -> Iterator[str]:
    rng = Random(f"essays {seed}")
    for _ in range(count):
        yield " ".join(
            rng.choice(TEMPLATES).format(
                a=rng.choice(ADJECTIVES), n=rng.choice(NOUNS), m=rng.choice(NOUNS), v=rng.choice(VERBS)
            )
            for _ in range(SENTENCES)
        )


class NeedleTask(NamedTuple):
    in_text: bool = True  # or else in one sentence, repeated
    uuid: bool = False  # or else seven digits
    needles: int = 1


TASKS = {
    "single_1": NeedleTask(in_text=False),
    "single_2": NeedleTask(),
    "single_3": NeedleTask(uuid=True),
    "multikey": NeedleTask(needles=4),
}
KEYS = [f"{adjective} {noun}" for adjective, noun in product(ADJECTIVES, NOUNS)]
FILLER = " The tide comes in. The tide goes out."
NEEDLE = " The code of {} is"
QUESTION = "\nRecall: The code of {} is"
ANSWER = " {}."


class TooShort(UserError):
    pass


class NeedleQuestion(NamedTuple):
    text: str
    reference: str
    answer: slice  # its place in the problem's tokens
    distance: int  # the tokens between the needle and the answer


class Problem(NamedTuple):
    tokens: list[int]
    questions: list[NeedleQuestion]


def draw_value(task: NeedleTask, rng: Random) -> str:
    return str(UUID(int=rng.getrandbits(128), version=4) if task.uuid else rng.randrange(10**6, 10**7))


def wording() -> Iterator[str]:
    """For a new tokenizer to learn."""
    return (FILLER + NEEDLE.format(key) + QUESTION.format(key) for key in KEYS)


class Needles:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.full_stops = {number for token, number in tokenizer.get_vocab().items() if token.endswith(".")}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text).ids

    def problem(
        self, task: NeedleTask, text: list[int], length: int, rng: Random, asked: int = 1, gap: int = 0
    ) -> Problem:
        """A haystack from `text` with needles between its sentences, then `asked` of them, each with its answer.

        At least `gap` tokens of haystack follow every needle.
        """
        keys = rng.sample(KEYS, task.needles)
        values = {key: draw_value(task, rng) for key in keys}
        answers = {key: self.encode(ANSWER.format(values[key])) for key in keys}
        needles = {key: self.encode(NEEDLE.format(key)) + answers[key] for key in keys}
        prompts = {key: self.encode(QUESTION.format(key)) for key in rng.sample(keys, min(asked, len(keys)))}
        needed = sum(map(len, needles.values())) + sum(len(prompts[key]) + len(answers[key]) for key in prompts)
        if needed + gap > length:
            raise TooShort(f"{length} tokens are too few: the needles and questions take {needed}, the gap {gap}.")

        haystack = list(islice(cycle(text if task.in_text else self.encode(FILLER)), length - needed))
        stops = [0, *(at + 1 for at, token in enumerate(haystack[: len(haystack) - gap]) if token in self.full_stops)]
        tokens, ends, start = [], {}, 0
        for key, stop in zip(keys, sorted(rng.choices(stops, k=len(keys))), strict=True):
            tokens += haystack[start:stop] + needles[key]
            ends[key] = len(tokens)
            start = stop
        tokens += haystack[start:]

        questions = []
        for key, prompt in prompts.items():
            tokens += prompt
            place = slice(len(tokens), len(tokens) + len(answers[key]))
            questions.append(NeedleQuestion(QUESTION.format(key).strip(), values[key], place, len(tokens) - ends[key]))
            tokens += answers[key]
        return Problem(tokens, questions)

    def training_problem(self, text: list[int], rng: Random) -> Problem:
        """Of any task that fits in the place of `text`. It asks for every needle, if there is room."""
        for task in rng.sample(list(TASKS.values()), len(TASKS)):
            for asked in range(task.needles, 0, -1):
                with suppress(TooShort):
                    return self.problem(task, text, len(text), rng, asked)
        raise TooShort(f"No needle fits in {len(text) - 1} tokens. Raise length or ramp.start.")
