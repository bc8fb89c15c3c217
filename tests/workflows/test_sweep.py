import re
import shutil
from itertools import count

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import vlm_merger
from tests.helpers import chat, cli, noise, prepared, write_clip, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data import media
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.prefill import answer_timed
from vlm_merger.families import family_of
from vlm_merger.search import asking
from vlm_merger.search.asking import Asker, OutOfTime
from vlm_merger.search.trials import Trials
from vlm_merger.support.files import read_json
from vlm_merger.support.terminal import log

PROMPT = "What <b>is</b> this?"
QUICK = {"prompt": PROMPT, "keep": 0.5, "minimise": "tokens", "max_new_tokens": 1}  # tiny models' times are noise


def folder_of(folder, pictures):
    folder.mkdir()
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A flat colour looks the same at any size."""
    tints = np.random.default_rng(0).integers(256, size=(30, 3)).tolist()
    return folder_of(tmp_path_factory.mktemp("a") / "colours", (Image.new("RGB", (320, 256), tuple(t)) for t in tints))


@pytest.fixture(scope="module")
def speckles(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("a") / "speckles", (noise(256, 192, seed) for seed in range(16)))


@pytest.fixture(scope="module")
def teacher(teacher, tmp_path_factory):
    """It attends to all tokens alike, so that it names a flat colour as long as the picture outweighs the text."""
    folder = shutil.copytree(teacher, tmp_path_factory.mktemp("even") / "model")
    weights = load_file(folder / "model.safetensors")
    weights |= {name: 0 * weight for name, weight in weights.items() if "q_proj" in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def swept(teacher, colours, tmp_path_factory):
    """On a clock that counts visual tokens, since the search's cost in passes follows from its times."""

    def timed_by_tokens(answerer, question):
        outcome, _ = answer_timed(answerer, question)
        return outcome, outcome.tokens / 1000

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asking, "answer_timed", timed_by_tokens)
        return vlm_merger.sweep(teacher, colours, tmp_path_factory.mktemp("swept") / "out", **QUICK)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(ModelSource, "load_base", lambda *_: 1 / 0)


def only(monkeypatch, is_right):
    """Makes a candidate right or wrong by its settings, whatever it answers."""
    scores = Trials.scores

    def judged(self, candidate, groups):
        found = scores(self, candidate, groups)
        return found._replace(ours=found.full * is_right(candidate))

    monkeypatch.setattr(Trials, "scores", judged)


def test_the_export_gives_the_answers_that_were_confirmed(swept, teacher, colours):
    winner = swept.result["tried"][swept.result["winner"]]
    assert winner["fate"] == "confirmed" and winner["confirming"]["interval"][0] >= 0.5 and winner["tokens"] < 0.9
    assert re.search(r"sooner, from \d+% of the visual tokens, and keeps .* 22 pictures that the", swept.verdict)
    full, fast = (
        vlm_merger.load(model).ask_each(PROMPT, colours, max_new_tokens=1) for model in (teacher, swept.export)
    )
    same = sum(ours["answer"] == theirs["answer"] for ours, theirs in zip(fast, full, strict=True))
    assert len({row["answer"] for row in full}) > 3
    assert same == pytest.approx(
        sum(winner[key]["groups"] * winner[key]["score"] / 100 for key in ("choosing", "confirming"))
    )
    assert swept.result["passes"] < 4 and not swept.result["warnings"]


def test_the_report_shows_the_changed_rows_and_keeps_text_as_text(swept):
    page = swept.report.read_text()
    assert swept.result["changed"] and page.count("data:image/jpeg") == len(swept.result["changed"])
    assert "What &lt;b&gt;is" in page and "<b>" not in page and "A GPU divides its time" in page


def test_it_loads_nothing_again_after_a_move_and_keeps_the_users_files(swept, teacher, colours, tmp_path, no_loading):
    moved = shutil.copytree(swept.path, tmp_path / "moved")
    assert vlm_merger.sweep(teacher, colours, moved, **QUICK).result == swept.result
    assert not list(moved.glob("*earlier*"))
    (moved / "report.html").write_text("Mine.")
    with pytest.raises(ValueError, match=r"report\.html is not part of a sweep"):
        vlm_merger.sweep(teacher, colours, moved, **QUICK)


def test_a_stricter_sweep_sets_the_export_aside(swept, teacher, colours, tmp_path):
    out = shutil.copytree(swept.path, tmp_path / "out")
    strict = vlm_merger.sweep(teacher, colours, out, **QUICK | {"keep": 0.95})
    assert (strict.export, strict.settings, strict.speed_up) == (None, None, None)
    assert strict.verdict.startswith("Too few to tell") and not (out / "export").exists()
    assert (out / "export.earlier-1/config.json").exists() and read_json(out / "sweep.earlier-1.json") == swept.result


