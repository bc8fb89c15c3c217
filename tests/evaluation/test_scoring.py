import json

import pytest

from tests.helpers import chat, cli, picture_bytes, prepared, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.metrics import anls, character_accuracy, exact_match, relaxed_accuracy, word_f1
from vlm_merger.evaluation.scoring import Protocol, answered, evaluate, summarise, with_others_media


@pytest.mark.parametrize(
    "answer, reference, scores",
    [
        (" A  Cat. ", "a cat", (1, 1, 1)),
        ("kitten", "mitten", (0, 5 / 6, 0)),
        ("ab", "ac", (0, 0, 0)),
        ("104", "100", (0, 2 / 3, 1)),
        ("106", "100", (0, 2 / 3, 0)),
        ("50%", "0.5", (0, 0, 1)),
        ("0.01", "0", (0, 0, 0)),
        ("-1", "1", (0, 0, 0)),
        ("nan", "nan", (1, 1, 1)),
        ("", "cat", (0, 0, 0)),
    ],
)
def test_metrics(answer, reference, scores):
    assert (
        exact_match(answer, reference),
        anls(answer, reference),
        relaxed_accuracy(answer, reference),
    ) == pytest.approx(scores)


def test_batches_answer_as_single_rows_do(talkative, mixed):
    answerer = Answerer(ModelSource(str(talkative)))
    batched, single = (evaluate(answerer, Store(mixed), Protocol(size, max_new_tokens=5)) for size in (16, 1))
    assert batched["rows"] == single["rows"] and len({row["answer"] for row in batched["rows"]}) > 5
    assert [row["question"] for row in batched["rows"]][3:6] == ["One", "Two", "Three"] and batched["questions"] == 13


def test_the_scores_follow_the_answers(talkative, media, tmp_path):
    said = cli("ask", talkative, "--image", media / "a.png", "--max-new-tokens", 3, "What?").strip()
    (tmp_path / "cut.jpg").write_bytes(picture_bytes(300, 300, kind="JPEG")[:2000])
    rows = [chat("What?", answer, images=[str(media / "a.png")]) for answer in (said, said, "something else")]
    prepared(write_rows(tmp_path / "rows.jsonl", [*rows, chat("What?", said, images=["cut.jpg"])]), tmp_path / "data")
    assert "0.500" in cli(
        "eval",
        talkative,
        "--data",
        tmp_path / "data",
        "--max-new-tokens",
        3,
        "--blind",
        "--out",
        tmp_path / "a/eval.json",
    )
    result = json.loads((tmp_path / "a/eval.json").read_text())
    assert (result["accuracy"], result["unreadable"], result["split"]) == (
        0.5,
        1,
        "train",
    ) and "blind_accuracy" in result
    assert [row["answer"] for row in result["rows"]] == [said, said, said, None]


def test_blind_rows_get_anothers_media_of_the_same_kinds(mixed):
    rows = [row for row in Store(mixed) if row.sample.modality == "image"]
    for row, blind in zip(rows, with_others_media(rows), strict=True):
        assert blind.sample.turns == row.sample.turns and blind.sample.media != row.sample.media


@pytest.mark.parametrize(
    "answer, reference, f1, accuracy",
    [
        ("total\n9.00.", "TOTAL 9.00", 1, 1),
        ("9.00 total", "total 9.00", 1, 0),
        ("total 9.01", "total 9.00", 0.5, 0.9),
        ("a a a b", "a b", 2 / 3, 0),
        ("", "total", 0, 0),
    ],
)
def test_word_f1_and_character_accuracy(answer, reference, f1, accuracy):
    assert (word_f1(answer, reference), character_accuracy(answer, reference)) == pytest.approx((f1, accuracy))


def test_a_summary_has_an_interval_over_rows_and_the_blind_scores():
    rows = [answered({"position": n // 2, "reference": "a b"}, "a b" if n < 100 else "c", 1) for n in range(200)]
    summary = summarise([row | {"blind_answer": "a c"} for row in rows])
    assert summary["intervals"]["exact_match"] == pytest.approx([0.4, 0.6], abs=0.015)  # 100 rows, not 200 questions
    assert (summary["blind"]["exact_match"], summary["blind"]["word_f1"]) == (0, 0.5)
