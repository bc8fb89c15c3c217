import re

import numpy as np
import pytest

import vlm_merger
from tests.helpers import noise, prepared, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.search import groups
from vlm_merger.search.choosing import Scores
from vlm_merger.search.groups import Group, Split, split_of, to_choose
from vlm_merger.support.reuse import Kept


@pytest.fixture
def split(stock, tmp_path):
    def of(rows, unit=None, limit=500, held_out=None):
        for row in rows:
            noise(32, 32, int(row["image"].partition(".")[0])).save(tmp_path / row["image"])
        rows = [{"question": "What?", "answer": "A cat."} | row for row in rows]
        file, data = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data"
        if held_out:
            vlm_merger.prepare(file, data, held_out=held_out, workers=1)
        else:
            prepared(file, data, any_source=True)
        stores = [Store(tmp_path / "data", name) for name in ("held_out", "train")]
        return split_of(stores, [ModelSource(str(stock))], limit, unit, Kept())

    return of


def pictures(count):
    return [{"image": f"{n}.png"} for n in range(count)]


def test_rows_about_one_picture_stay_together_also_in_another_format(split):
    found = split([*pictures(12), {"image": "0.bmp"}, {"image": "1.png", "question": "Why?"}])
    assert sorted(len(group.rows) for group in found.groups) == [1] * 10 + [2, 2]


@pytest.mark.parametrize("sources, unit, count", [(2, None, 24), (12, None, 12), (12, "picture", 24), (2, "source", 2)])
def test_many_sources_are_split_as_wholes(split, sources, unit, count):
    rows = [row | {"source": n % sources} for n, row in enumerate(pictures(24))]
    assert len(split(rows, unit).groups) == count


def test_held_out_rows_confirm_and_a_limit_is_stated(split):
    found = split(pictures(30), limit=20, held_out=6)
    assert len(found.groups) == 20 and sum(group.is_held_out for group in found.confirming) == 6
    assert found.notes == ["10 rows are beyond --limit 20, and are not asked."]


def test_what_a_model_was_trained_on_confirms_nothing(split, monkeypatch):
    monkeypatch.setattr(groups, "trained_rows", lambda model, store, positions: [n < 15 for n in positions])
    found = split(pictures(20))
    assert len(found.confirming) == 5 and not any(group.is_trained_on for group in found.confirming)
    assert "7 pictures have trained one of the models" in found.notes[0]


@pytest.mark.parametrize("keep, needed", [(0.95, 96), (0.9, 47)])
def test_the_number_that_is_named_is_enough_where_all_agree(split, keep, needed):
    row = split(pictures(1)).groups[0].rows[0]

    def of(count):
        every = [Group([row], False, False, "")] * count
        return Split(every[: to_choose(count)], every[to_choose(count) :], "picture", [])

    assert re.search(f"at least {needed} different pictures", of(needed - 1).too_few(keep))
    assert of(needed).too_few(keep) is None
    assert Scores(*np.ones((3, len(of(needed).confirming)))).bounds()[0] >= keep