def test_too_few_pictures_are_named_before_a_model_is_loaded(teacher, speckles, tmp_path, no_loading):
    with log.capture() as said, pytest.raises(ZeroDivisionError):
        vlm_merger.sweep(teacher, speckles, tmp_path / "out", prompt=PROMPT)
    assert re.search(r"Too few to tell. .* at least 96 different pictures.* at most --keep 0\.6", said.get())


def test_a_dry_run_loads_and_writes_nothing(teacher, speckles, tmp_path, no_loading):
    printed = cli("sweep", teacher, "--data", speckles, "--prompt", PROMPT, "--out", tmp_path / "out", "--dry-run")
    assert "at least 96" in printed and "max_pixels=" in printed and "which we estimate at" in printed
    assert not list(tmp_path.iterdir()) and len(list(speckles.iterdir())) == 16


@pytest.mark.parametrize("stop", [OutOfTime, KeyboardInterrupt])
def test_a_stopped_sweep_shows_what_it_has_and_goes_on(swept, teacher, colours, tmp_path, monkeypatch, stop):
    calls, out = count(), tmp_path / "out"

    def check_time(self):
        if next(calls) == 15:
            raise stop

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Asker, "check_time", check_time)
        assert vlm_merger.sweep(teacher, colours, out, **QUICK).export is None
        raise KeyboardInterrupt
    stopped = read_json(out / "sweep.json")
    assert stopped["tried"] and not stopped["finished"] and "Stopped before" in (out / "report.html").read_text()
    assert vlm_merger.sweep(teacher, colours, out, **QUICK).settings == swept.settings
    assert not list(out.glob("*earlier*"))


def test_the_time_limit_stops_it(teacher, colours, tmp_path):
    assert vlm_merger.sweep(teacher, colours, tmp_path, max_minutes=1e-9, **QUICK).verdict.startswith("Stopped")


def test_nothing_is_exported_where_nothing_keeps_enough(teacher, speckles, tmp_path, monkeypatch):
    only(monkeypatch, lambda candidate: False)
    found = vlm_merger.sweep(teacher, speckles, tmp_path, **QUICK)
    assert found.verdict.startswith("Nothing cheaper") and found.export is None and not (tmp_path / "export").exists()
    assert {tried["fate"] for tried in found.result["tried"]} == {"dropped early"}


def test_the_full_models_own_wavering_is_no_loss(talkative, speckles, tmp_path, monkeypatch):
    monkeypatch.setattr(media, "MARGIN", 0.2)  # a random model hardly notices less
    found = vlm_merger.sweep(talkative, speckles, tmp_path, **QUICK | {"max_new_tokens": 4})
    choosing = [tried["choosing"] for tried in found.result["tried"] if tried["choosing"]]
    assert 0 < found.result["full"]["self_agreement"] < 100 and "agrees with itself at" in repr(found)
    assert any(kept["share"] > kept["score"] / 100 for kept in choosing if kept["share"])


def test_pictures_that_a_cap_leaves_alone_make_up_for_no_loss(talkative, tmp_path, monkeypatch):
    monkeypatch.setattr(media, "MARGIN", 0.5)
    sizes = [(512, 512), (256, 256)] * 8
    folder = folder_of(tmp_path / "mixed", (noise(*size, seed) for seed, size in enumerate(sizes)))

    def score():
        found = vlm_merger.sweep(
            talkative, folder, tmp_path / "out", visual_tokens=[25], **QUICK | {"max_new_tokens": 4}
        )
        return found.result["tried"][0]["choosing"]["score"]

    strict = score()
    monkeypatch.setattr(Trials, "is_unchanged", lambda *_: False)
    assert strict < score()


def test_a_winner_with_code_stands_beside_the_best_stock_setting(teacher, colours, tmp_path, monkeypatch):
    only(monkeypatch, lambda candidate: candidate.changes.get("max_pixels", 1e9) > 30_000)
    found = vlm_merger.sweep(teacher, colours, tmp_path, **QUICK)
    assert found.settings["boldness"] and ModelSource(str(found.export)).pixels.resolution.boldness
    assert re.search(r"Without that code, max_pixels=\d+ gives .* gains a further \d", repr(found))
    assert "vllm serve" in found.result["usage"]["vllm"]


def test_a_second_model_joins_the_search(teacher, talkative, speckles, tmp_path, monkeypatch):
    only(monkeypatch, lambda candidate: candidate.model == 1 and not candidate.changes)
    found = vlm_merger.sweep([teacher, talkative], speckles, tmp_path, **QUICK)
    assert found.verdict.startswith(f"{talkative}, as it is") and ModelSource(str(found.export)).config.block_size == 3


