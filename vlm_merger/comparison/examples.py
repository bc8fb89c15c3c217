"""The questions that a report shows, with their pictures and every arm's answer."""

import random
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from vlm_merger.comparison.arms import Arm
from vlm_merger.comparison.results import Answer, evaluated_set
from vlm_merger.comparison.tables import task_title
from vlm_merger.data.thumbnails import thumbnails_of

EXAMPLES = 12


def is_disputed(given: list[Answer]) -> bool:
    return len({answer.text if answer.score is None else answer.score for answer in given}) > 1


def disagreements(
    arms: list[Arm], tasks: list[str], pictures: bool = True, disputed_only: bool = True
) -> list[dict[str, Any]]:
    """Drawn at random, from each task in turn, among the questions that the arms' first seeds score differently.

    A benchmark's result carries the pictures of some rows only, so those come first.
    """
    by_task, facts = [], arms[0].facts
    carried: dict[str, Any] = next((arm.facts["pictures"] for arm in arms if "pictures" in arm.facts), {})
    for task in tasks:
        answers = [arm.results[0].tasks[task].answers for arm in arms]
        shared = [(key[0], [found[key] for found in answers]) for key in answers[0] if all(key in a for a in answers)]
        wanted = [
            (task, row, given)
            for row, given in shared
            if len({answer.reference for answer in given}) == 1 and (is_disputed(given) or not disputed_only)
        ]
        random.Random(0).shuffle(wanted)
        by_task.append(sorted(wanted, key=lambda found: str(found[1]) not in carried.get(found[0], {}))[:EXAMPLES])
    return [
        {
            "task": task_title(task),
            "pictures": (carried.get(task, {}).get(str(row)) or thumbnails(facts, row)) if pictures else [],
            "answers": [(arm.name, answer) for arm, answer in zip(arms, given, strict=True)],
        }
        for task, row, given in [example for turn in zip_longest(*by_task) for example in turn if example][:EXAMPLES]
    ]


def thumbnails(facts: dict[str, Any], position: int) -> list[str]:
    """Of a row's media, if the set that was evaluated is still there."""
    with suppress(ValueError, OSError):
        if store := evaluated_set(facts):
            row = store[position]
            return thumbnails_of(row.sample, row.roots)
    return []
