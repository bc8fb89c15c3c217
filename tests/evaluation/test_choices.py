"""An answer counts by what a reader would say that it says."""

import pytest

from tests.helpers import noise, prepared, write_rows
from vlm_merger.data.reading.answers import CHOOSE
from vlm_merger.data.store import Store
from vlm_merger.evaluation.metrics import scores_of

COLOURS = f"What colour is it?\nA. red\nB. green\nC. dark green\nD. a cat\n{CHOOSE}"
MEANINGS = {
    "A": ["A", "a", "A.", "Answer: A", "A red", "The answer is A because it is warm.", "It is red.", "**Red**"],
    "B": [
        "Answer: B", "(B)", "B)", "[B]", "**B**", "__B__", "B: green", "B. Green.", "The answer is B.", "green", "b.",
        "**Answer:** B", "Answer:\nB", "Option B", "The correct option is (B) green.", "B - green", "B (green)",
        "B, not A", "B is correct.", "I choose B.", "I think it's B", "The circle is green.", "Answer: green",
        "$\\boxed{B}$", "<answer>B</answer>", "答案：B", "B. It is green, not red.", "B\n\nA green disc is shown.",
        "A is wrong, as it is not red. So the answer is B.", "The answer is A. No, wait. Final answer: B",
        "Green. It has the colour of grass.", "B. green\nA. red is wrong.", "Option A is wrong. The answer is B.",
        "The answer is not A. The answer is B.", "It is not red. It is green.", "It's not A, it's B.",
        "B.green", "Answer - B", "### Answer\nB", "It's clearly B.", "It looks like grass.\n\nB", "Green, it seems.",
    ],
    "C": ["dark green", "The disc is dark green.", "C. dark green"],
    "D": ["A cat", "cat", "The answer is a cat."],
    None: [
        "", "A or B", "B or A", "A, B", "B/C", "B and C", "(A) or (B)", "Answer: B or C", "not B", "It is not B.",
        "The answer is not B.", "B is wrong.", "A dog", "A green circle or a red one", "B. red", "A. green", "E",
        "Answer: B. dark green", "B. The circle is red.", "A. red\nB. green\nC. dark green", "green or red",
        "It isn't green.", "B. green or red", "Blue", "Both", "B-52", "I don't know", "Answer: A\nAnswer: B", "B?",
        "The wrong answer is B.", "light green", "Either A or B.", "B. green, C. dark green", "It is red. It is green.",
        "It is green and red.", "The answer is B, or maybe C.", "A B C D", "not green", "A, red, is wrong",
        "A\nB", "Perhaps\nA\nB",
    ],
}  # fmt: skip


@pytest.mark.parametrize("meant", MEANINGS)
def test_a_choice_is_the_option_that_a_reader_would_name_under_every_metric(meant):
    def right_for(answer):
        scores = {letter: set(scores_of(COLOURS, answer, [letter]).values()) for letter in "ABCD"}
        return [(letter, *found) for letter, found in scores.items() if found != {0}]

    expected = [(meant, 1)] if meant else []
    assert {answer: right_for(answer) for answer in MEANINGS[meant] if right_for(answer) != expected} == {}


@pytest.mark.parametrize(
    "options, right, wrong",
    [
        (["100", "102", "2.5"], ["102", "Answer: B", "It is 102."], ["100", "101", "2.5"]),
        (["C", "A", "B"], ["B", "B. A", "Answer: B"], ["A", "C"]),
        (["A. Smith", "C. Jones", "both A and B"], ["C. Jones", "B. C. Jones"], ["both A and B", "A. Smith"]),
        (["red", "red or green", "none"], ["B. red or green", "red or green"], ["red", "B. red"]),
        (["one\ntwo", "three\nfour"], ["three four", "(B)"], ["one two"]),
        (["A. Red.", "B. Green."], ["green", "B. Green.", "Answer: B"], ["B. Red."]),
    ],
)
def test_options_are_read_from_the_prompt_that_prepare_writes(tmp_path, options, right, wrong):
    noise().save(tmp_path / "a.png")
    row = {"image": "a.png", "question": "Given\nI. this\nII. that\nwhich?", "options": options, "answer": 1}
    prepared(write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "set")
    question, turn = Store(tmp_path / "set")[0].sample.turns
    found = {answer: set(scores_of(question.text, answer, turn.references).values()) for answer in right + wrong}
    assert found == {answer: {answer in right} for answer in found}


@pytest.mark.parametrize(
    "question, references",
    [
        (f"Which?\nA. A. Red.\nB. B. Green.\n{CHOOSE}", ["B", "B. B. Green.", "B. Green."]),
        ("Which?\nOptions:\n(A) red\n(B) green\nSay the letter.", ["(B)"]),
        ("Which? A: red, B: green", ["green"]),
        ("Which?\na) red\nb) green", ["The answer is b."]),
    ],
)
def test_options_are_read_from_older_sets_and_from_the_users_own_prompts(question, references):
    scores = [scores_of(question, answer, references)["anls"] for answer in ("Answer: B", "Green", "A", "B. Red.")]
    assert scores == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "question, answer, reference, score",
    [
        ("How many?", "Answer: 42", "42", 1),
        ("How many?", "The answer is **42**.", "42", 1),
        ("How many?", "**Answer:** 42", "42", 1),
        ("How many?", "The answer is not 42.", "42", 0),
        ("How many?", "Answer: 42 or 43", "42", 0),
        ("What is written?", "2*3*4", "234", 0),
        ("What is written?", "Answer: yes", "Answer: yes", 1),
        ("What is written?", "yes", "Answer: yes", 0),
        ("Which option in the picture?", "(B)", "B", 1),
        ("Do both.\nA. Count them.\nB. Name them.", "A. 4\nB. cats", "A. 3\nB. cats", 0),
        ("Do both.\nA. Count them.\nB. Name them.", "A. 4 B. cats", "A. 3 B. cats", 0),
        ("Describe the options.", "A. Jones is shown.", "A. Smith is shown.", 0),
    ],
)
def test_a_free_answer_counts_without_its_lead_in_and_no_more(question, answer, reference, score):
    assert scores_of(question, answer, [reference])["exact_match"] == score
