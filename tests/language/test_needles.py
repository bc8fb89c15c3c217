"""The needle problems, their scoring, and their comparison."""

import json
import re
from random import Random
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import cli
from vlm_merger.language import scoring
from vlm_merger.language.needles import TASKS, Needles, TooShort
from vlm_merger.language.source import LanguageSource


@pytest.fixture(scope="module")
def needles(lm_run):
    return Needles(LanguageSource(str(lm_run)).tokenizer)


@pytest.mark.parametrize("name", TASKS)
def test_a_problem_has_its_length_and_its_answer_stands_once_where_it_says(needles, name):
    task, decode, distances = TASKS[name], needles.tokenizer.decode, set()
    text = scoring.haystack_text(needles, None)[:400]
    for seed in range(30):
        tokens, (question,) = needles.problem(task, text, 300 + seed, Random(seed), gap=50)
        prompt, needle = decode(tokens[: question.answer.start]), question.text.removeprefix("Recall:")
        assert len(tokens) == 300 + seed and decode(tokens[question.answer]) == f" {question.reference}."
        assert prompt.endswith(question.text) and prompt.count(question.reference) == 1
        assert prompt.count("The code of") == task.needles + 1 and ("tide" in prompt) != task.in_text
        assert re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}" if task.uuid else r"\d{7}", question.reference)
        assert decode(tokens[: question.answer.start - question.distance]).endswith(f"{needle} {question.reference}.")
        assert not re.search(r"[^.] The code of", prompt.removesuffix(question.text))
        distances.add(question.distance)
    assert 50 < min(distances) < 120 < 180 < max(distances)
    with pytest.raises(TooShort, match="300 tokens are too few"):
        needles.problem(task, text, 300, Random(0), gap=290)


def test_a_problem_follows_from_its_own_seed(needles):
    text = scoring.haystack_text(needles, None)
    few, more, other = (
        list(scoring.problems(needles, text, "multikey", 200, scoring.NeedleProtocol(samples=samples, seed=seed)))
        for samples, seed in [(2, 0), (4, 0), (2, 1)]
    )
    assert few == more[:2] and len({problem.questions[0].reference for problem in more + other}) == 6


def test_a_reader_that_sees_only_the_last_tokens_scores_as_far_as_it_sees(lm_run, needles, monkeypatch):
    """It stands in for the model, so that the right score is known."""
    tokenizer = needles.tokenizer

    def generate(prompts, max_length, **_):
        answers = []
        for prompt in prompts.tolist():
            question = tokenizer.decode(prompt).rpartition("Recall:")[2]
            found = re.search(rf"{question}( \S+)", tokenizer.decode(prompt[-70:]))
            answers.append((prompt + needles.encode(found[1].upper() if found else " 1") + [0] * 99)[:max_length])
        return torch.tensor(answers)

    reader = SimpleNamespace(generate=generate, device="cpu", dtype=torch.float32, num_parameters=int)
    monkeypatch.setattr(LanguageSource, "load", lambda *_: SimpleNamespace(to=lambda _: reader))
    result = scoring.evaluate(LanguageSource(str(lm_run)), scoring.NeedleProtocol((300, 120), samples=20))
    for row in result["rows"]:
        size = len(needles.encode(f"{row['question'].removeprefix('Recall:')} {row['reference']}."))
        assert row["found"] == (row["distance"] + size <= 70)
    assert all(scores["120"] > scores["300"] for scores in result["scores"].values())
    far = [row["found"] for row in result["rows"] if row["distance"] > 22]
    assert result["beyond_reach"] == {
        "tokens": 22,
        "questions": len(far),
        "accuracy": pytest.approx(sum(far) / len(far)),
    }


def test_the_reach_is_exactly_what_a_window_model_can_see(lm_run):
    source = LanguageSource(str(lm_run))
    source.config.sparse_attention["top_k"] = 0
    model, farthest = source.load(), []
    for length in range(60, 68):
        embeddings = torch.randn(1, length, 32, requires_grad=True)
        model(inputs_embeds=embeddings).logits[0, -1, 0].backward()
        farthest.append(length - 1 - embeddings.grad[0].any(-1).nonzero().min().item())
    assert max(farthest) == scoring.reach_of(source.config)


def test_compare_groups_seeds_and_names_what_is_unfair(lm_run, tmp_path):
    (tmp_path / "essay.txt").write_text("A real essay. It is short.")
    options = "--lengths", "120,200", "--samples", 3, "--essays", tmp_path / "essay.txt"
    assert "single_3" in cli("lm", "eval", lm_run, "--out", tmp_path / "first.json", *options)

    def variant(kind, seed, found, **settings):
        result = json.loads((tmp_path / "first.json").read_text()) | {"attention": kind}
        trained = result["training"][0]["settings"]
        trained |= {"seed": seed, "attention": trained["attention"] | {"kind": kind}} | settings
        result["rows"] = [row | {"found": float(row["position"] < found)} for row in result["rows"]]
        (path := tmp_path / f"{kind}-{seed}.json").write_text(json.dumps(result))
        return path

    files = [variant(kind, seed, found) for kind, found in [("ttr", 3), ("attention", 1)] for seed in (0, 1)]
    cli("compare", *files, variant("mean", 0, 0, needles={"share": 0}), "--paper", "--out", tmp_path / "report")
    summary = json.loads((tmp_path / "report/results.json").read_text())
    assert [(arm["name"], len(arm["runs"]), round(arm["score"])) for arm in summary["arms"]] == [
        ("ttr", 2, 100), ("attention", 2, 33), ("mean", 1, 0)
    ]  # fmt: skip
    assert summary["baseline"] == "attention" and summary["arms"][0]["difference"]["verdict"] == "better"
    assert summary["warnings"] == ["mean trained on other lengths or needles than attention."]
    page = (tmp_path / "report/report.html").read_text()
    assert (
        "Score against length" in page
        and "51.44" in page
        and "visual" not in page
        and "merger" not in page.lower().replace(str(tmp_path).lower(), "").replace("vlm-merger", "")
    )
    assert (tmp_path / "report/accuracy.png").exists()
    with pytest.raises(ValueError, match="needs its result: vlm-merger lm eval"):
        cli("compare", lm_run, "--out", tmp_path / "report")