@pytest.mark.parametrize("family, has_code", [("smolvlm", False), ("idefics3", True)])
def test_clips_get_fewer_frames(family, has_code, tmp_path, monkeypatch):
    family_of(family).write_random(tmp_path / "model")
    (tmp_path / "clips").mkdir()
    for number in range(14):
        write_clip(tmp_path / f"clips/{number}.mp4", frames=80 + number, width=64)
    only(monkeypatch, lambda candidate: candidate.changes == {"max_frames": 2} or candidate.tokens > 8)
    found = vlm_merger.sweep(tmp_path / "model", tmp_path / "clips", tmp_path / "out", **QUICK)
    assert any("max_frames" in tried["settings"] for tried in found.result["tried"])
    resolution = ModelSource(str(found.export)).pixels.resolution
    assert {key: getattr(resolution, key) for key in found.settings} == found.settings
    assert any(found.export.glob("*.py")) == (has_code or "shrink" in found.settings or "boldness" in found.settings)


def test_a_task_that_needs_no_pictures_is_named(stock, speckles, tmp_path):
    assert "hardly needs the pictures" in vlm_merger.sweep(stock, speckles, tmp_path, **QUICK).result["warnings"][0]


def test_by_default_it_ranks_by_the_measured_time(stock, speckles, tmp_path, monkeypatch):
    def seconds(self, answerer, question):
        """A machine on which the smallest pictures are slow."""
        pixels = min(answerer.encoder.resolution.max_pixels, 50_000)
        return pixels if pixels > 10_000 else 60_000

    monkeypatch.setattr(Asker, "seconds", seconds)
    only(monkeypatch, lambda candidate: True)
    found = vlm_merger.sweep(stock, speckles, tmp_path, **QUICK | {"minimise": "time"})
    assert 10_000 < found.settings["max_pixels"] < 15_000
    assert found.speed_up == pytest.approx(50_000 / found.settings["max_pixels"])


def test_later_questions_follow_the_full_models_answers(teacher, speckles, tmp_path, monkeypatch):
    rows = [chat("<image>What?", "", "Why?", "", image=str(speckles / f"{n}.png")) for n in range(3)]
    asked, answer = [], Answerer.answer_group

    def noting(answerer, questions, batch_size):
        asked.extend(question.sample.turns for question in questions)
        return answer(answerer, questions, batch_size)

    monkeypatch.setattr(Answerer, "answer_group", noting)
    vlm_merger.sweep(teacher, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", max_new_tokens=3)
    second_rounds = [turns for turns in asked if len(turns) == 3]
    assert second_rounds and all(turns[1].text for turns in second_rounds)


def test_with_labels_a_point_is_what_eval_gives_and_compare_draws_it(teacher, mixed, speckles, tmp_path):
    answers = vlm_merger.load(teacher).ask_each("What?", speckles, max_new_tokens=2)[:6]
    rows = [{"image": str(speckles / row["file"]), "question": "What?", "answer": row["answer"]} for row in answers]
    data, out, limit = tmp_path / "data", tmp_path / "out", ("--max-new-tokens", 2)
    prepared(write_rows(tmp_path / "rows.jsonl", rows), data)
    cli("sweep", teacher, "--data", data, "--tokens", 24, "--tokens", 6, *limit, "--out", out)
    result = read_json(out / "sweep.json")
    points = result["curves"][0]["points"]
    assert [point["visual_tokens"] for point in points] == [48, 24, 6] and result["full"]["self_agreement"] is None
    alone = vlm_merger.evaluate(teacher, data, max_new_tokens=2, **points[1]["settings"])
    assert 100 * alone["word_f1"] == pytest.approx(points[1]["score"])

    cli("compare", teacher, out, "--data", data, *limit, "--metric", "word_f1", "--out", tmp_path / "same")
    assert read_json(tmp_path / "same/results.json")["smaller_pictures"] == result["curves"]
    other = cli("compare", teacher, out, "--data", mixed, "--max-new-tokens", 1, "--out", tmp_path / "other")
    assert "is left out" in other and "smaller_pictures" not in read_json(tmp_path / "other/results.json")


def test_a_set_without_pictures_is_refused(teacher, tmp_path):
    prepared(write_rows(tmp_path / "rows.jsonl", [chat("Hello", "Hi")]), tmp_path / "data")
    with pytest.raises(ValueError, match="no pictures or videos"):
        cli("sweep", teacher, "--data", tmp_path / "data", "--out", tmp_path / "out")
