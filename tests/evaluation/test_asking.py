"""Many questions at once: the same answers as `generate` gives, from less work, on any number of ranks."""

import shutil

import pytest

from tests.helpers import chat, cli, prepared, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.evaluation import questions
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.evaluation.asking import ask_all
from vlm_merger.evaluation.questions import Question, groups_of
from vlm_merger.evaluation.scoring import Protocol, answer_all
from vlm_merger.evaluation.workers import workers_of
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import read_json
from vlm_merger.support.reuse import Kept


@pytest.fixture(scope="module")
def many(media, tmp_path_factory):
    """Four questions about each of three pictures, far apart. Every row has its own copy of the file."""
    folder, rows = tmp_path_factory.mktemp("many"), []
    for number in range(12):
        shutil.copy(media / f"{'abc'[number % 3]}.png", folder / f"{number}.png")
        rows.append(chat("<image>" + "What is this? " * (1 + number // 3), "A cat.", images=[f"{number}.png"]))
    prepared(write_rows(folder / "rows.jsonl", rows), folder / "data")
    return folder / "data"


def questions_of(data):
    return [Question(row.sample.first(turn), row.roots, 4) for row in Store(data) for turn in row.sample.answers]


def test_the_vit_sees_each_picture_once_even_with_the_blind_questions(talkative, many):
    answerer, seen = Answerer(ModelSource(str(talkative))), []
    answerer.model.tower.patch_embed.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    rows = dict(enumerate(Store(many)))
    answers = answer_all(answerer, rows, Protocol(2, 3, blind=True), Kept())
    assert sum(seen) == 9 * sum(answer["visual_tokens"] for answer in answers[:3])
    assert any(answer["answer"] != answer["blind_answer"] for answer in answers)


def test_groups_keep_a_picture_together_and_stay_within_memory(encoder, many, monkeypatch):
    groups = groups_of(questions_of(many), encoder, 1)
    assert sorted(groups) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
    assert len(groups_of(questions_of(many), encoder, 16)) == 1
    monkeypatch.setattr(questions, "GROUP_PATCHES", 1)
    assert groups_of(questions_of(many), encoder, 16) == groups


def test_two_ranks_answer_as_one_does_and_a_lost_rank_is_reported(elastic, mixed, many):
    asked = questions_of(mixed) + questions_of(many)
    alone, pair = (Answerer(ModelSource(str(elastic)), device="cpu", size=2, video_size=4, ranks=n) for n in (1, 2))
    (worker,), answer, theirs = workers_of(pair.lazy, 1), pair.lazy.workers[0].answer, []
    worker.answer = lambda like, group, size: theirs.extend(group) or answer(like, group, size)
    for caps in ({}, {"max_pixels": 4096}):
        assert ask_all(pair.at(**caps), asked, 1) == ask_all(alone.at(**caps), asked, 1)
        assert 0 < len(theirs) < len(asked)
        theirs.clear()
    worker.process.kill()
    with pytest.raises(UserError, match="ended with status -9"):
        ask_all(pair, asked, 1)
    assert not pair.lazy.workers


def test_a_stopped_evaluation_resumes_but_not_for_other_settings(talkative, many, tmp_path, monkeypatch):
    command, groups, answer_group = ("eval", talkative, "--data", many, "--batch-size", 1), [], Answerer.answer_group
    cli(*command, "--max-new-tokens", 3, "--out", tmp_path / "whole.json")

    def stopping(self, group, size):
        groups.append(group)
        if len(groups) == 3:
            raise UserError("stopped")
        return answer_group(self, group, size)

    monkeypatch.setattr(Answerer, "answer_group", stopping)
    with pytest.raises(UserError, match="stopped"):
        cli(*command, "--max-new-tokens", 3, "--out", tmp_path / "parts.json")
    shutil.copytree(tmp_path / ".parts.json.progress", tmp_path / ".other.json.progress")
    cli(*command, "--max-new-tokens", 3, "--out", tmp_path / "parts.json")
    assert len(groups) == 4 and read_json(tmp_path / "parts.json")["rows"] == read_json(tmp_path / "whole.json")["rows"]
    cli(*command, "--max-new-tokens", 3, "--max-pixels", 4096, "--out", tmp_path / "other.json")
    assert len(groups) == 7 and sorted(path.name for path in tmp_path.iterdir()) == [
        "other.json",
        "parts.json",
        "whole.json",
    ]
