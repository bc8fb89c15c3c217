import json

from data_prep import chartqa
from tests.helpers import noise
from vlm_merger.data.store import Store


def test_the_first_questions_of_each_half_are_held_out(tmp_path):
    (tmp_path / "png").mkdir()
    noise().save(tmp_path / "png/a.png")
    for half in chartqa.HALVES:
        entries = [{"imgname": "a.png", "query": f"{half} <image> {n}?", "label": f"0{n}"} for n in range(3)]
        (tmp_path / f"test_{half}.json").write_text(json.dumps(entries))
    chartqa.main(tmp_path, tmp_path / "out", each=2)
    rows = Store(tmp_path / "out", "held_out")
    found = [(row.source, *(turn.text.removeprefix(chartqa.RULES) for turn in row.sample.turns)) for row in rows]
    assert found == [(half, f"{half} <image> {n}?", f"0{n}") for half in chartqa.HALVES for n in range(2)]
