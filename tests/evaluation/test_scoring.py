import json

import numpy as np
import pytest
from scipy.stats import binomtest

import vlm_merger
from tests.helpers import chat, cli, noise, picture_bytes, prepared, write_rows
from vlm_merger.data.store import Store
from vlm_merger.evaluation.metrics import anls, character_accuracy, exact_match, relaxed_accuracy, word_f1
from vlm_merger.evaluation.statistics import interval, mean_draws, with_others_media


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
    assert [metric(answer, reference) for metric in (exact_match, anls, relaxed_accuracy)] == pytest.approx(scores)


def test_batches_answer_as_single_rows_do(talkative, mixed):
    loaded = vlm_merger.load(talkative)
    batched, single = (vlm_merger.evaluate(loaded, mixed, batch_size=size, max_new_tokens=5) for size in (16, 1))
    assert batched["rows"] == single["rows"] and len({row["answer"] for row in batched["rows"]}) > 5
    assert [row["question"] for row in batched["rows"]][3:6] == ["One", "Two", "Three"] and batched["questions"] == 13


def test_the_scores_follow_the_answers(talkative, media, tmp_path):
    said = cli("ask", talkative, "--image", media / "a.png", "--max-new-tokens", 3, "What?").strip()
    (tmp_path / "cut.jpg").write_bytes(picture_bytes(300, 300, kind="JPEG")[:2000])
    rows = [chat("What?", answer, images=[str(media / "a.png")]) for answer in (said, said, "something else")]
    prepared(write_rows(tmp_path / "rows.jsonl", [*rows, chat("What?", said, images=["cut.jpg"])]), tmp_path / "data")
    options = "--data", tmp_path / "data", "--max-new-tokens", 3, "--blind"
    assert "0.500" in cli("eval", talkative, *options, "--out", tmp_path / "a/eval.json")
    result = json.loads((tmp_path / "a/eval.json").read_text())
    assert (result["accuracy"], result["unreadable"], result["split"]) == (0.5, 1, "train")
    assert "blind_accuracy" in result
    assert [row["answer"] for row in result["rows"]] == [said, said, said, None]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Three pictures with four questions each, one under two names; five with one each; and one alone."""
    folder = tmp_path_factory.mktemp("sources")
    for seed in range(9):
        noise(32, 32, seed).save(folder / f"{seed}.png")
    noise(32, 32, 0).save(folder / "copy.png")
    names = {"few": ["copy", 0, 0, 0, *[1] * 4, *[2] * 4], "many": range(3, 8), "alone": [8, 8]}
    for source, files in names.items():
        rows = [{"image": f"{file}.png", "question": f"What {n}?", "answer": "cat"} for n, file in enumerate(files)]
        write_rows(folder / f"{source}.jsonl", rows)
    cli("data", "prepare", *(folder / f"{name}.jsonl" for name in names), "--workers", 1, "--out", folder / "set")
    return folder / "set"


def test_blind_rows_get_another_picture_of_their_source(sources):
    rows = list(Store(sources))
    home = {row.sample.media[0].content_hash: row.source for row in rows}
    for row, blind in zip(rows, with_others_media(rows), strict=True):
        assert (blind is None) == ("alone" in row.source)
        if blind:
            given = blind.sample.media[0].content_hash
            assert blind.sample.turns == row.sample.turns and given != row.sample.media[0].content_hash
            assert home[given] == row.source


def test_a_copy_that_was_saved_anew_is_the_same_picture(tmp_path):
    for number in range(8):
        noise(32, 32, number // 2).save(tmp_path / f"{number}.png", dpi=(number + 1, 1))
    write_rows(tmp_path / "rows.jsonl", [{"image": f"{n}.png", "question": "What?", "answer": "a"} for n in range(8)])
    cli("data", "prepare", tmp_path / "rows.jsonl", "--held-out", 2, "--workers", 1, "--out", tmp_path / "set")
    rows = list(Store(tmp_path / "set", "held_out"))
    assert len({row.sample.media[0].content_hash for row in rows}) == 2 and with_others_media(rows) == [None, None]


def test_a_result_counts_its_pictures_and_the_rows_that_cannot_be_blinded(talkative, sources, tmp_path):
    printed = cli("eval", talkative, "--data", sources, "--blind", "--max-new-tokens", 1, "--out", tmp_path / "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    assert (result["questions"], result["different_pictures"], result["not_blinded"]) == (19, 9, 2)
    assert [("blind" in found, found["different_pictures"]) for found in result["sources"].values()] == [
        (True, 3), (True, 5), (False, 1)
    ]  # fmt: skip
    assert "2 of 19 questions are left out of the blind scores" in printed and "training rows" not in printed
    few = next(iter(result["sources"].values()))  # its interval is over 3 pictures, and not 12 rows
    assert few["intervals"]["exact_match"] == pytest.approx(list(binomtest(0, 3).proportion_ci()), abs=0.02)

    for row in result["rows"]:  # as an earlier release wrote it: the set still tells the pictures
        del row["hashes"]
    for name in "bc":
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    cli("compare", f"b={tmp_path / 'b.json'}", f"c={tmp_path / 'c.json'}", "--out", tmp_path / "report")
    assert json.loads((tmp_path / "report/results.json").read_text())["arms"][1]["difference"]["pictures"] == 9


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


def test_the_blind_scores_are_those_of_the_answers_about_the_other_picture(talkative, media, tmp_path):
    loaded = vlm_merger.load(talkative)
    files = [str(media / name) for name in ("a.png", "b.png")]
    said = [loaded.ask("What?", images=[file], max_new_tokens=4) for file in files]
    rows = [chat("<image>What?", answer, images=[file]) for answer, file in zip(said[::-1], files, strict=True)]
    data = vlm_merger.prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "set", workers=1)
    scores = vlm_merger.evaluate(loaded, data, blind=True, max_new_tokens=4)
    assert (scores["exact_match"], scores["blind"]["exact_match"], scores["blind"]["word_f1"]) == (0, 1, 1)


@pytest.mark.parametrize("right, count", [(0, 1), (4, 4), (0, 30), (7, 10), (200, 200)])
def test_an_interval_of_right_and_wrong_is_clopper_and_pearsons(right, count):
    found = interval(mean_draws(np.arange(count), np.ones(count), np.arange(count) < right, (0, 1)))
    assert found == pytest.approx(list(binomtest(right, count).proportion_ci()), abs=0.02) and found[0] < found[1]
