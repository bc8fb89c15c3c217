"""A score says when its rows were trained on, its references are a model's, or its answers were cut."""

import random
import shutil

import pytest
from PIL import Image

from tests.helpers import chat, cli, noise, prepared, write_rows
from vlm_merger import UserError
from vlm_merger.evaluation.metrics import best_score, vqa_accuracy
from vlm_merger.support.files import read_json


def evaluated(model, data, out, *options):
    printed = cli("eval", model, "--data", data, "--out", out, *options)
    assert all(warning in " ".join(printed.split()) for warning in read_json(out)["warnings"])
    return read_json(out)


def test_the_best_of_several_answers_counts():
    assert best_score("exact_match", "Three.", ["3", "three"]) == 1
    assert best_score("anls", "kettel", ["pot", "kettle"]) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("votes", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1)])
def test_ten_answers_are_votes(votes, score):
    assert best_score("exact_match", "The two!", ["2"] * votes + ["3"] * (10 - votes)) == pytest.approx(score)


def test_votes_are_read_as_lmms_eval_reads_them():
    theirs = pytest.importorskip("lmms_eval.tasks._task_utils.vqa_eval_metric").EvalAIAnswerProcessor()
    texts = "A dog|dog.|two|2|1,000|1000|2.5|25|t-shirt|t shirt|dont|don't|none|0".split("|")  # noqa: SIM905
    for answer in texts:
        assert [vqa_accuracy(answer, [vote] * 10) for vote in texts] == [theirs(answer) == theirs(v) for v in texts]


def test_rows_about_a_training_picture_are_counted_in_every_report(trained, media, tmp_path):
    shutil.copy(media / "a.png", tmp_path / "renamed.png")
    noise(seed=9).save(tmp_path / "new.png")
    rows = [chat("<image>New question?", "a", images=[name]) for name in ("renamed.png", "new.png")]
    prepared(
        write_rows(tmp_path / "rows.jsonl", [*rows, chat("Say no", "no"), chat("Say yes", "yes")]), tmp_path / "set"
    )
    cli("export", trained, "--out", tmp_path / "export")
    result = evaluated(tmp_path / "export", tmp_path / "set", tmp_path / "eval.json", "--max-new-tokens", 1)
    assert [row["trained_on"] for row in result["rows"]] == [True, False, True, False]
    cli("compare", tmp_path / "eval.json", "--out", tmp_path / "report")
    for name in ("results.json", "results.md", "report.html"):
        text = (tmp_path / "report" / name).read_text()
        assert "2 of 4 questions are about" in text and "not held out" in text and "hit the length limit" in text


def test_an_export_without_its_run_says_that_its_training_rows_are_unknown(trained, mixed, tmp_path):
    cli("export", shutil.copytree(trained, tmp_path / "run"), "--out", tmp_path / "export")
    options = "--max-new-tokens", 1, "--limit", 2
    near = evaluated(tmp_path / "export", mixed, tmp_path / "near.json", *options)
    shutil.rmtree(tmp_path / "run")
    away = evaluated(tmp_path / "export", mixed, tmp_path / "away.json", *options)
    assert (near["trained_on"], away["trained_on"]) == (near["questions"], 0)
    assert ["could not be checked" in " ".join(result["warnings"]) for result in (near, away)] == [False, True]
    printed = cli("compare", tmp_path / "near.json", tmp_path / "away.json", "--out", tmp_path / "report")
    assert "trained on the same data as" in " ".join(printed.split()) and "other data" not in printed


def test_pictures_that_a_stock_processor_misreads_are_counted(stock, tmp_path):
    Image.new("RGBA", (64, 64), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    noise().save(tmp_path / "plain.png")
    rows = [chat("<image>What?", "a", images=[name]) for name in ("clear.png", "plain.png")]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "set")
    result = evaluated(stock, tmp_path / "set", tmp_path / "eval.json", "--max-new-tokens", 1)
    assert [row["misread"] for row in result["rows"]] == [True, False]
    assert any("1 of 2 questions have a transparent" in warning for warning in result["warnings"])


def test_a_model_agrees_with_its_own_answers_however_they_were_cut(talkative, tmp_path):
    prepared(
        write_rows(tmp_path / "rows.jsonl", [chat("What is this?"), chat("A cat?")]), tmp_path / "open", unanswered=True
    )
    printed = cli(
        "data", "answer", tmp_path / "open", "--model", talkative, "--max-new-tokens", 140, "--out", tmp_path / "set"
    )
    result = evaluated(talkative, tmp_path / "set", tmp_path / "eval.json")
    assert "2 answers were cut" in printed
    assert (result["accuracy"], result["model_written"], result["cut"]) == (1, 2, 2)
    assert any("model-written" in warning for warning in result["warnings"])
    cli("compare", talkative, "--data", tmp_path / "set", "--max-new-tokens", 3, "--out", tmp_path / "report")
    assert read_json(tmp_path / "report/results.json")["arms"][0]["score"] == 0


def test_the_limit_follows_a_long_reference(talkative, encoder, tmp_path):
    long = " ".join(random.Random(0).choices(["cat", "mat", "red"], k=70))
    prepared(
        write_rows(tmp_path / "rows.jsonl", [chat("What is this?", long), chat("What is this?", "a")]), tmp_path / "set"
    )
    result = evaluated(talkative, tmp_path / "set", tmp_path / "eval.json")
    first, second = (row["answer"] for row in result["rows"])
    assert result["settings"]["max_new_tokens"] == 2 * len(encoder.text(long)) > 128
    assert len(first) > len(second) and first.startswith(second[:-3])


def test_compare_checks_every_source_before_it_scores_any(model, stock, mixed, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="is not a study"):
        cli("compare", model, tmp_path / "typo", "--data", mixed, "--out", tmp_path / "report")
    assert not (tmp_path / "report/evaluations").exists()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *arguments, **options: str(stock))
    cli("compare", "Qwen/Stock@" + "0" * 40, "--data", mixed, "--max-new-tokens", 1, "--out", tmp_path / "report")
    assert read_json(tmp_path / "report/results.json")["baseline"] == "mlp 2×2"
