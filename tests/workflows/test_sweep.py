import re
import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import chat, cli, noise, prepared, write_rows
from tests.reports.results import write_result
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.estimates.equal_tokens import Smaller
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.families import family_of
from vlm_merger.reports.curves import curve_of, smallest
from vlm_merger.reports.sweep import advice
from vlm_merger.support.files import read_json
from vlm_merger.support.terminal import log


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Six pictures with a prompt, and no answers."""
    folder = tmp_path_factory.mktemp("photos")
    (folder / "pictures").mkdir()
    for seed in range(6):
        noise(256, 192, seed).save(folder / "pictures" / f"{seed}.png")
    prepared(folder / "pictures", folder / "data", prompt="What is this?", unanswered=True)
    return folder / "data"


@pytest.fixture(scope="module")
def swept(teacher, talkative, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("swept") / "out"
    command = "sweep", teacher, talkative, "--data", photos, "--max-new-tokens", 4, "--tokens", 24, "--tokens", 6
    return out, command, cli(*command, "--out", out)


def test_without_answers_it_scores_agreement_with_the_first_model(swept, teacher):
    out, _, printed = swept
    result = read_json(out / "sweep.json")
    first, second = (curve["points"] for curve in result["curves"])
    assert result["agreement"] and (first[0]["score"], first[0]["kl"]) == (100, 0)
    assert [point["visual_tokens"] for point in first] == [48, 24, 6] and len(second) == 2
    assert all(p["score"] < 100 and p["kl"] > 0 and p["prefill_ms"] > 0 for p in [*first[1:], *second])
    assert "references are model-written" in printed and (out / "sweep.png").exists()


def test_six_pictures_are_called_too_few_before_a_model_is_loaded(swept, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "load_base", lambda *_: 1 / 0)
    with log.capture() as said, pytest.raises(ZeroDivisionError):
        cli(*swept[1], "--out", tmp_path / "out")
    assert re.search("Too few to tell: .* about 6 different pictures .* at least 77", said.get())


def test_six_pictures_get_no_recommendation_and_no_empty_interval(swept):
    out, _, words = swept
    assert "Too few to tell" in words
    assert "smallest budget" not in words and "Keep the full size" not in words and "training rows" not in words
    curve = read_json(out / "sweep.json")["curves"][0]
    assert curve["smallest"] is None
    assert all(low < high for low, high in (point["share_interval"] for point in curve["points"][1:]))


@pytest.mark.parametrize("keep, needed", [(0.95, 77), (0.9, 38), (0.5, 6)])
def test_the_number_that_is_named_is_enough_where_all_agree(tmp_path, keep, needed):
    def curve(count):
        write_result(tmp_path / "a.json", {"task": [1] * count})
        return curve_of("model", [({}, "a.json"), ({"max_pixels": 1}, "a.json")], tmp_path, "exact_match", keep)

    assert f"at least {needed}." in curve(needed - 1)["too_few"] and curve(needed)["smallest"] == 1
    low, high = curve(needed)["points"][1]["share_interval"]
    assert keep < low < 1 < high


def test_a_point_is_what_eval_gives_under_its_setting(swept, teacher, tmp_path):
    out, _, _ = swept
    point = read_json(out / "sweep.json")["curves"][0]["points"][1]
    cap = "--max-pixels", point["settings"]["max_pixels"]
    cli("eval", teacher, "--data", out / "answered", *cap, "--out", tmp_path / "eval.json")
    alone = read_json(tmp_path / "eval.json")
    assert (100 * alone["word_f1"], alone["visual_tokens"]) == pytest.approx((point["score"], point["visual_tokens"]))


@torch.no_grad()
def test_the_divergence_is_that_of_the_whole_models_logits(swept, teacher):
    out, _, _ = swept
    point, full = read_json(out / "sweep.json")["curves"][0]["points"][2], Answerer(ModelSource(str(teacher)))

    def log_probabilities(answerer):
        for row in Store(out / "answered"):
            encoded = answerer.encoder.encode(answerer.encoder.layout(row.sample), Reader(row.roots))
            logits = answerer.model(**answerer.preprocessing.model_inputs([encoded])).logits[0]
            yield logits[encoded.supervised.nonzero()[:, 0] - 1].log_softmax(-1)

    p, q = (torch.cat([*log_probabilities(answerer)]) for answerer in (full, full.at(**point["settings"])))
    assert point["kl"] == pytest.approx(F.kl_div(q, p, reduction="batchmean", log_target=True).item(), rel=1e-4)


def test_it_resumes_after_a_move_and_keeps_the_users_files(swept, tmp_path, monkeypatch):
    out, command, _ = swept
    shutil.copytree(out, moved := tmp_path / "moved")
    monkeypatch.setattr(ModelSource, "load_base", lambda *_: 1 / 0)
    cli(*command, "--out", moved)
    assert read_json(moved / "sweep.json") == read_json(out / "sweep.json")
    noise().save(moved / "sweep.png")
    with pytest.raises(ValueError, match=r"sweep\.png is not part of a sweep"):
        cli(*command, "--out", moved)


def test_compare_draws_a_sweep_of_the_same_questions_and_no_other(swept, teacher, mixed, tmp_path):
    out, _, _ = swept
    cli("compare", teacher, out, "--data", out / "answered", "--metric", "word_f1", "--out", tmp_path / "same")
    summary = read_json(tmp_path / "same/results.json")
    assert summary["smaller_pictures"] == read_json(out / "sweep.json")["curves"]
    assert summary["arms"][0]["smaller_pictures"] == 100
    assert "Against smaller pictures" in (tmp_path / "same/report.html").read_text()
    other = cli("compare", teacher, out, "--data", mixed, "--max-new-tokens", 1, "--out", tmp_path / "other")
    assert "is left out" in other and "smaller_pictures" not in read_json(tmp_path / "other/results.json")


def test_a_set_without_pictures_is_refused(teacher, tmp_path):
    prepared(write_rows(tmp_path / "rows.jsonl", [chat("Hello", "Hi")]), tmp_path / "data")
    with pytest.raises(ValueError, match="no pictures or videos"):
        cli("sweep", teacher, "--data", tmp_path / "data", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("media", ["640x480", "640x480x8"])
def test_each_step_of_the_ladder_has_the_fewer_tokens_that_it_counts(tmp_path, kind, media):
    family_of(kind).write_random(tmp_path)
    source, item = ModelSource(str(tmp_path)), parse_size(media, "image" if len(media) == 7 else "video", 1)
    smaller = Smaller(source, Workload.of([[item]]), {})
    tokens = [smaller.tokens(**changes) for changes in smaller.ladder()]
    assert tokens == sorted(set(tokens), reverse=True) and tokens[-1] <= tokens[0] / 4
    for changes, count in zip(smaller.ladder(), tokens, strict=True):
        encoder = source.preprocessing.at(**changes).encoder()
        t, h, w = encoder.view(item, encoder.resolution).grid(encoder.patch)
        assert t * h * w // encoder.size**2 == count


@pytest.mark.parametrize(
    "shares, place, words",
    [
        ([1, 0.98, 0.96, 0.5], 1, "is 3 of 4 tokens: max_pixels=3. Whether 2 tokens keep 95% of the score is open"),
        ([1, 0.99, 0.9, 0.99], 1, "is 3 of 4 tokens: max_pixels=3.$"),
        ([1, 0.96, 0.9, 0.5], 0, "^Whether 3 tokens .* may tell.$"),
        ([1, 0.9, 0.99, 0.99], 0, "Keep the full size"),
        ([None] * 4, None, "shows nothing"),
    ],
)
def test_the_smallest_budget_is_the_last_before_one_fails(shares, place, words):
    points = [
        {
            "share": share,
            "share_interval": share and [share - 0.02, share + 0.02],
            "visual_tokens": n,
            "settings": {"max_pixels": n},
        }
        for n, share in zip((4, 3, 2, 1), shares, strict=True)
    ]
    assert smallest(points, 0.95) == place
    assert re.search(words, advice({"points": points, "smallest": place}, 0.95))
