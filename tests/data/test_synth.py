import gzip
import random

import numpy as np
import pytest

from tests.helpers import cli
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.data.synthetic import scenes


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0}, raising=False)  # so that no workers are started


@pytest.mark.parametrize(
    "kind, modality",
    [
        ("pairs", "multi-image"),
        ("videos", "video"),
        *((kind, "image") for kind in ("words", "charts", "numbers", "tables", "bars")),
    ],
)
def test_synthetic_sets_follow_their_seed(tmp_path, kind, modality):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        cli("data", "synth", kind, "--rows", 4, "--held-out", 2, "--seed", seed, "--out", tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name / "media").iterdir()} for name in "abc"]
    assert files[0] == files[1] != files[2] and len(set(files[0].values())) == len(files[0])
    assert [row.sample.modality for row in Store(tmp_path / "a")] == [modality] * 4
    assert len(Store(tmp_path / "a", "held_out")) == 2


def test_bars_are_as_tall_as_their_answer_says():
    for seed in range(20):
        scene = scenes.bars(random.Random(seed))
        columns = np.asarray(scene.pictures[0])[:, 23::36].astype(int)
        coloured = (np.ptp(columns, axis=-1) > 0) | (columns[..., 0] < 50)
        assert "".join(str(pixels // 17) for pixels in coloured.sum(0)) == scene.rounds[0][1]


def test_sheets_name_their_items_and_hold_out_the_test_set(tmp_path, monkeypatch):
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    with pytest.raises(ValueError, match="apt-get install dataset-fashion-mnist"):
        cli("data", "synth", "sheets", "--rows", 4, "--out", tmp_path / "set")
    for part, labels in [("train", range(5)), ("t10k", range(5, 10))]:
        pixels = b"".join(bytes([10 * label + 10]) * 28**2 for label in labels)  # the shade gives the label away
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(labels)))
    cli("data", "synth", "sheets", "--rows", 4, "--held-out", 4, "--out", tmp_path / "set")
    for split, held_out in [("train", False), ("held_out", True)]:
        for row in Store(tmp_path / "set", split):
            (picture,), _ = Reader(row.roots).decode(row.sample.media[0], 1, np.asarray)
            labels = [(245 - int(shade)) // 10 for shade in picture[48, 32::64, 0]]
            assert row.sample.turns[1].text.split() == [scenes.NAMES[label] for label in labels]
            assert all((label >= 5) == held_out for label in labels)
