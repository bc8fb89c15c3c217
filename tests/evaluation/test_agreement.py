import pytest

from vlm_merger.evaluation.agreement import agreement

TOTAL, COLOUR, FIGHT = "What is the total?", "Is the car red or blue?", "Is there a fight?"
CHOICE = "Which?\nA. A cat\nB. A dog"


@pytest.mark.parametrize(
    "question, answer, reference",
    [
        (TOTAL, "12.5", "The total is 12.50."),
        (TOTAL, "Total: $1200", "**1,200**"),
        ("How many dogs?", "There are two dogs.", "2"),
        ("Describe it.", "The image shows dogs in a park.", "A park with a dog."),
        (FIGHT, "No.", "No, there is no fight."),
        (CHOICE, "The answer is B.", "B. A dog"),
        (TOTAL, "", ""),
    ],
)
def test_rewording_is_no_loss(question, answer, reference):
    assert agreement(question, answer, reference) == agreement(question, reference, answer) == 1


@pytest.mark.parametrize(
    "question, answer, reference",
    [
        (TOTAL, "The total on this long receipt is 12.60.", "The total on this long receipt is 12.50."),
        (TOTAL, "-5", "5"),
        (TOTAL, "100", "10"),
        (TOTAL, "", "12.50"),
        (COLOUR, "The car is red.", "The car is blue."),
        (FIGHT, "There is a fight in the street.", "There is no fight in the street."),
        (FIGHT, "Yes", "No"),
        (CHOICE, "A", "B"),
        ("Which letter?", "A", "I"),
    ],
)
def test_another_answer_is_a_whole_loss(question, answer, reference):
    assert agreement(question, answer, reference) == agreement(question, reference, answer) == 0


def test_free_text_loses_what_it_changes():
    assert agreement("Describe it.", "A red bus on a road.", "A red tram on a road.") == 0.75
    assert agreement("Describe it.", "红色的车", "蓝色的车") == 0.75
