"""Seeded filler text from a small grammar, for haystacks and for runs without a corpus."""

from collections.abc import Iterator
from random import Random

ADJECTIVES = """amber bitter brave calm clever cold crooked dark distant dusty eager empty faint gentle golden heavy
hollow humble idle narrow noisy pale patient plain proud quiet rough rusty shy silver slow warm""".split()  # noqa: SIM905
NOUNS = """anchor baker barn bell bridge candle castle cloud farmer ferry field forest garden harbour hill horse kettle
ladder lamp market meadow mill orchard painter river road sailor shepherd stone tower valley wagon""".split()  # noqa: SIM905
VERBS = "carries crosses faces finds follows guards hides leaves passes reaches remembers watches".split()  # noqa: SIM905
SHAPES = (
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
            rng.choice(SHAPES).format(
                a=rng.choice(ADJECTIVES), n=rng.choice(NOUNS), m=rng.choice(NOUNS), v=rng.choice(VERBS)
            )
            for _ in range(SENTENCES)
        )
